"""One kind's gate. It has several ways in, so that effects whose facts hang delay no others."""

import math
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

from oncebox.states import State
from oncebox_core.store.effects.jobs import Job
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.admission import Admission, Entrance, admit, batch_size
from oncebox_dispatcher.gate.batch import judge_batch
from oncebox_dispatcher.tenants.rounds import Begun, Rounds
from oncebox_dispatcher.tenants.turns import Turn
from oncebox_dispatcher.wakeup.chores import Chore
from oncebox_dispatcher.worker import Worker

_NEW, _HELD = 0, 1
# While every batch before it is slow, each of these takes the effects that have fallen due last.
_OVERTAKING = [Entrance((State.PROPOSED, State.WAITING), newest=True, share=0.25)] * 4
_ENTRANCES = [Entrance((State.PROPOSED,)), Entrance((State.WAITING,)), *_OVERTAKING]
# With a backlog, a second batch is judged while the first waits for the database.
_ALONGSIDE = len(_ENTRANCES)
_ENTRANCES.append(_ENTRANCES[_NEW])
_SLOW_SECONDS = 1
# Tenants need no overtaking, since their batches run side by side.
_TENANTS = Entrance((State.WAITING, State.PROPOSED))


def _slots(definition: Definition) -> int:
    return min(
        [2 * batch_size(definition), *filter(None, (a.at_once for a in definition.askers.values()))]
    )


def _may_overlap(definition: Definition) -> bool:
    """It may not where one verdict bears on the next, or where `slots` bounds a source's load."""
    kind = definition.kind
    return not (definition.calls_out or kind.budgets or kind.similar or kind.is_ordered)


class Keeper:
    """`definition` gives the kind as it is now. `judged` is called when some may have passed."""

    def __init__(
        self, worker: Worker, definition: Callable[[], Definition], judged: Callable[[], None]
    ) -> None:
        self._worker = worker
        self._definition = definition
        self._judged = judged
        self._began: dict[int, float] = {}
        self._rounds = Rounds(
            "gate", worker, definition, _TENANTS.states, _slots, partial(self._begin, _TENANTS)
        )
        self._ways = [
            Chore("gate", partial(self._gate_a_batch, way)) for way in range(len(_ENTRANCES))
        ]
        self.chores: list[Chore | Rounds] = [*self._ways, self._rounds]

    def wake(self, state: str) -> None:
        if self._definition().kind.per_tenant:
            self._rounds.wake()
            return
        for way in (_HELD if state == State.WAITING else _NEW, *range(_HELD + 1, _ALONGSIDE)):
            self._ways[way].wake()
            if time.monotonic() - self._began.get(way, math.inf) <= _SLOW_SECONDS:
                return

    async def _gate_a_batch(self, way: int) -> float | None:
        definition, entrance = self._definition(), _ENTRANCES[way]
        await self._worker.definitions.warm_up(definition.name)
        if definition.kind.per_tenant or not definition.kind.is_gated:
            return None
        self._began[way] = time.monotonic()
        try:
            turn, limit = Turn(definition), math.ceil(batch_size(definition) * entrance.share)
            admission = await self._worker.database.run_async(
                admit, self._worker, turn, entrance, limit
            )
            if admission.has_more and way == _NEW and _may_overlap(definition):
                self._ways[_ALONGSIDE].wake()
            async for _ in self._judge(turn, admission):
                pass
        finally:
            del self._began[way]
        return 0 if admission.has_more and way in (_NEW, _HELD) else None

    async def _begin(self, entrance: Entrance, turn: Turn, limit: int) -> Begun:
        limit = limit if turn.definition.kind.is_gated else 0
        admission = await self._worker.database.run_async(
            admit, self._worker, turn, entrance, limit
        )
        jobs = [each.job for each in admission.admitted]
        return Begun(admission.taken, jobs, self._judge(turn, admission))

    async def _judge(self, turn: Turn, admission: Admission) -> AsyncIterator[list[Job]]:
        async for jobs in judge_batch(self._worker, turn, admission.admitted):
            self._judged()
            yield jobs
