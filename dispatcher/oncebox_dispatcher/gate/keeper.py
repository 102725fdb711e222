"""One kind's gate. It has three ways in, so that effects whose facts hang delay no others."""

import math
import time
from collections.abc import Callable
from functools import partial

from oncebox.states import State
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.admission import Entrance
from oncebox_dispatcher.gate.batch import gate_batch
from oncebox_dispatcher.wakeup.chores import Chore
from oncebox_dispatcher.worker import Worker

_NEW, _HELD = Entrance((State.PROPOSED,)), Entrance((State.WAITING,))
# While a batch is slow, this takes the effects that have fallen due last.
_OVERTAKING = Entrance((State.PROPOSED, State.WAITING), newest=True, share=0.25)
_SLOW_SECONDS = 1


class Keeper:
    """`definition` gives the kind as it is now. `judged` is called when some may have passed."""

    def __init__(
        self, worker: Worker, definition: Callable[[], Definition], judged: Callable[[], None]
    ) -> None:
        self._worker = worker
        self._definition = definition
        self._judged = judged
        self._began: dict[Entrance, float] = {}
        self.chores = {
            each: Chore("gate", partial(self._gate_a_batch, each))
            for each in (_NEW, _HELD, _OVERTAKING)
        }

    def wake(self, state: str) -> None:
        entrance = _HELD if state == State.WAITING else _NEW
        self.chores[entrance].wake()
        if time.monotonic() - self._began.get(entrance, math.inf) > _SLOW_SECONDS:
            self.chores[_OVERTAKING].wake()

    async def _gate_a_batch(self, entrance: Entrance) -> float | None:
        definition, has_more = self._definition(), False
        await self._worker.definitions.warm_up(definition.name)
        if not definition.kind.is_gated:
            return None
        self._began[entrance] = time.monotonic()
        try:
            async for gated in gate_batch(self._worker, definition, entrance):
                has_more = gated.has_more
                if gated.has_judged:
                    self._judged()
        finally:
            del self._began[entrance]
        return 0 if has_more and entrance is not _OVERTAKING else None
