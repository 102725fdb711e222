"""A dispatcher: it wakes its lanes when work is due, and runs the loops that guard them."""

import asyncio
import time
from collections.abc import Collection, Coroutine, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

from oncebox.errors import CatalogError
from oncebox.shared import VERSION, tracing
from oncebox.shared.database import DATABASE_ERRORS
from oncebox.shared.tenants import tenant_and_name
from oncebox.shared.transactions import QUIET_SECONDS
from oncebox.states import State
from oncebox_core import audit, stats, tenants
from oncebox_core.catalog import require_kind
from oncebox_core.effects import holds, search
from oncebox_core.effects.queue import Workload
from oncebox_core.stats import Presence
from oncebox_dispatcher import polling
from oncebox_dispatcher.attempts import Executor
from oncebox_dispatcher.housekeeping import HistoryReader, Housekeeper, recover_leases
from oncebox_dispatcher.lanes import KindChoice, Lane, Lanes
from oncebox_dispatcher.outbound.user_code import WatchedExecutor
from oncebox_dispatcher.polling import PeriodicTask, Poll, Poller
from oncebox_dispatcher.secrets import lacking
from oncebox_dispatcher.telemetry import log
from oncebox_dispatcher.worker import Definition, Worker

# With Redis, a dispatcher still polls this often, and takes work that has waited this long.
SLOW_POLL_SECONDS = 2.0
_IDLE_POLL_SECONDS = 0.02
_HEARTBEAT_SECONDS = 5
_WAKE_SECONDS = 0.25
_HOUSEKEEPING_SECONDS = 1


class Dispatcher:
    """With `until_idle`, it stops by itself once nothing is due and nothing is under way.

    With `redis_url`, it is a Dramatiq worker, and a relay's messages tell it when to look for work.
    It keeps its last commit in `state_folder`.
    """

    def __init__(
        self,
        database_url: str,
        *,
        lease_seconds: float = 30,
        until_idle: bool = False,
        redis_url: str | None = None,
        kinds: Collection[str] = (),
        except_kinds: Collection[str] = (),
        on_rewind: Literal["hold", "continue"] = "hold",
        state_folder: Path | None = None,
    ) -> None:
        self._url = database_url
        self._until_idle = until_idle
        self._named_kinds = [*kinds, *except_kinds]
        self._dramatiq = None
        if redis_url:
            # This is imported late, since Dramatiq is optional and takes memory.
            from oncebox_dispatcher.relay import DramatiqWorker

            self._dramatiq = DramatiqWorker(redis_url, kinds, except_kinds)
        tracing.tracer()  # Setting it up can be slow, so that is done before any lease runs.
        self._executor = Executor(
            database_url, lease_seconds, on_rewind, state_folder, self._forget_the_catalog
        )
        self._worker = self._executor.worker
        pause = SLOW_POLL_SECONDS if redis_url else polling.POLL_SECONDS
        self._poller = Poller(self._worker.database, _IDLE_POLL_SECONDS if until_idle else pause)
        make_lane = partial(Lane, executor=self._executor, poller=self._poller)
        self._lanes = Lanes(self._worker, KindChoice(kinds, except_kinds), make_lane)
        queue = self._dramatiq.queue if self._dramatiq else None
        self._announcer = Announcer(self._worker, queue)
        self._housekeeper = Housekeeper(self._worker)
        self._housekeeping = PeriodicTask("housekeeping", self._keep_house)
        self._recovery = PeriodicTask("recover", self._recover)
        self._kinds_to_recover: set[str] = set()
        self._catalog_version: int | None = None
        self._idle_polls = 0
        self._woken_at = datetime.fromtimestamp(0, UTC)

    @property
    def is_ready(self) -> bool:
        return self._poller.is_ready

    def stop(self) -> None:
        """Stop claiming. `run` returns once the calls under way are settled."""
        self._poller.stop()
        self._worker.stopping.set()
        self._lanes.stop()

    async def run(self) -> None:
        failure = None
        asyncio.get_running_loop().set_default_executor(WatchedExecutor())
        try:
            await self._poller.await_database(patiently=not self._until_idle)
            for kind in () if self._poller.is_stopping else self._named_kinds:
                await self._worker.database.run_async(require_kind, kind)
            log.info("dispatcher started", name=self._worker.name)
            async with self._executor, asyncio.TaskGroup() as group:
                helpers = list(map(group.create_task, self._background()))
                try:
                    await self._poller.run(partial(self._wake_lanes, group))
                except CatalogError as error:  # A newer release has applied the catalog.
                    failure = error
                    self.stop()
                await self._finish_calls()
                for helper in helpers:
                    helper.cancel()
                await asyncio.wait(helpers)
                with polling.logging_errors("wake"):
                    await self._wake_passed_over()
                await _retire(self._worker)
            log.info("dispatcher stopped")
            if failure:
                raise failure
        finally:
            await self._executor.close()

    async def _wake_lanes(self, group: asyncio.TaskGroup, poll: Poll) -> None:
        if poll.catalog_version != self._catalog_version:
            await self._follow_catalog(group, poll)
        self._housekeeper.unfinished_kinds = [each.kind for each in poll.workloads]
        self._kinds_to_recover = {each.kind for each in poll.workloads if each.has_lost_lease}
        if self._kinds_to_recover:
            self._recovery.wake()
        has_work = bool(self._kinds_to_recover)
        for workload in poll.workloads:
            lane = self._lanes.serving(workload)
            if self._until_idle and await self._is_all_paused(workload):
                continue
            awaits_message = self._dramatiq and not poll.was_nudged_for(workload.kind)
            for state, seconds in workload.due_in.items():
                if lane and seconds <= 0:
                    has_work = True
                    if not awaits_message or -seconds >= SLOW_POLL_SECONDS:
                        lane.wake(state)
        if self._until_idle:
            await self._stop_if_idle(has_work)

    async def _is_all_paused(self, workload: Workload) -> bool:
        """A paused tenant's effects stay due, and would keep `until_idle` from ever ending."""
        run, states = self._worker.database.run_async, list(workload.due_in)
        return workload.per_tenant and not await run(tenants.has_due, workload.kind, states)

    async def _stop_if_idle(self, has_work: bool) -> None:
        """Stop after several idle polls in a row, since an effect that ends during one can make others due."""
        is_busy = has_work or self._housekeeping.is_busy or self._worker.passed_over
        is_idle = not is_busy and self._lanes.is_idle
        self._idle_polls = self._idle_polls + 1 if is_idle else 0
        if self._idle_polls <= 2:
            return
        # A hold that was written just as its cause ended is only found out by a second look.
        if woken_at := await self._worker.database.run_async(
            holds.wake_recently_held, self._woken_at
        ):
            self._woken_at, self._idle_polls = woken_at, 0
        else:
            self.stop()

    async def _follow_catalog(self, group: asyncio.TaskGroup, poll: Poll) -> None:
        await self._lanes.update({each.kind for each in poll.workloads if each.has_held}, group)
        await self._housekeeper.follow_catalog()
        await self._announce()
        self._catalog_version = poll.catalog_version
        self._housekeeping.wake()
        if self._dramatiq:  # No message may come for work that was already waiting.
            self._poller.nudge_every_kind()

    def _forget_the_catalog(self) -> None:
        """A database that has gone back in time gives its version numbers to other definitions."""
        self._worker.definitions.forget()
        self._lanes.forget()
        self._catalog_version = None

    def _background(self) -> Iterator[Coroutine[Any, Any, None]]:
        yield self._recovery.run()
        yield self._housekeeping.run()
        yield polling.every(_WAKE_SECONDS, "wake", self._wake_passed_over)
        yield polling.every(_HEARTBEAT_SECONDS, "announce", self._announce)
        yield polling.every(
            _HEARTBEAT_SECONDS,
            "seal",
            HistoryReader(self._worker.database, audit.seal_block).run_once,
        )
        yield polling.every(
            _HEARTBEAT_SECONDS,
            "index",
            HistoryReader(self._worker.database, search.index_batch).run_once,
        )
        yield polling.every(_HEARTBEAT_SECONDS, "count", self._count)
        if self._dramatiq:
            yield self._dramatiq.run(lambda kinds: self._poller.nudge(*kinds))
        elif not self._until_idle:
            yield polling.listen(self._url, self._hear)

    def _hear(self, kinds: list[str]) -> None:
        """Wake the named kinds at once, and poll a moment later, so that the poll does not delay them."""
        lanes = [lane for lane in self._lanes.served() if lane.definition.name in kinds]
        for lane in lanes:
            lane.wake(State.PROPOSED)
        asyncio.get_running_loop().call_later(QUIET_SECONDS if lanes else 0, self._poller.nudge)

    async def _recover(self) -> None:
        for kind in self._kinds_to_recover:
            with polling.logging_errors("recover"):
                await recover_leases(self._worker, kind)

    async def _wake_passed_over(self) -> None:
        await self._worker.passed_over.wake(self._worker.database, self._worker.lease_seconds)

    async def _keep_house(self) -> float:
        with polling.logging_errors("housekeeping"):
            if await self._housekeeper.run_once():
                return 0
        return _HOUSEKEEPING_SECONDS

    async def _announce(self) -> None:
        lanes = self._lanes.served()
        hung = [name for lane in lanes for name in lane.pipeline.hung_names]
        await self._announcer.announce([lane.definition for lane in lanes], hung)

    async def _count(self) -> None:
        while await self._worker.database.run_async(stats.count_batch):
            pass

    async def _finish_calls(self) -> None:
        log.info("stopping once the calls under way are settled")
        await self._lanes.finish()
        deadline = time.monotonic() + self._worker.lease_seconds
        while not self._lanes.is_idle and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        if not self._lanes.is_idle:
            log.error("some outcomes could not be stored; their effects will be recovered")


class Announcer:
    """Keeps this dispatcher's row fresh. The row can be large, so it is rewritten only on a change."""

    def __init__(self, worker: Worker, queue: str | None) -> None:
        self._queue = queue
        self._worker = worker
        self._announced: Presence | None = None

    async def announce(self, served: list[Definition], hung: list[str]) -> None:
        kinds, run = {each.name: each.kind for each in served}, self._worker.database.run_async
        presence = Presence(
            self._worker.name, list(kinds), lacking(kinds), VERSION, hung, self._queue
        )
        for name in set(hung) - set(self._announced.hung if self._announced else ()):
            tenant, kind = tenant_and_name(name)
            whose = {"tenant": tenant} if tenant else {}
            log.error("every slot is taken by a call that hangs", kind=kind, **whose)
        if presence != self._announced or not await run(stats.touch_dispatcher, presence.name):
            await run(stats.announce_dispatcher, presence)
            self._announced = presence


async def _retire(worker: Worker) -> None:
    """If this fails, the row grows old and stops counting by itself."""
    with suppress(*DATABASE_ERRORS):
        await worker.database.run_async(stats.retire_dispatcher, worker.name)
