"""Expiry, erasure and unfinished undos."""

import time
from collections.abc import Callable
from contextlib import suppress

from oncebox._postgres.transactions import Transaction
from oncebox_core.operations import retention, undoing
from oncebox_core.store import kinds
from oncebox_core.store.effects import undo_requests
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.worker import Worker

_RAREST_SECONDS = 60
_BATCHES_A_ROUND = 10


class Housekeeper:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._due: dict[tuple[str, int], float] = {}

    async def run_once(self) -> None:
        run = self._worker.database.run_async
        for event_key in await run(undo_requests.pending):
            await run(undoing.resume, event_key)
        for name, version in (await run(kinds.versions)).items():
            if self._due.get((name, version), 0) <= time.monotonic():
                with suppress(Hold):  # Only a newer release can read this kind.
                    definition = await run(self._worker.definitions.get, name, version)
                    self._due[name, version] = time.monotonic() + await self._tidy(definition)

    async def _tidy(self, definition: Definition) -> float:
        """Returns the seconds until this kind needs tidying again."""
        name, kind = definition.name, definition.kind
        is_done = await self._in_batches(retention.expire, name, kind.expires_after)
        if kind.keep_for is not None:
            is_done &= await self._in_batches(retention.prune, name, kind.keep_for)
        shortest = min(kind.expires_after, kind.keep_for or kind.expires_after)
        return min(shortest / 10, _RAREST_SECONDS) if is_done else 0

    async def _in_batches(
        self, batch: Callable[[Transaction, str, float, str], int], kind: str, seconds: float
    ) -> bool:
        """Runs a few small transactions. Returns False if there is more to do."""
        for _ in range(_BATCHES_A_ROUND):
            count = await self._worker.database.run_async(batch, kind, seconds, self._worker.name)
            if count < retention.BATCH:
                return True
        return False
