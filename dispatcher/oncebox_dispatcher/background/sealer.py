"""Seal the history in the background."""

from oncebox._postgres.database import Database
from oncebox_core.operations import audit
from oncebox_core.store.audit import horizons


class Sealer:
    """Each round seals what had been written by the round before, if its writers have ended."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._horizon = horizons.Horizon()

    async def run_once(self) -> None:
        run = self._database.run_async
        if await run(horizons.has_passed, self._horizon):
            while await run(audit.seal_block, self._horizon.upto):
                pass
            self._horizon = await run(horizons.horizon)
