"""Periodic work, in small transactions: expiry, erasure, stopped calls, follow-ups and lost leases."""

import math
import time
from collections.abc import Callable
from datetime import datetime

import msgspec

from oncebox.shared.database import Database
from oncebox.shared.outcomes import NotSent, Outcome, Unknown
from oncebox.shared.transactions import (
    Transaction,
    guard_order,
    guard_transaction,
    limit_lock_waits,
)
from oncebox_core import catalog, reports, retention, undo
from oncebox_core.catalog import DEFAULT_DEADLINE_SECONDS
from oncebox_core.effects import Event, Job, follow_ups, history, holds, move, queue, search
from oncebox_core.effects.jobs import read_job
from oncebox_core.effects.moves import Settlement
from oncebox_dispatcher import telemetry
from oncebox_dispatcher.attempts.settlement import Tries, make_settlement
from oncebox_dispatcher.polling import logging_errors
from oncebox_dispatcher.senders.base import Lease
from oncebox_dispatcher.telemetry import log_moves
from oncebox_dispatcher.worker import Worker

_RAREST_SECONDS = 60
_YOUNG_REPORT_SECONDS = 10
_BATCHES_A_ROUND = 10
_LOCK_MILLISECONDS = 100


class Housekeeper:
    """Does the periodic work for every kind, including those that this process does not send."""

    def __init__(self, worker: Worker) -> None:
        self.unfinished_kinds: list[str] = []
        self._run = worker.database.run_async
        self._worker = worker
        self._kinds: dict[str, catalog.StoredKind] = {}
        self._kept_for: dict[str, float] = {}
        self._takes_reports = False
        self._due: dict[tuple[str, ...], float] = {}
        self._pruned_until: dict[str, datetime | None] = {}

    async def follow_catalog(self) -> None:
        self._kinds = await self._run(catalog.newest_kinds)
        self._kept_for = {n: kind.keep_for for n, kind in self._kinds.items() if kind.keep_for}
        self._takes_reports = any(kind.accepted for kind in self._kinds.values())
        self._due.clear()

    async def run_once(self) -> bool:
        """Returns whether more is waiting."""
        has_more = False
        with logging_errors("housekeeping"):
            if self._is_due("reports", limit_seconds=math.inf):
                if has_more := await self._run(reports.review_kept_reports):
                    del self._due["reports",]
            elif self._takes_reports:
                has_more = await self._run(reports.review_kept_reports, _YOUNG_REPORT_SECONDS)
        pending = await self._run(follow_ups.oldest_pending, retention.BATCH)
        finished = 0
        for each in pending:
            with logging_errors("housekeeping"):
                await self._run(_finish_follow_up, each)
                finished += 1
        for name in self._kinds.keys() & self.unfinished_kinds:
            kind = self._kinds[name]
            deadline = kind.accepted.deadline if kind.accepted else DEFAULT_DEADLINE_SECONDS
            with logging_errors("housekeeping"):
                await self._enforce(retention.expire, name, kind.expires_after)
                await self._enforce(reports.doubt_overdue, name, deadline)
        for stop_id in await self._run(search.stops_due_for_review, retention.BATCH):
            with logging_errors("housekeeping"):
                await self._run(_review_stopped_call, stop_id)
        if self._is_due("fact turns", limit_seconds=math.inf):
            await self._run(holds.drop_old_fact_turns)
        await self._prune()
        await self._resume_undos()
        return has_more or finished == retention.BATCH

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
            await self._run(search.erase_old_stops, kept_for)
            for name in await self._run(retention.kinds_kept_longer, kept_for):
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
            events, after = await self._run(undo.unblocked, after, retention.BATCH)
            for event in events:
                with logging_errors("housekeeping"):
                    await self._run(undo.resume_undo, event)


def _finish_follow_up(tx: Transaction, pending: follow_ups.PendingFollowUp) -> None:
    guard_order(tx)
    if not follow_ups.take_pending(tx, pending):
        return
    job = read_job(tx, pending.effect_id)
    match pending.task:
        case "undo":
            undo.resume_undo(tx, job.event)
        case "wake":
            follow_ups.wake_those_behind(tx, [job])
        # Once the effect has moved on, the news is out of date.
        case "notify" if (job.state, job.attempt) == (pending.state, pending.attempt):
            follow_ups.notify(tx, job.kind, [job])


def _review_stopped_call(tx: Transaction, stop_id: int) -> None:
    """An agent's open transaction may hold its event. The next round then tries again."""
    limit_lock_waits(tx, _LOCK_MILLISECONDS)
    search.review_stop(tx, stop_id)


class HistoryReader:
    """Feeds new history rows to `step`. A round covers the rows of the round before, once those have committed.

    `step` handles one batch of rows up to an id, and returns whether there are more.
    """

    def __init__(self, database: Database, step: Callable[[Transaction, int], object]) -> None:
        self._database, self._step = database, step
        self._horizon, self._server = history.Horizon(), ""

    async def run_once(self) -> None:
        while await self._database.run_async(self._go_on):
            pass

    def _go_on(self, tx: Transaction) -> bool:
        # After a failover, the ids below an earlier horizon may be handed out again.
        if (server := history.server(tx)) != self._server:
            self._horizon, self._server = history.Horizon(), server
        if not history.has_passed(tx, self._horizon):
            return False
        if not (has_more := bool(self._step(tx, self._horizon.upto))):
            self._horizon = history.horizon(tx)
        return has_more


BATCH = 200
_SILENT = "Its dispatcher went silent, and the lease ran out."


async def recover_leases(worker: Worker, kind: str) -> None:
    while settlements := await worker.database.run_async(recover_batch, worker, kind):
        telemetry.meter(kind).leases_lost.inc(len(settlements))
        log_moves(kind, settlements)


def recover_batch(tx: Transaction, worker: Worker, kind: str) -> list[Settlement]:
    guard_transaction(tx, worker.lease_seconds)
    settlements = [_lost_lease(tx, job, worker) for job in queue.lock_expired(tx, kind, BATCH)]
    move(tx, settlements, worker.name)
    return settlements


def _lost_lease(tx: Transaction, job: Job, worker: Worker) -> Settlement:
    assert job.catalog_version is not None
    assert job.lease_id is not None
    kind = worker.definitions.get(tx, job.kind, job.catalog_version).kind
    # A sql effect commits together with `done`, so one that is not done has not happened.
    outcome: Outcome = NotSent(_SILENT) if kind.sql else Unknown(_SILENT)
    if kind.in_place:  # Nobody else would repeat it, even where that is safe.
        outcome = Unknown("Its caller went silent, and the lease ran out.", is_final=True)
    lasted = (job.now - job.state_since).total_seconds()
    retried_for = job.retried_for + min(lasted, kind.timeout)
    so_far = Tries(job.tries, retried_for, lasted, job.in_doubt_for())
    lease = Lease(job.lease_id, worker.lease_seconds, began=0)
    settlement = make_settlement(job, job.attempt, lease, kind, so_far, outcome)
    lost = msgspec.structs.replace(settlement, event="lease_lost")
    return reports.with_late_confirmation(job, lost)
