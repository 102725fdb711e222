"""Why an expression has no value."""


class ExpressionError(Exception):
    """An expression has no value for this effect. The catalog may be at fault."""


class UnfitValue(ExpressionError):
    """A value of the payload cannot stand where the catalog puts it."""


class MaskedValue(ExpressionError):
    """The value depends on a mask that stands where a variable's value was."""
