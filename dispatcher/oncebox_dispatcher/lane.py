"""One kind's share of a dispatcher: its gate, its pipeline and its lookups, side by side."""

import asyncio
from datetime import datetime
from functools import partial

from oncebox.states import State
from oncebox_core.store.effects import holds
from oncebox_dispatcher.background import lookups
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.delivery.executor import Executor
from oncebox_dispatcher.delivery.pipeline import Pipeline
from oncebox_dispatcher.gate.keeper import Keeper
from oncebox_dispatcher.tenants.rounds import Rounds
from oncebox_dispatcher.tenants.turns import Turn
from oncebox_dispatcher.wakeup.chores import Chore
from oncebox_dispatcher.wakeup.watch import Watch


class Lane:
    def __init__(self, definition: Definition, executor: Executor, watch: Watch) -> None:
        self._worker = worker = executor.worker
        self._watch = watch
        self.pipeline = Pipeline(definition, executor, watch)
        self._gate = Keeper(worker, lambda: self.definition, self.pipeline.wake)
        self._lookups = Chore("lookup", self._look_up_a_batch)
        self._tenants_lookups = Rounds(
            "lookup",
            worker,
            lambda: self.definition,
            lookups.STATES,
            lookups.batch_size,
            partial(lookups.begin, worker),
        )
        self._sweeping = Chore("sweep", self._sweep_a_batch)
        self._swept_until: datetime | None = None
        self._chores: list[Chore | Rounds] = [
            *self._gate.chores,
            self._lookups,
            self._tenants_lookups,
            self._sweeping,
        ]

    @property
    def definition(self) -> Definition:
        return self.pipeline.definition

    @property
    def is_idle(self) -> bool:
        return self.pipeline.is_idle and not any(chore.is_busy for chore in self._chores)

    def wake(self, state: str) -> None:
        """An effect in this state is due."""
        if state in lookups.STATES:
            (self._tenants_lookups if self.definition.kind.per_tenant else self._lookups).wake()
        elif state != State.READY and self.definition.kind.is_gated:
            self._gate.wake(state)
        else:
            self.pipeline.wake()

    def reconsider_held(self) -> None:
        """The kind has changed, or this process is new and may have a variable that others lacked."""
        self._swept_until = None
        self._sweeping.wake()

    def stop(self) -> None:
        self.pipeline.stop()
        for chore in self._chores:
            chore.stop()

    async def run(self) -> None:
        await asyncio.gather(self.pipeline.run(), *(chore.run() for chore in self._chores))

    async def _look_up_a_batch(self) -> float | None:
        begun = await lookups.begin(
            self._worker, Turn(self.definition), lookups.batch_size(self.definition)
        )
        async for _ in begun.progress:
            pass
        return 0 if begun.jobs else None

    async def _sweep_a_batch(self) -> float | None:
        name, version = self.definition.name, self.definition.version
        until = await self._worker.database.run_async(holds.sweep, name, version, self._swept_until)
        self._watch.nudge(name)
        if version == self.definition.version:
            self._swept_until = until
        return None if until is None else 0
