"""How an attempt can end."""

from asyncio import Future
from dataclasses import dataclass
from typing import Any, ClassVar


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
