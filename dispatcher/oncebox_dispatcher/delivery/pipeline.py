"""One kind's share of a dispatcher. With its own slots, a hanging provider starves no other."""

import asyncio
import random
import time

from oncebox._postgres.database import DATABASE_ERRORS
from oncebox.states import State
from oncebox_dispatcher.attempt import Attempt, Lease
from oncebox_dispatcher.background.lookups import reconcile
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.delivery.claim import Claim
from oncebox_dispatcher.delivery.settler import Report
from oncebox_dispatcher.gate.batch import Gate
from oncebox_dispatcher.outcomes import NotSent, Outcome, Unknown
from oncebox_dispatcher.senders.base import Call
from oncebox_dispatcher.telemetry import metrics, spans
from oncebox_dispatcher.telemetry.logs import log, log_moves, log_outage, where_raised
from oncebox_dispatcher.worker import Chore, Worker

MAX_BATCH = 500
_SMALL_BATCH = 100
# With a backlog, a claim waits this long for a quarter of the slots to come free.
_GATHER_SECONDS = 0.005
_random = random.SystemRandom()


class Lane:
    def __init__(self, name: str, definition: Definition, worker: Worker) -> None:
        self.name = name
        self.definition = definition
        self._worker = worker
        self._meter = metrics.meter(name)
        self._due = asyncio.Event()
        self._freed = asyncio.Event()
        self._stopping = False
        self._claiming = False
        self._calls: set[asyncio.Task[None]] = set()
        self._lingering: set[asyncio.Task[None]] = set()
        self._unsettled = 0
        self._gate = Gate(name, worker, passed=self._due.set)
        self._gating = Chore("gate", self._gate_a_batch)
        self._looking_up = Chore("lookup", lambda: reconcile(name, self.definition, worker))
        self._paced: asyncio.TimerHandle | None = None

    def wake(self, state: str = State.PROPOSED) -> None:
        """An effect in this state is due."""
        if state == State.IN_DOUBT:
            self._looking_up.wake()
        elif state != State.READY and self.definition.kind.is_gated:
            self._gating.wake()
        else:
            self._due.set()

    def stop(self) -> None:
        self._gating.stop()
        self._looking_up.stop()
        self._stopping = True
        self._due.set()
        self._freed.set()

    @property
    def is_idle(self) -> bool:
        has_chores = self._gating.is_busy or self._looking_up.is_busy
        return not (self._claiming or self._calls or self._unsettled or has_chores)

    async def run(self) -> None:
        """Work until stopped, then let the calls under way finish."""
        await asyncio.gather(
            self._gating.run(), self._looking_up.run(), self._claim_until_stopped()
        )

    async def _gate_a_batch(self) -> bool:
        await self._worker.definitions.warm_up(self.name)
        return self.definition.kind.is_gated and await self._gate.run_once(self.definition)

    async def _claim_until_stopped(self) -> None:
        while True:
            await self._due.wait()
            self._claiming = True
            await self._worker.definitions.warm_up(self.name)
            await self._wait_for_slots()
            self._claiming = False
            if self._stopping:
                break
            self._due.clear()
            # Half the slots at a time, so that the database and the network work side by side.
            batch = min(max(self.definition.kind.slots // 2, _SMALL_BATCH), MAX_BATCH)
            if (limit := min(self._free_slots(), batch)) > 0:
                await self._claim(limit)
        if self._calls:
            await asyncio.wait(self._calls)

    def _free_slots(self) -> int:
        kind = self.definition.kind
        # A crash leaves every unsettled at_most_once effect in doubt, so each keeps its slot.
        waiting = self._unsettled if kind.at_most_once else max(0, self._unsettled - kind.slots)
        return kind.slots - len(self._calls) - len(self._lingering) - waiting

    async def _wait_for_slots(self) -> None:
        while self._free_slots() <= 0 and not self._stopping:
            self._freed.clear()
            await self._freed.wait()
        if self._free_slots() < self.definition.kind.slots // 4:
            await asyncio.sleep(_GATHER_SECONDS)

    async def _claim(self, limit: int) -> None:
        worker = self._worker
        lease = Lease(_random.getrandbits(63), worker.lease_seconds, time.monotonic())
        claim = Claim(self.name, self.definition, limit, lease, worker)
        self._claiming = True
        try:
            await worker.database.run_async(claim.take)
        except DATABASE_ERRORS as error:
            log_outage("claim", error)
            # The commit may have gone through. If so, give the effects back rather than let
            # their lease run out, which would put them in doubt.
            for attempt, _ in claim.calls:
                outcome = NotSent("The database did not confirm the claim, so nothing was sent.")
                self._report(attempt, outcome, only_if_held=True)
            return
        finally:
            self._claiming = False
        self._meter.claim.observe(time.monotonic() - lease.began)
        log_moves(self.name, claim.stops)
        for attempt, call in claim.calls:
            worker.settler.hold(attempt.job.id, lease.id)
            self._calls.add(asyncio.create_task(self._perform(attempt, call)))
        if self._paced:
            self._paced.cancel()
        if claim.ask_again_in is not None:
            self._paced = asyncio.get_running_loop().call_later(claim.ask_again_in, self._due.set)

    async def _perform(self, attempt: Attempt, call: Call) -> None:
        outcome: Outcome | None
        began, span = time.monotonic(), spans.begin(attempt)
        try:
            if attempt.lease.is_surely_held():
                outcome = await call()
            else:
                outcome = NotSent("The lease was nearly over, so the call was not started.")
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # A panic in a compiled library is no Exception.
            outcome = Unknown(f"The call failed unexpectedly: {where_raised(error)}.")
        self._meter.call.observe(time.monotonic() - began)
        if span:
            spans.end(span, outcome)
        if outcome is None:
            self._worker.settler.release(attempt.job.id, attempt.lease.id)
        else:
            self._report(attempt, outcome)
        if isinstance(outcome, Unknown) and outcome.lingering:
            self._lingering.add(asyncio.create_task(self._linger(attempt, outcome.lingering)))
        self._leave(self._calls)

    async def _linger(self, attempt: Attempt, call: "asyncio.Future[Outcome]") -> None:
        """A thread cannot be stopped. It keeps its slot, and what it reports is not thrown away."""
        log.warning("a call outlives its timeout", kind=self.name, effect=attempt.job.id)
        self._report(attempt, await call)
        self._leave(self._lingering)

    def _leave(self, tasks: set[asyncio.Task[None]]) -> None:
        tasks.discard(asyncio.current_task())
        self._freed.set()

    def _report(self, attempt: Attempt, outcome: Outcome, *, only_if_held: bool = False) -> None:
        try:
            settlement = attempt.settlement(outcome)
        except Exception as error:  # The outcome counts, even where its reply cannot be read.
            log.error("could not read a reply", effect=attempt.job.id, error=where_raised(error))
            outcome.reply = None
            settlement = attempt.settlement(outcome)
        self._unsettled += 1
        self._worker.settler.submit(
            Report(
                self.name,
                settlement,
                self._settled,
                self.definition.kind,
                attempt.due_since,
                only_if_held,
            )
        )

    def _settled(self) -> None:
        self._unsettled -= 1
        if self.definition.kind.is_ordered:  # It may have been in another's way.
            self._worker.look_again()
        self._freed.set()
