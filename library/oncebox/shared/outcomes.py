"""How an attempt can end, and how a function's exception is read, whoever runs the function."""

import traceback
from asyncio import Future
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from oncebox import errors
from oncebox.shared import replies
from oncebox.shared.limits import storable
from oncebox.shared.secrets import without_credential_shapes

_LONGEST_MESSAGE = 500


@dataclass(frozen=True, slots=True)
class Confirmed:
    event: ClassVar[str] = "confirmed"
    reply: dict[str, Any]
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Committed(Confirmed):
    """Confirmed, and already marked done in the transaction that carried the effect out."""


@dataclass(frozen=True, slots=True)
class Pending(Confirmed):
    """The provider confirms only that it has the request. A function may give its `reference`."""

    event: ClassVar[str] = "accepted"
    reference: str | None = None


@dataclass(frozen=True, slots=True)
class NotSent:
    """The provider certainly did not act, except on the part named in `progress`."""

    event: ClassVar[str] = "not_sent"
    reason: str
    reply: dict[str, Any] | None = None
    retry_after: float | None = None
    progress: Any = None


@dataclass(frozen=True, slots=True)
class Refused:
    """The provider said no. With `ends_doubt`, a `replies` rule says that no earlier attempt acted."""

    event: ClassVar[str] = "refused"
    reason: str
    reply: dict[str, Any] | None = None
    ends_doubt: bool = False


@dataclass(frozen=True, slots=True)
class Unknown:
    """`lingering` is a call that could not be stopped, and may yet report.

    Without `is_outage`, the provider is working, and only its answer leaves the outcome open.
    """

    event: ClassVar[str] = "unknown"
    reason: str
    reply: dict[str, Any] | None = None
    retry_after: float | None = None
    is_final: bool = False  # A repeat would only be given the same answer.
    is_outage: bool = True
    is_a_bug: bool = False  # The user's function raised, for this payload or for all.
    lingering: Future["Outcome"] | None = None


Outcome = Confirmed | NotSent | Refused | Unknown


class Hold(Exception):
    """The effect cannot be sent until someone mends the set-up. Nothing is wrong with it."""


@dataclass(frozen=True, slots=True)
class Promises:
    """The exceptions by which a function promises that it did nothing."""

    refused: tuple[type[Exception], ...] = ()
    not_sent: tuple[type[Exception], ...] = ()

    def outcome_of(self, error: BaseException) -> NotSent | Refused | None:
        """Where both lists have a class of the error, the more specific one counts."""
        if isinstance(error, errors.NotSent):
            return NotSent(_sentence("Not sent", str(error)))
        if isinstance(error, errors.Refused):
            return Refused(_sentence("Refused", str(error)), reply_of(error.reply))
        listed = (*self.refused, *self.not_sent)
        # After a timeout or a lost connection, the call may have acted, whatever the lists say.
        if not isinstance(error, listed) or replies.has_lost_its_answer(error):
            return None
        if next((each for each in type(error).__mro__ if each in listed), None) in self.not_sent:
            return NotSent(_sentence("Not sent", type(error).__name__))
        return Refused(_sentence("Refused", str(error) or type(error).__name__), reply_of(None))

    def faults(self) -> list[str]:
        return [
            f"{error.__name__} can also be raised after the write, which would then be made "
            f"again. In `{key}`, list only a class that means just that."
            for key in ("refused", "not_sent")
            for error in getattr(self, key)
            if error.__module__ == "builtins" and error is not ConnectionRefusedError
        ]


def _sentence(opening: str, said: str) -> str:
    return f"{opening}: {said.rstrip('.')}." if said else f"{opening}."


def reply_of(returned: Any) -> dict[str, Any]:
    """SDKs return their own models, which nearly all have one of these methods."""
    try:
        for method in ("model_dump", "to_dict"):
            if hasattr(returned, method):
                return {"body": replies.plain(getattr(returned, method)(), storable)}
        return {"body": replies.plain(returned, storable)}
    except Exception:  # The call returned, so it is confirmed whatever its value is.
        return {"body": f"(an unreadable {type(returned).__name__})"}


def said_by(error: BaseException, scrub: Callable[[str], str]) -> str:
    """An exception's message without secrets, and with a colon before it. It is empty if there is none."""
    said = traceback.format_exception_only(error)[0].partition(":")[2]
    said = without_credential_shapes(scrub(said[: 100 * _LONGEST_MESSAGE])).strip()
    return said and f": {said[:_LONGEST_MESSAGE].rstrip('.')}"
