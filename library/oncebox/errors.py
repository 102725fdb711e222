"""Every error that Oncebox raises, and the three that a `python` sender raises."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oncebox.shared.models import Effect, Receipt


class OnceboxError(Exception):
    """The base of Oncebox's errors. The message names the cause and the fix."""


class InvalidInput(OnceboxError, ValueError):
    """An argument is malformed or past a limit. `fields` maps faulty fields to their faults."""

    def __init__(self, message: str, fields: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.fields = dict(fields or {})


class InvalidPayload(InvalidInput):
    """The payload does not fit its kind's schema."""


class TooLarge(InvalidInput):
    """A value is past its limit in bytes."""


class UnknownKind(InvalidInput):
    """The catalog has no such kind."""


class Forbidden(OnceboxError):
    """The role or token may not do this."""


class Unauthenticated(Forbidden):
    """The token is missing, unknown, expired or revoked."""


class Unavailable(OnceboxError):
    """The service or the database cannot be reached now. Repeat the call later, under the same key."""


class NotFound(OnceboxError, LookupError):
    """Nothing by that name or id is visible to the caller."""


class WrongState(OnceboxError):
    """The effect is not in a state that allows the operation."""


class NoTransaction(OnceboxError):
    """The connection would commit the effect apart from the caller's decision."""


class SchemaOutdated(OnceboxError):
    """The database lacks the schema that this release needs."""


class CatalogError(OnceboxError):
    """A catalog cannot be read or applied."""


class InvalidFunction(CatalogError):
    """A function cannot be a kind. The message starts with its file and line."""


class NoBlock(OnceboxError):
    """An `@oncebox.effect` function was called with no event to record it for."""


class Conflict(OnceboxError):
    """The key was already recorded for this kind with another payload."""

    def __init__(self, receipt: "Receipt") -> None:
        super().__init__(receipt)
        self.receipt = receipt
        self.fields = receipt.differs

    def __str__(self) -> str:
        return self.receipt.message


class WaitTimeout(OnceboxError, TimeoutError):
    """The effect is still under way. `effect` is where it stood."""

    def __init__(self, effect: "Effect") -> None:
        super().__init__(effect)
        self.effect = effect

    def __str__(self) -> str:
        return f"Effect {self.effect.id} is still {self.effect.state}. {self.effect.reason or ''}"


class NotSent(Exception):
    """Raise this in a `python` sender when the provider certainly did not act. It is retried."""

    def __init__(self, reason: str = "", *, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Refused(Exception):
    """Raise this in a `python` sender when the provider said no. The effect fails."""

    def __init__(self, reason: str = "", *, reply: Any = None) -> None:
        super().__init__(reason)
        self.reply = reply


class Accepted(Exception):
    """Raise this in a `python` sender when the provider has the request, and will say how it ended."""

    def __init__(self, reference: object = None, *, reply: Any = None) -> None:
        super().__init__(reference)
        self.reference = reference
        self.reply = reply


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them."""
    names = {name.lower(): name for name in valid}
    if nearest := get_close_matches(word.lower(), names, n=1, cutoff=0.6):
        return f"Did you mean {names[nearest[0]]}?"
    return f"Choose from: {', '.join(names.values())}." if names else "There is none."
