"""Expiry, erasure, and what changes of state have left to do. Each works in small transactions."""

import math
import time
from contextlib import suppress
from datetime import datetime

from oncebox._postgres.transactions import Transaction
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations import retention, undoing
from oncebox_core.operations.tying_up import tie_up
from oncebox_core.store import kinds
from oncebox_core.store.catalogs import UnreadableKind
from oncebox_core.store.effects import erasure, loose_ends, undo_requests
from oncebox_core.store.effects.events import Event
from oncebox_dispatcher.wakeup.chores import surviving
from oncebox_dispatcher.worker import Worker

_RAREST_SECONDS = 60
_BATCHES_A_ROUND = 10


class Housekeeper:
    """It looks after every kind that it can read, also those that this process does not send."""

    def __init__(self, worker: Worker) -> None:
        self.unfinished_kinds: list[str] = []
        self._run = worker.database.run_async
        self._worker = worker
        self._kinds: dict[str, Kind] = {}
        self._kept_for: dict[str, float] = {}
        self._unreadable: list[str] = []
        self._due: dict[tuple[str, ...], float] = {}
        self._pruned_until: dict[str, datetime | None] = {}

    async def follow_catalog(self) -> None:
        self._kinds, self._unreadable = await self._run(self._read_kinds)
        self._kept_for = {n: kind.keep_for for n, kind in self._kinds.items() if kind.keep_for}
        self._due.clear()

    def _read_kinds(self, tx: Transaction) -> tuple[dict[str, Kind], list[str]]:
        readable: dict[str, Kind] = {}
        rows = kinds.read(tx)
        for name, row in rows.items():
            with suppress(UnreadableKind):
                readable[name] = self._worker.definitions.get(tx, name, row.version).kind
        return readable, [name for name in rows if name not in readable]

    def can_read(self, kind: str) -> bool:
        return kind in self._kinds

    async def run_once(self) -> None:
        for end in await self._run(loose_ends.oldest, retention.BATCH, self._unreadable):
            with surviving("tidy"), suppress(UnreadableKind):
                await self._run(tie_up, end)
        for name in self._kinds.keys() & self.unfinished_kinds:
            with surviving("tidy"):
                await self._expire(name, self._kinds[name].expires_after)
        await self._prune()
        await self._resume_undos()

    def _is_due(self, *task: str, limit_seconds: float) -> bool:
        """A time limit is checked ten times over its length, and at least once a minute."""
        if self._due.get(task, 0) > time.monotonic():
            return False
        self._due[task] = time.monotonic() + min(limit_seconds / 10, _RAREST_SECONDS)
        return True

    async def _expire(self, name: str, seconds: float) -> None:
        if self._is_due("expire", name, limit_seconds=seconds):
            for _ in range(_BATCHES_A_ROUND):
                if not await self._run(retention.expire, name, seconds, self._worker.name):
                    return
            self._due.pop(("expire", name), None)

    async def _prune(self) -> None:
        kept_for = self._kept_for
        if kept_for and self._is_due("prune", limit_seconds=min(kept_for.values())):
            for name in await self._run(erasure.kinds_kept_longer, kept_for):
                self._pruned_until.setdefault(name, None)
        for name in kept_for.keys() & self._pruned_until.keys():
            for _ in range(_BATCHES_A_ROUND):
                since = self._pruned_until.pop(name)
                since = await self._run(
                    retention.prune, name, kept_for[name], self._worker.name, since
                )
                if since is None:
                    break
                self._pruned_until[name] = since

    async def _resume_undos(self) -> None:
        """A loose end resumes an undo at once. This finds any that an older release left waiting."""
        after = Event("", "") if self._is_due("undo", limit_seconds=math.inf) else None
        while after is not None:
            events, after = await self._run(undo_requests.unblocked, after, retention.BATCH)
            for event in events:
                with surviving("tidy"), suppress(UnreadableKind):
                    await self._run(undoing.resume, event)
