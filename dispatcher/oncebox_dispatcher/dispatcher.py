"""A dispatcher: it wakes its lanes when work is due, and runs the loops that guard them."""

import asyncio
import time
from collections.abc import Collection, Coroutine, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

from oncebox import _tracing
from oncebox._postgres.nudge import QUIET_SECONDS
from oncebox.states import State
from oncebox_core.operations import audit
from oncebox_core.store.effects import holds, tenant_queue, terms
from oncebox_core.store.effects.workloads import Workload
from oncebox_core.store.kinds import require_kind
from oncebox_core.store.stats import tally
from oncebox_dispatcher.background import presence
from oncebox_dispatcher.background.follower import Follower
from oncebox_dispatcher.background.housekeeping import Housekeeper
from oncebox_dispatcher.background.recovery import recover
from oncebox_dispatcher.delivery.executor import Executor
from oncebox_dispatcher.lane import Lane
from oncebox_dispatcher.outbound.threads import WatchedExecutor
from oncebox_dispatcher.roster import KindChoice, Roster
from oncebox_dispatcher.telemetry.logs import log
from oncebox_dispatcher.wakeup.chores import Chore, every, surviving
from oncebox_dispatcher.wakeup.listener import listen
from oncebox_dispatcher.wakeup.watch import POLL_SECONDS, Poll, Watch

# With Redis, a dispatcher still polls this often, and takes work that has waited this long.
SLOW_POLL_SECONDS = 2.0
_IDLE_POLL_SECONDS = 0.02
_HEARTBEAT_SECONDS = 5
_TIDY_SECONDS = 1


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
            from oncebox_dispatcher.wakeup.broker import DramatiqWorker

            self._dramatiq = DramatiqWorker(redis_url, kinds, except_kinds)
        _tracing.tracer()  # Setting it up can be slow, so that is done before any lease runs.
        self._executor = Executor(
            database_url, lease_seconds, on_rewind, state_folder, self._forget_the_catalog
        )
        self._worker = self._executor.worker
        pause = SLOW_POLL_SECONDS if redis_url else POLL_SECONDS
        self._watch = Watch(self._worker.database, _IDLE_POLL_SECONDS if until_idle else pause)
        make_lane = partial(Lane, executor=self._executor, watch=self._watch)
        self._roster = Roster(self._worker, KindChoice(kinds, except_kinds), make_lane)
        queue = self._dramatiq.queue if self._dramatiq else None
        self._announcer = presence.Announcer(self._worker, queue)
        self._housekeeper = Housekeeper(self._worker)
        self._tidying = Chore("tidy", self._tidy)
        self._recovery = Chore("recover", self._recover)
        self._kinds_to_recover: set[str] = set()
        self._catalog_version: int | None = None
        self._idle_polls = 0
        self._hastened_at = datetime.fromtimestamp(0, UTC)

    @property
    def is_ready(self) -> bool:
        return self._watch.is_ready

    def stop(self) -> None:
        """Stop claiming. `run` returns once the calls under way are settled."""
        self._watch.stop()
        self._worker.stopping.set()
        self._roster.stop()

    async def run(self) -> None:
        asyncio.get_running_loop().set_default_executor(WatchedExecutor())
        try:
            await self._watch.await_database(patiently=not self._until_idle)
            for kind in () if self._watch.is_stopping else self._named_kinds:
                await self._worker.database.run_async(require_kind, kind)
            log.info("dispatcher started", name=self._worker.name)
            async with self._executor, asyncio.TaskGroup() as group:
                helpers = list(map(group.create_task, self._background()))
                await self._watch.run(partial(self._wake_lanes, group))
                await self._finish_calls()
                for helper in helpers:
                    helper.cancel()
                await asyncio.wait(helpers)
                await presence.retire(self._worker)
            log.info("dispatcher stopped")
        finally:
            await self._executor.close()

    async def _wake_lanes(self, group: asyncio.TaskGroup, poll: Poll) -> None:
        if poll.catalog_version != self._catalog_version:
            await self._follow_catalog(group, poll)
        self._housekeeper.unfinished_kinds = [each.kind for each in poll.workloads]
        self._kinds_to_recover = {each.kind for each in poll.workloads if each.has_lost_lease}
        if self._kinds_to_recover:
            self._recovery.wake()
        has_work = any(map(self._housekeeper.can_read, self._kinds_to_recover))
        for workload in poll.workloads:
            lane = self._roster.serving(workload)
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
        return workload.per_tenant and not await run(tenant_queue.has_due, workload.kind, states)

    async def _stop_if_idle(self, has_work: bool) -> None:
        """It takes several idle polls in a row, since what ends during one can make more due."""
        is_busy = has_work or self._tidying.is_busy
        is_idle = not is_busy and self._roster.is_idle
        self._idle_polls = self._idle_polls + 1 if is_idle else 0
        if self._idle_polls <= 2:
            return
        # A hold that was written just as its cause ended is only found out by a second look.
        if hastened := await self._worker.database.run_async(holds.hasten_fresh, self._hastened_at):
            self._hastened_at, self._idle_polls = hastened, 0
        else:
            self.stop()

    async def _follow_catalog(self, group: asyncio.TaskGroup, poll: Poll) -> None:
        await self._roster.update({each.kind for each in poll.workloads if each.has_held}, group)
        await self._housekeeper.follow_catalog()
        await self._announce()
        self._catalog_version = poll.catalog_version
        self._tidying.wake()
        if self._dramatiq:  # No message may come for work that was already waiting.
            self._watch.nudge_every_kind()

    def _forget_the_catalog(self) -> None:
        """A database that has gone back in time gives its version numbers to other definitions."""
        self._worker.definitions.forget()
        self._roster.forget()
        self._catalog_version = None

    def _background(self) -> Iterator[Coroutine[Any, Any, None]]:
        yield self._recovery.run()
        yield self._tidying.run()
        yield every(_HEARTBEAT_SECONDS, "announce", self._announce)
        yield every(
            _HEARTBEAT_SECONDS, "seal", Follower(self._worker.database, audit.seal_block).run_once
        )
        yield every(
            _HEARTBEAT_SECONDS, "index", Follower(self._worker.database, terms.index_batch).run_once
        )
        yield every(_HEARTBEAT_SECONDS, "count", self._count)
        if self._dramatiq:
            yield self._dramatiq.run(lambda kinds: self._watch.nudge(*kinds))
        elif not self._until_idle:
            yield listen(self._url, self._hear)

    def _hear(self, kinds: list[str]) -> None:
        """The poll comes after the kinds that were named have had their start, so as not to delay them."""
        lanes = [lane for lane in self._roster.served() if lane.definition.name in kinds]
        for lane in lanes:
            lane.wake(State.PROPOSED)
        asyncio.get_running_loop().call_later(QUIET_SECONDS if lanes else 0, self._watch.nudge)

    async def _recover(self) -> None:
        for kind in self._kinds_to_recover:
            with surviving("recover"):
                await recover(self._worker, kind)

    async def _tidy(self) -> float:
        with surviving("tidy"):
            if await self._housekeeper.run_once():
                return 0
        return _TIDY_SECONDS

    async def _announce(self) -> None:
        lanes = self._roster.served()
        hung = [lane.definition.name for lane in lanes if lane.pipeline.is_hung]
        await self._announcer.announce([lane.definition for lane in lanes], hung)

    async def _count(self) -> None:
        while await self._worker.database.run_async(tally.count_batch):
            pass

    async def _finish_calls(self) -> None:
        log.info("stopping once the calls under way are settled")
        await self._roster.finish()
        deadline = time.monotonic() + self._worker.lease_seconds
        while not self._roster.is_idle and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        if not self._roster.is_idle:
            log.error("some outcomes could not be stored; their effects will be recovered")
