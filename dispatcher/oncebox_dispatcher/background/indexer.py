"""Keep the index of bound and subject values up to date, in the background."""

from oncebox._postgres.database import Database
from oncebox_core.store.audit import horizons
from oncebox_core.store.effects import terms


class Indexer:
    """Each round indexes what had been written by the round before, if its writers have ended."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._horizon = horizons.Horizon()

    async def run_once(self) -> None:
        run = self._database.run_async
        if await run(horizons.has_passed, self._horizon):
            while await run(terms.index_batch, self._horizon.upto):
                pass
            self._horizon = await run(horizons.horizon)
