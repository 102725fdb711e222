"""A lane for each kind that a dispatcher serves: its gate, its lookups, and the loop that claims and sends."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from datetime import datetime
from enum import IntEnum, auto
from functools import partial
from typing import Any

from msgspec import Struct

from oncebox.shared.tenants import scoped
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import catalog
from oncebox_core.effects import Job, holds
from oncebox_core.effects.queue import OBSERVED, Workload
from oncebox_dispatcher import lookups, telemetry
from oncebox_dispatcher.attempts import Executor, Sent
from oncebox_dispatcher.attempts.claim import Claimed, claimable
from oncebox_dispatcher.gate import GateWorker, judge_observed
from oncebox_dispatcher.polling import PeriodicTask, Poller
from oncebox_dispatcher.tenants import (
    LOOK_AGAIN_SECONDS,
    MOST_BYTES,
    TenantBatches,
    TenantScheduler,
    Turn,
)
from oncebox_dispatcher.worker import Definition, Worker


class KindChoice(Struct, frozen=True):
    """What `--kind` and `--except-kind` say."""

    only: Collection[str]
    excepted: Collection[str]

    def admits(self, kind: str) -> bool:
        return kind not in self.excepted and (kind in self.only or not self.only)


class Lane:
    def __init__(self, definition: Definition, executor: Executor, poller: Poller) -> None:
        self._worker = worker = executor.worker
        self._poller = poller
        self.pipeline = Pipeline(definition, executor, poller)
        self._gate = GateWorker(worker, lambda: self.definition, self.pipeline.wake)
        self._lookups = PeriodicTask("lookup", self._look_up_a_batch)
        self._tenants_lookups = TenantBatches(
            "lookup",
            worker,
            lambda: self.definition,
            lookups.STATES,
            lookups.batch_size,
            partial(lookups.begin, worker),
        )
        self._sweeping = PeriodicTask("sweep", self._sweep_a_batch)
        self._swept_until: datetime | None = None
        self._observing = PeriodicTask("observe", self._judge_observed)
        self._background: list[PeriodicTask | TenantBatches] = [
            *self._gate.tasks,
            self._lookups,
            self._tenants_lookups,
            self._sweeping,
            self._observing,
        ]

    @property
    def definition(self) -> Definition:
        return self.pipeline.definition

    @property
    def is_idle(self) -> bool:
        return self.pipeline.is_idle and not any(task.is_busy for task in self._background)

    def wake(self, state: str) -> None:
        """An effect in this state is due."""
        if state == OBSERVED:
            self._observing.wake()
        elif state in lookups.STATES:
            (self._tenants_lookups if self.definition.kind.per_tenant else self._lookups).wake()
        elif state != State.READY and self.definition.kind.has_gate_step:
            self._gate.wake(state)
        else:
            self.pipeline.wake()

    def reconsider_held(self) -> None:
        """The kind has changed, or this process is new and may have a variable that others lacked."""
        self._swept_until = None
        self._sweeping.wake()

    def stop(self) -> None:
        self.pipeline.stop()
        for task in self._background:
            task.stop()

    async def run(self) -> None:
        await asyncio.gather(self.pipeline.run(), *(task.run() for task in self._background))

    async def _look_up_a_batch(self) -> float | None:
        begun = await lookups.begin(
            self._worker, Turn(self.definition), lookups.batch_size(self.definition)
        )
        async for _ in begun.progress:
            pass
        return 0 if begun.jobs else None

    async def _judge_observed(self) -> float | None:
        return 0 if await judge_observed(self._worker, self.definition) else None

    async def _sweep_a_batch(self) -> float | None:
        name, version = self.definition.name, self.definition.version
        until = await self._worker.database.run_async(holds.sweep, name, version, self._swept_until)
        self._poller.nudge(name)
        if version == self.definition.version:
            self._swept_until = until
        return None if until is None else 0


class Lanes:
    def __init__(
        self, worker: Worker, choice: KindChoice, make_lane: Callable[[Definition], Lane]
    ) -> None:
        self.lanes: dict[str, Lane] = {}
        self._worker = worker
        self._choice = choice
        self._make_lane = make_lane
        self._tasks: list[asyncio.Task[None]] = []
        self._seen: dict[str, int] = {}
        self._stopping = False

    @property
    def is_idle(self) -> bool:
        return all(lane.is_idle for lane in self.lanes.values())

    def stop(self) -> None:
        self._stopping = True
        for lane in self.lanes.values():
            lane.stop()

    def forget(self) -> None:
        """The next update reads every kind afresh."""
        self._seen = dict.fromkeys(self._seen, 0)

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks)

    async def update(self, held_kinds: Collection[str], group: asyncio.TaskGroup) -> None:
        """Follow a new version of the catalog. `held_kinds` are those that have held effects."""
        definitions = await self._worker.database.run_async(self._read)
        self._seen |= {each.name: each.version for each in definitions}
        for definition in () if self._stopping else definitions:
            if definition.name not in self.lanes:
                self.lanes[definition.name] = self._make_lane(definition)
                self._tasks.append(group.create_task(self.lanes[definition.name].run()))
            self.lanes[definition.name].pipeline.definition = definition
            if definition.name in held_kinds:
                self.lanes[definition.name].reconsider_held()

    def _read(self, tx: Transaction) -> list[Definition]:
        """The kinds that have changed."""
        return [
            self._worker.definitions.get(tx, name, row.version)
            for name, row in catalog.read_kinds(tx).items()
            if self._seen.get(name) != row.version and self._choice.admits(name) and not row.removed
        ]

    def served(self) -> list[Lane]:
        return list(self.lanes.values())

    def serving(self, workload: Workload) -> Lane | None:
        lane = self.lanes.get(workload.kind)
        return lane if lane and lane.definition.version == workload.version else None


# The loop that claims one kind's effects, and runs their attempts side by side. Each kind has its own slots,
# so a hanging provider starves no other kind. Within a kind, tenants take turns, and none can fill the slots.
_SMALLEST_BATCH, _LARGEST_BATCH = 100, 500


class Pipeline:
    """`definition` is replaced whenever the kind changes."""

    def __init__(self, definition: Definition, executor: Executor, poller: Poller) -> None:
        self.definition = definition
        self._executor = executor
        self._poller = poller
        telemetry.meter(definition.name)  # Its series start at zero.
        self._slots = Slots()
        self._claiming = PeriodicTask("claim", self._claim)
        self._scheduler = TenantScheduler(executor.worker, self.wake)
        self._tasks: set[asyncio.Task[None]] = set()
        self._lingering: Counter[str] = Counter()

    @property
    def is_idle(self) -> bool:
        return self._slots.is_idle and (self.is_hung or not self._claiming.is_busy)

    @property
    def is_hung(self) -> bool:
        return self._slots.are_hung(self.definition) and not self._spare_slots

    @property
    def hung_names(self) -> list[str]:
        """The kind's name if all its slots hang, and otherwise its name for each tenant whose share does."""
        tenants = self._scheduler.hung_tenants(self._lingering, self._slots.free(self.definition))
        return [scoped(each, self.definition.name) for each in ([""] if self.is_hung else tenants)]

    @property
    def _spare_slots(self) -> int:
        return self._scheduler.spare.free(self.definition.slots) * self.definition.has_spare_slots

    def wake(self) -> None:
        self._claiming.wake()

    def stop(self) -> None:
        self._claiming.stop()
        self._slots.close()

    async def run(self) -> None:
        """Claim whenever woken. Once stopped, return when the calls under way have ended."""
        await self._claiming.run()
        await self._slots.await_no_calls()

    async def _claim(self) -> float | None:
        """Claim a batch and start its calls. Returns when to claim again, if more is due."""
        if not self.definition.kind.is_dispatched:
            return None
        await self._executor.worker.definitions.warm_up(self.definition.name)
        free = await self._slots.await_free(self.definition, lambda: self._spare_slots)
        if free is None:
            return None
        # A claim takes half the slots, so that the database and the network work side by side.
        half = min(max(self.definition.slots // 2, _SMALLEST_BATCH), _LARGEST_BATCH)
        definition, limit = self.definition, min(max(free, self._spare_slots), half)
        slots, states = definition.slots * definition.has_spare_slots, claimable(definition.kind)
        turn, limit = await self._scheduler.next_turn(definition, states, free, limit, slots)
        if not limit:
            return self._scheduler.rest_seconds
        claim = await self._executor.claim(turn, limit)
        for claimed in claim.calls:
            self._slots.enter(Phase.CALLING, claimed.attempt.job)
            self._scheduler.enter(claimed.attempt.job)
            self._start(self._run(claimed))
        has_more = self._scheduler.note(claim.taken, claim.rests)
        if claim.ask_again_in is not None:
            return claim.ask_again_in
        return 0 if has_more else self._scheduler.rest_seconds

    async def _run(self, claimed: Claimed) -> None:
        job, keeps_its_slot = claimed.attempt.job, claimed.attempt.kind.at_most_once
        sent = await self._executor.send(claimed)
        if sent.lingering:
            self._slots.enter(Phase.LINGERING, job)
            self._start(self._await_late_outcome(sent))
        self._slots.leave(Phase.CALLING, job)
        had_answer = sent.settlement.to_state in (State.DONE, State.ACCEPTED, State.FAILED)
        if not (keeps_its_slot or sent.lingering):
            self._scheduler.leave(job, had_answer=had_answer)
        await self._settle(sent)
        if keeps_its_slot and not sent.lingering:
            self._scheduler.leave(job, had_answer=had_answer)

    async def _await_late_outcome(self, sent: Sent) -> None:
        job = sent.claimed.attempt.job
        self._lingering[job.tenant] += 1
        late = await self._executor.await_late_outcome(sent)
        self._lingering -= Counter([job.tenant])
        self._slots.leave(Phase.LINGERING, job)
        self._scheduler.leave(job, had_answer=False)
        await self._settle(late)

    async def _settle(self, sent: Sent) -> None:
        self._slots.enter(Phase.SETTLING, sent.claimed.attempt.job)
        await self._executor.settle(sent)
        self._slots.leave(Phase.SETTLING, sent.claimed.attempt.job)
        if self.definition.kind.is_ordered:  # Another effect may have been waiting for this one.
            self._poller.nudge_every_kind()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """The event loop keeps only weak references to tasks, so they are kept here."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


# With a backlog, a claim waits this long for more slots to come free, since batches are cheaper.
_GATHER_SECONDS = 0.005


class Phase(IntEnum):
    CALLING = auto()
    LINGERING = auto()  # The call has outlived its timeout, and could not be stopped.
    SETTLING = auto()


class Slots:
    def __init__(self) -> None:
        self._bytes = 0
        self._counts = dict.fromkeys(Phase, 0)
        self._changed = asyncio.Event()
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        """A lingering call does not count, since it may never end."""
        return not (self._counts[Phase.CALLING] or self._counts[Phase.SETTLING])

    def are_hung(self, definition: Definition) -> bool:
        is_all_that_is_left = self.is_idle and self._counts[Phase.LINGERING] > 0
        return is_all_that_is_left and self.free(definition) <= 0

    def enter(self, phase: Phase, job: Job) -> None:
        self._counts[phase] += 1
        self._bytes += job.size

    def leave(self, phase: Phase, job: Job) -> None:
        self._counts[phase] -= 1
        self._bytes -= job.size
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def await_free(self, definition: Definition, spare: Callable[[], int]) -> int | None:
        """Returns how many slots are free, once any is or there are spare ones. After `close`, None."""
        while self.free(definition) <= 0 and not (self._is_closed or spare()):
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    LOOK_AGAIN_SECONDS if definition.has_spare_slots else None
                ):
                    await self._await_change()
        if self.free(definition) < definition.slots // 4:
            await asyncio.sleep(_GATHER_SECONDS)
        return None if self._is_closed else max(0, self.free(definition))

    async def await_no_calls(self) -> None:
        while self._counts[Phase.CALLING]:
            await self._await_change()

    async def _await_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def free(self, definition: Definition) -> int:
        if self._bytes >= MOST_BYTES:
            return 0
        slots, unsettled = definition.slots, self._counts[Phase.SETTLING]
        # A crash leaves every unsettled at_most_once effect in doubt, so each keeps its slot.
        # Other kinds may have as many again waiting to be settled.
        waiting = unsettled if definition.kind.at_most_once else max(0, unsettled - slots)
        return slots - self._counts[Phase.CALLING] - self._counts[Phase.LINGERING] - waiting
