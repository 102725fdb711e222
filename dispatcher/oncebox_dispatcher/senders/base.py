"""What every sender is, the attempt that it is given, and how a kind's `replies` rules apply."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from oncebox.shared.database import Database
from oncebox.shared.jsontext import encode, loads_exact
from oncebox.shared.outcomes import Confirmed, Hold, NotSent, Outcome, Pending, Refused, Unknown
from oncebox.shared.transactions import Transaction
from oncebox_core.catalog import ExpressionError, ReplyRule, Scope, StoredKind
from oncebox_core.effects import Job
from oncebox_core.effects.scopes import choose_provider_key
from oncebox_dispatcher.secrets import Secrets


@dataclass(frozen=True, slots=True)
class Lease:
    """The time for which a claim holds. `began` is on this process's clock, and errs on the early side."""

    id: int
    seconds: float
    began: float
    may_be_probe: bool = True  # Its claim found a breaker that is open, or has counted a failure.

    def is_surely_held(self) -> bool:
        return time.monotonic() - self.began < self.seconds * 0.8


class Attempt(Struct, frozen=True):
    """One try at sending an effect. `job` is the effect as it was before the claim."""

    job: Job
    kind: StoredKind
    lease: Lease
    secrets: Secrets
    scope: Scope
    provider_key: str

    @classmethod
    def begin(
        cls, job: Job, kind: StoredKind, lease: Lease, secrets: Secrets, scope: Scope
    ) -> "Attempt":
        key = choose_provider_key(job, kind, scope)
        return cls(job, kind, lease, secrets, scope.plus(provider_key=key), key)

    @property
    def number(self) -> int:
        return self.job.attempt + 1

    @property
    def payload(self) -> bytes:
        """The payload exactly as it was recorded, with any defaults that the kind fills in."""
        recorded = bytes(self.job.payload)
        filled = self.scope.values["payload"] if self.kind.fills_defaults else None
        return recorded if filled is None or filled == loads_exact(recorded) else encode(filled)

    @property
    def due_since(self) -> float:
        """When it was recorded, scheduled for or retried, on this process's monotonic clock."""
        return self.lease.began - (self.job.now - self.job.waiting_since).total_seconds()


class RowWrite(Struct, frozen=True):
    """A write to the outbox's own database, which can commit together with `done`."""

    database: Database
    write: Callable[[Transaction], None]
    success: Confirmed
    failure: Callable[[Exception], Outcome]


Call = Callable[[], Awaitable[Outcome]] | RowWrite


class Sender(ABC):
    @property
    def default_slots(self) -> int | None:
        """A bound on calls in flight, for a kind that does not set `slots` itself."""
        return None

    async def warm_up(self) -> None:  # noqa: B027
        """Do slow set-up off the event loop. This runs before each claim, so it costs no lease."""

    @abstractmethod
    def prepare(self, attempt: Attempt) -> Call:
        """Render the call without touching the provider. The call keeps the kind's timeout.

        Raises `UnfitValue` to reject the payload, `ExpressionError` or `Hold` to hold the effect.
        """


class NoSender(Sender):
    """For a kind that runs in place. A dispatcher judges its gate, and never claims its effects."""

    def prepare(self, attempt: Attempt) -> Call:
        raise Hold("It was first run by its caller, so no dispatcher can repeat that call.")


def marked_as_error(mark: str, reply: dict[str, Any]) -> Unknown:
    """The outcome of a success whose body is an error. It may have acted, and a repeat would not tell."""
    reason = (
        f"It answered as if all was well, but {mark}. A rule in `replies` can say what that means."
    )
    return Unknown(reason, reply, is_final=True, is_outage=False)


def as_ruled(verdict: str, said: str, reply: dict[str, Any]) -> Outcome:
    """The outcome that a kind's own rule gives to an answer of a function or a tool."""
    match verdict:
        case "done":
            return Confirmed(reply)
        case "accepted":
            return Pending(reply)
        case "retry":
            return NotSent(said, reply)
        case "failed":
            return Refused(said, reply, ends_doubt=True)
    return Unknown(said, reply, is_final=verdict == "in_doubt", is_outage=False)


def ruling(rules: list[ReplyRule], scope: Scope, reply: dict[str, Any]) -> tuple[str | None, str]:
    """The verdict, if any rule gives one, and a sentence on that."""
    if not rules:
        return None, ""
    scope = scope.plus(reply=reply)
    try:
        for rule in rules:
            if rule.when.holds(scope):
                return rule.then, f" It matched `{rule.when.source}`."
    except ExpressionError as error:
        return "unknown", f" The rule {error}"
    return None, ""
