"""Run a `per_tenant` kind's batches side by side, so that one tenant's slow source delays no other."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass

from oncebox_core.store.effects.jobs import Job
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.tenants.rota import Rota
from oncebox_dispatcher.tenants.turns import Taken, Turn
from oncebox_dispatcher.wakeup.chores import Chore, surviving
from oncebox_dispatcher.worker import Worker


@dataclass(frozen=True, slots=True)
class Begun:
    """A batch that has been taken. `progress` yields those of `jobs` that it has finished with."""

    taken: Taken
    jobs: list[Job]
    progress: AsyncIterator[list[Job]]


class Rounds:
    """`begin` takes a batch of up to so many. `slots` says how many effects may be under way in all."""

    def __init__(
        self,
        name: str,
        worker: Worker,
        definition: Callable[[], Definition],
        states: Sequence[str],
        slots: Callable[[Definition], int],
        begin: Callable[[Turn, int], Awaitable[Begun]],
    ) -> None:
        self._name, self._worker, self._definition = name, worker, definition
        self._states, self._slots, self._begin = states, slots, begin
        self._chore = Chore(name, self._begin_a_batch)
        self._rota = Rota(worker, self._chore.wake)
        self._batches: set[asyncio.Task[None]] = set()
        self._is_crowded = False

    @property
    def is_busy(self) -> bool:
        return self._chore.is_busy or bool(self._batches)

    def wake(self) -> None:
        self._chore.wake()

    def stop(self) -> None:
        self._chore.stop()

    async def run(self) -> None:
        await self._chore.run()
        await asyncio.gather(*self._batches)

    async def _begin_a_batch(self) -> float | None:
        definition = self._definition()
        await self._worker.definitions.warm_up(definition.name)
        slots = self._slots(definition)
        free = slots - self._rota.under_way
        self._is_crowded = free <= 0
        limit = min(free, max(1, slots // 2))
        if self._is_crowded or not (
            turn := await self._rota.next_turn(definition, self._states, free, limit)
        ):
            return None
        begun = await self._begin(turn, limit)
        for job in begun.jobs:
            self._rota.enter(job)
        self._batches.add(task := asyncio.create_task(self._finish(begun)))
        task.add_done_callback(self._batches.discard)
        return 0 if self._rota.note(begun.taken) else None

    async def _finish(self, begun: Begun) -> None:
        left = {job.id: job for job in begun.jobs}
        with surviving(self._name):
            async for finished in begun.progress:
                self._release([left.pop(job.id) for job in finished])
        self._release(list(left.values()))

    def _release(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._rota.leave(job)
        if self._is_crowded:
            self.wake()
