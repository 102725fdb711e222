"""Follow the history in the background, to seal it or to index it."""

from collections.abc import Callable

from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.audit import horizons


class Follower:
    """Each round takes what had been written by the round before, if its writers have ended.

    `step` goes on towards a history id, and returns whether there is more.
    """

    def __init__(self, database: Database, step: Callable[[Transaction, int], object]) -> None:
        self._database, self._step = database, step
        self._horizon, self._server = horizons.Horizon(), ""

    async def run_once(self) -> None:
        while await self._database.run_async(self._go_on):
            pass

    def _go_on(self, tx: Transaction) -> bool:
        # After a failover, the ids below an earlier horizon may be handed out again.
        if (server := horizons.server(tx)) != self._server:
            self._horizon, self._server = horizons.Horizon(), server
        if not horizons.has_passed(tx, self._horizon):
            return False
        if not (has_more := bool(self._step(tx, self._horizon.upto))):
            self._horizon = horizons.horizon(tx)
        return has_more
