"""Names that two tenants may both use, and that must not meet."""

_MARK = "\x1f"


def scoped(tenant: str, name: str) -> str:
    """A name with no tenant stays as it is, unless it could be taken for a tenant's.

    The view `effect_detail` spells a breaker's name in the same way.
    """
    if tenant:
        return f"{_MARK}{tenant}{_MARK}{name}"
    return _MARK + name if name.startswith(_MARK) else name
