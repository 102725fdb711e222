"""What every sender is."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.outcomes import Confirmed, Outcome


@dataclass(frozen=True, slots=True)
class RowWrite:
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
