"""The loop that claims one kind's effects, and runs their attempts side by side.

Each kind has its own slots, so a hanging provider starves no other kind. Within a kind, tenants take
turns, and none can fill the slots.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.delivery.claim import Claimed, claimable
from oncebox_dispatcher.delivery.executor import Executor, Sent
from oncebox_dispatcher.delivery.slots import Phase, Slots
from oncebox_dispatcher.telemetry import metrics
from oncebox_dispatcher.tenants.rota import Rota
from oncebox_dispatcher.wakeup.chores import Chore
from oncebox_dispatcher.wakeup.watch import Watch

_SMALLEST_BATCH, _LARGEST_BATCH = 100, 500


class Pipeline:
    """`definition` is replaced whenever the kind changes."""

    def __init__(self, definition: Definition, executor: Executor, watch: Watch) -> None:
        self.definition = definition
        self._executor = executor
        self._watch = watch
        metrics.meter(definition.name)  # Its series start at zero.
        self._slots = Slots()
        self._claiming = Chore("claim", self._claim)
        self._rota = Rota(executor.worker, self.wake)
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_idle(self) -> bool:
        return self._slots.is_idle and (self.is_hung or not self._claiming.is_busy)

    @property
    def is_hung(self) -> bool:
        return self._slots.are_hung(self.definition)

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
        await self._executor.worker.definitions.warm_up(self.definition.name)
        free = await self._slots.await_free(self.definition)
        if not free:
            return None
        # A claim takes half the slots, so that the database and the network work side by side.
        half = min(max(self.definition.slots // 2, _SMALLEST_BATCH), _LARGEST_BATCH)
        definition, limit = self.definition, min(free, half)
        turn = await self._rota.next_turn(definition, claimable(definition.kind), free, limit)
        if turn is None:
            return self._rota.rest_seconds
        claim = await self._executor.claim(turn, limit)
        for claimed in claim.calls:
            self._slots.enter(Phase.CALLING, claimed.attempt.job)
            self._rota.enter(claimed.attempt.job)
            self._start(self._run(claimed))
        has_more = self._rota.note(claim.taken, claim.rests)
        if claim.ask_again_in is not None:
            return claim.ask_again_in
        return 0 if has_more else self._rota.rest_seconds

    async def _run(self, claimed: Claimed) -> None:
        job, keeps_its_slot = claimed.attempt.job, claimed.attempt.kind.at_most_once
        sent = await self._executor.send(claimed)
        if sent.lingering:
            self._slots.enter(Phase.LINGERING, job)
            self._rota.enter(job)
            self._start(self._await_late_outcome(sent))
        self._slots.leave(Phase.CALLING, job)
        if not keeps_its_slot:
            self._rota.leave(job)
        await self._settle(sent)
        if keeps_its_slot:
            self._rota.leave(job)

    async def _await_late_outcome(self, sent: Sent) -> None:
        late = await self._executor.await_late_outcome(sent)
        self._slots.leave(Phase.LINGERING, sent.claimed.attempt.job)
        self._rota.leave(sent.claimed.attempt.job)
        await self._settle(late)

    async def _settle(self, sent: Sent) -> None:
        self._slots.enter(Phase.SETTLING, sent.claimed.attempt.job)
        await self._executor.settle(sent)
        self._slots.leave(Phase.SETTLING, sent.claimed.attempt.job)
        if self.definition.kind.is_ordered:  # Another effect may have been waiting for this one.
            self._watch.nudge_every_kind()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """The event loop keeps only weak references to tasks, so they are kept here."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
