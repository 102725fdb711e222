"""One kind's effects, from claim to settlement. It reads from top to bottom.

    claim a batch -> for each effect: send -> decide the next step -> store it

Each kind has its own pipeline and its own slots, so a hanging provider starves no other kind.
Within it tenants take turns, and none can fill the slots.
"""

import asyncio
import time
from collections.abc import Awaitable, Coroutine
from typing import Any

from oncebox._postgres.bridge import run_bridged
from oncebox_core.store.effects.moves import Settlement
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.delivery.claim import claim_batch, claimable
from oncebox_dispatcher.delivery.row_writes import write_row
from oncebox_dispatcher.delivery.settlement import settlement_of
from oncebox_dispatcher.delivery.settler import Settler
from oncebox_dispatcher.delivery.slots import Phase, Slots
from oncebox_dispatcher.outcomes import Committed, Confirmed, NotSent, Outcome, Unknown
from oncebox_dispatcher.senders.base import Call, RowWrite
from oncebox_dispatcher.telemetry import metrics, spans
from oncebox_dispatcher.telemetry.logs import log, log_moves, where_raised
from oncebox_dispatcher.tenants.rota import Rota
from oncebox_dispatcher.wakeup.chores import Chore
from oncebox_dispatcher.wakeup.watch import Watch
from oncebox_dispatcher.worker import Worker

_SMALLEST_BATCH, _LARGEST_BATCH = 100, 500
_INTRODUCTION_SECONDS = 0.05
_UNCONFIRMED_CLAIM = NotSent("The database did not confirm the claim, so nothing was sent.")


class Pipeline:
    """`definition` is replaced whenever the kind changes."""

    def __init__(
        self, definition: Definition, worker: Worker, settler: Settler, watch: Watch
    ) -> None:
        self.definition = definition
        self._worker = worker
        self._settler = settler
        self._watch = watch
        self._meter = metrics.meter(definition.name)
        self._slots = Slots()
        self._claiming = Chore("claim", self._claim)
        self._rota = Rota(worker, self.wake)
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
        await self._worker.definitions.warm_up(self.definition.name)
        free = await self._slots.await_free(self.definition)
        if not free:
            return None
        if self.definition.kind.needs_a_witness and not self._worker.memory.would_be_missed:
            return _INTRODUCTION_SECONDS
        # A claim takes half the slots, so that the database and the network work side by side.
        half = min(max(self.definition.slots // 2, _SMALLEST_BATCH), _LARGEST_BATCH)
        definition, limit = self.definition, min(free, half)
        turn = await self._rota.next_turn(definition, claimable(definition.kind), free, limit)
        if turn is None:
            return self._rota.rest_seconds
        began = time.monotonic()
        claim = await run_bridged(claim_batch, self._worker, turn, limit)
        if claim.is_confirmed:
            self._meter.claim.observe(time.monotonic() - began)
        log_moves(self.definition.name, claim.stops)
        for prepared in claim.calls:
            self._slots.enter(Phase.CALLING, prepared.attempt.job)
            self._rota.enter(prepared.attempt.job)
            self._settler.leases.hold(prepared.attempt)
            self._start(self._deliver(prepared.attempt, prepared.call, claim.is_confirmed))
        has_more = self._rota.note(claim.taken, claim.rests)
        if claim.ask_again_in is not None:
            return claim.ask_again_in
        return 0 if has_more else self._rota.rest_seconds

    async def _deliver(self, attempt: Attempt, call: Call, is_claimed: bool) -> None:
        # An unconfirmed claim may have committed all the same. Its effects are given back as not
        # sent, because letting their leases run out would put them in doubt.
        outcome = await self._send(attempt, call) if is_claimed else _UNCONFIRMED_CLAIM
        if isinstance(outcome, Unknown) and outcome.lingering:
            self._slots.enter(Phase.LINGERING, attempt.job)
            self._rota.enter(attempt.job)
            self._settler.leases.linger(attempt)
            self._start(self._await_late_outcome(attempt, outcome.lingering))
        self._slots.leave(Phase.CALLING, attempt.job)
        if not isinstance(outcome, Confirmed):
            self.definition.distrust(attempt.secrets)
        settlement, is_stored = settlement_of(attempt, outcome), isinstance(outcome, Committed)
        del outcome  # A parsed reply can take 20 MB, and a hundred may wait to be stored.
        # An at_most_once effect keeps its slot until it is settled.
        if not attempt.kind.at_most_once:
            self._rota.leave(attempt.job)
        await self._settle(attempt, settlement, is_stored=is_stored, only_if_held=not is_claimed)
        if attempt.kind.at_most_once:
            self._rota.leave(attempt.job)

    async def _send(self, attempt: Attempt, call: Call) -> Outcome:
        began, span = time.monotonic(), spans.begin(attempt)
        outcome: Outcome
        try:
            if not attempt.lease.is_surely_held():
                outcome = NotSent("The lease was nearly over, so the call was not started.")
            elif isinstance(call, RowWrite):
                outcome = await write_row(attempt, call, self._worker.name)
            else:
                outcome = await call()
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # A panic in a compiled library is no Exception.
            outcome = Unknown(f"The call failed unexpectedly: {where_raised(error)}.")
        self._meter.call.observe(time.monotonic() - began)
        if span:
            spans.end(span, outcome)
        return outcome

    async def _settle(
        self,
        attempt: Attempt,
        settlement: Settlement,
        *,
        is_stored: bool = False,
        only_if_held: bool = False,
    ) -> None:
        self._slots.enter(Phase.SETTLING, attempt.job)
        if is_stored:
            had_lease = True
            log_moves(self.definition.name, [settlement])
        else:
            store = self._settler.store
            had_lease = await store(
                attempt.job, settlement, self.definition, only_if_held=only_if_held
            )
        self._settler.leases.release(attempt)
        self._slots.leave(Phase.SETTLING, attempt.job)
        if had_lease:
            self._meter.settled(settlement, attempt.due_since)
        if self.definition.kind.is_ordered:  # Another effect may have been waiting for this one.
            self._watch.nudge_every_kind()

    async def _await_late_outcome(self, attempt: Attempt, call: Awaitable[Outcome]) -> None:
        """A thread cannot be stopped. It keeps its slot, and what it reports still counts."""
        log.warning("a call outlives its timeout", kind=attempt.job.kind, effect=attempt.job.id)
        outcome = await call
        self._slots.leave(Phase.LINGERING, attempt.job)
        self._rota.leave(attempt.job)
        self._settler.leases.stop_lingering(attempt)
        await self._settle(attempt, settlement_of(attempt, outcome))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        """The event loop keeps only weak references to tasks, so they are kept here."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
