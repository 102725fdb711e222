"""Expiry, erasure and unfinished undos. Safe to run in every dispatcher at once."""

import time
from collections.abc import Callable
from functools import partial

from oncebox._postgres.transactions import Db
from oncebox_core.operations import retention, undoing
from oncebox_core.store import kinds
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.worker import Worker

_RAREST_SECONDS = 60
_BATCHES_A_ROUND = 10


class Housekeeper:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._due: dict[tuple[str, int], float] = {}

    async def run_once(self) -> None:
        run, actor = self._worker.database.run_async, self._worker.name
        for event_key in await run(undoing.pending):
            await run(undoing.resume, event_key)
        for name, version in (await run(kinds.versions)).items():
            if self._due.get((name, version), 0) > time.monotonic():
                continue
            try:
                kind = (await run(self._worker.definitions.get, name, version)).kind
            except Hold:
                continue
            is_done = await self._batches(
                partial(
                    retention.expire,
                    kind=name,
                    version=version,
                    expires_after=kind.expires_after,
                    actor=actor,
                )
            )
            if kind.keep_for is not None:
                is_done &= await self._batches(
                    partial(retention.prune, kind=name, keep_for=kind.keep_for, actor=actor)
                )
            shortest = min(kind.expires_after, kind.keep_for or kind.expires_after)
            self._due[name, version] = time.monotonic() + is_done * min(
                shortest / 10, _RAREST_SECONDS
            )

    async def _batches(self, batch: Callable[[Db], int]) -> bool:
        """A few small transactions. False if there is more to do."""
        for _ in range(_BATCHES_A_ROUND):
            if await self._worker.database.run_async(batch) < retention.BATCH:
                return True
        return False
