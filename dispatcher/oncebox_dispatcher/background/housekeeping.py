"""Expiry, erasure, stopped calls, and what changes of state have left to do.

Each works in small transactions.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from oncebox._postgres.transactions import Transaction
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.catalog.model.later import DEFAULT_DEADLINE_SECONDS
from oncebox_core.operations import awaiting, retention, undoing
from oncebox_core.operations.tying_up import tie_up
from oncebox_core.store import kinds
from oncebox_core.store.catalogs import UnreadableKind
from oncebox_core.store.effects import erasure, loose_ends, ordering, stopped_calls, undo_requests
from oncebox_core.store.effects.events import Event
from oncebox_core.store.guards import limit_lock_waits
from oncebox_dispatcher.wakeup.chores import surviving
from oncebox_dispatcher.worker import Worker

_RAREST_SECONDS = 60
_BATCHES_A_ROUND = 10
_LOCK_MILLISECONDS = 100


class Housekeeper:
    """It looks after every kind that it can read, also those that this process does not send."""

    def __init__(self, worker: Worker) -> None:
        self.unfinished_kinds: list[str] = []
        self._run = worker.database.run_async
        self._worker = worker
        self._kinds: dict[str, Kind] = {}
        self._kept_for: dict[str, float] = {}
        self._unreadable: list[str] = []
        self._takes_reports = False
        self._due: dict[tuple[str, ...], float] = {}
        self._pruned_until: dict[str, datetime | None] = {}

    async def follow_catalog(self) -> None:
        self._kinds, self._unreadable = await self._run(self._read_kinds)
        self._kept_for = {n: kind.keep_for for n, kind in self._kinds.items() if kind.keep_for}
        self._takes_reports = any(kind.accepted for kind in self._kinds.values())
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

    async def run_once(self) -> bool:
        """Returns whether more is waiting."""
        has_more = False
        if self._takes_reports or self._is_due("reports", limit_seconds=math.inf):
            with surviving("tidy"):
                has_more = await self._run(awaiting.review_kept_reports)
        ends = await self._run(loose_ends.oldest, retention.BATCH, self._unreadable)
        tied = 0
        for end in ends:
            with surviving("tidy"), suppress(UnreadableKind):
                await self._run(tie_up, end)
                tied += 1
        for name in self._kinds.keys() & self.unfinished_kinds:
            kind = self._kinds[name]
            deadline = kind.accepted.deadline if kind.accepted else DEFAULT_DEADLINE_SECONDS
            with surviving("tidy"):
                await self._enforce(retention.expire, name, kind.expires_after)
                await self._enforce(awaiting.doubt_overdue, name, deadline)
        for stop_id in await self._run(stopped_calls.due, retention.BATCH):
            with surviving("tidy"):
                await self._run(_review_stopped_call, stop_id)
        if self._is_due("fact turns", limit_seconds=math.inf):
            await self._run(ordering.drop_old_fact_turns)
        await self._prune()
        await self._resume_undos()
        return has_more or tied == retention.BATCH

    def _is_due(self, *task: str, limit_seconds: float) -> bool:
        """A time limit is checked ten times over its length, and at least once a minute."""
        if self._due.get(task, 0) > time.monotonic():
            return False
        self._due[task] = time.monotonic() + min(limit_seconds / 10, _RAREST_SECONDS)
        return True

    async def _enforce(
        self, limit: Callable[[Transaction, str, float, str], bool], name: str, seconds: float
    ) -> None:
        if self._is_due(limit.__name__, name, limit_seconds=seconds):
            for _ in range(_BATCHES_A_ROUND):
                if not await self._run(limit, name, seconds, self._worker.name):
                    return
            self._due.pop((limit.__name__, name), None)

    async def _prune(self) -> None:
        kept_for = self._kept_for
        if kept_for and self._is_due("prune", limit_seconds=min(kept_for.values())):
            await self._run(stopped_calls.erase_kept_longer, kept_for)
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
        """A pending follow-up resumes an undo at once. This finds any that waited out a failover."""
        after = Event("", "") if self._is_due("undo", limit_seconds=math.inf) else None
        while after is not None:
            events, after = await self._run(undo_requests.unblocked, after, retention.BATCH)
            for event in events:
                with surviving("tidy"), suppress(UnreadableKind):
                    await self._run(undoing.resume, event)


def _review_stopped_call(tx: Transaction, stop_id: int) -> None:
    """An agent's open transaction may hold its event. The next round then tries again."""
    limit_lock_waits(tx, _LOCK_MILLISECONDS)
    stopped_calls.review(tx, stop_id)
