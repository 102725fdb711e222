"""One kind's gate. It has several ways in, so that effects whose facts hang delay no others."""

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

_NEW, _HELD = 0, 1
# While every batch before it is slow, each of these takes the effects that have fallen due last.
_OVERTAKING = [Entrance((State.PROPOSED, State.WAITING), newest=True, share=0.25)] * 4
_ENTRANCES = [Entrance((State.PROPOSED,)), Entrance((State.WAITING,)), *_OVERTAKING]
_SLOW_SECONDS = 1


class Keeper:
    """`definition` gives the kind as it is now. `judged` is called when some may have passed."""

    def __init__(
        self, worker: Worker, definition: Callable[[], Definition], judged: Callable[[], None]
    ) -> None:
        self._worker = worker
        self._definition = definition
        self._judged = judged
        self._began: dict[int, float] = {}
        self.chores = [
            Chore("gate", partial(self._gate_a_batch, way)) for way in range(len(_ENTRANCES))
        ]

    def wake(self, state: str) -> None:
        for way in (_HELD if state == State.WAITING else _NEW, *range(_HELD + 1, len(_ENTRANCES))):
            self.chores[way].wake()
            if time.monotonic() - self._began.get(way, math.inf) <= _SLOW_SECONDS:
                return

    async def _gate_a_batch(self, way: int) -> float | None:
        definition, has_more = self._definition(), False
        await self._worker.definitions.warm_up(definition.name)
        if not definition.kind.is_gated:
            return None
        self._began[way] = time.monotonic()
        try:
            async for gated in gate_batch(self._worker, definition, _ENTRANCES[way]):
                has_more = gated.has_more
                if gated.has_judged:
                    self._judged()
        finally:
            del self._began[way]
        return 0 if has_more and way in (_NEW, _HELD) else None
