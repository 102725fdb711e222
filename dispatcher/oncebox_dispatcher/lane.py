"""One kind's share of a dispatcher: its gate, its pipeline and its lookups, side by side."""

import asyncio

from oncebox.states import State
from oncebox_dispatcher.background.lookups import look_up_batch
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.delivery.pipeline import Pipeline
from oncebox_dispatcher.delivery.settler import Settler
from oncebox_dispatcher.gate.batch import gate_batch
from oncebox_dispatcher.wakeup.chores import Chore
from oncebox_dispatcher.wakeup.watch import Watch
from oncebox_dispatcher.worker import Worker


class Lane:
    def __init__(
        self, definition: Definition, worker: Worker, settler: Settler, watch: Watch
    ) -> None:
        self._worker = worker
        self._gate = Chore("gate", self._gate_a_batch)
        self._pipeline = Pipeline(definition, worker, settler, watch)
        self._lookups = Chore("lookup", self._look_up_a_batch)

    @property
    def definition(self) -> Definition:
        return self._pipeline.definition

    @definition.setter
    def definition(self, newer: Definition) -> None:
        self._pipeline.definition = newer

    @property
    def is_idle(self) -> bool:
        return self._pipeline.is_idle and not (self._gate.is_busy or self._lookups.is_busy)

    def wake(self, state: str = State.PROPOSED) -> None:
        """An effect in this state is due."""
        if state == State.IN_DOUBT:
            self._lookups.wake()
        elif state != State.READY and self.definition.kind.is_gated:
            self._gate.wake()
        else:
            self._pipeline.wake()

    def stop(self) -> None:
        for part in (self._gate, self._pipeline, self._lookups):
            part.stop()

    async def run(self) -> None:
        await asyncio.gather(self._gate.run(), self._pipeline.run(), self._lookups.run())

    async def _gate_a_batch(self) -> float | None:
        await self._worker.definitions.warm_up(self.definition.name)
        if not self.definition.kind.is_gated:
            return None
        gated = await gate_batch(self._worker, self.definition)
        if gated.has_judged:
            self._pipeline.wake()
        return 0 if gated.has_more else None

    async def _look_up_a_batch(self) -> float | None:
        return 0 if await look_up_batch(self._worker, self.definition) else None
