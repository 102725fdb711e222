"""The kinds that a dispatcher serves. Each has a lane, which is kept at the newest version."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass

from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects import queue
from oncebox_core.store.effects.queue import Workload
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.lane import Lane
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.telemetry.logs import log
from oncebox_dispatcher.worker import Worker


@dataclass(frozen=True, slots=True)
class KindChoice:
    """What `--kind` and `--except-kind` say."""

    only: Collection[str]
    excepted: Collection[str]

    def admits(self, kind: str) -> bool:
        return kind not in self.excepted and (kind in self.only or not self.only)


class Roster:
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

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks)

    async def update(self, workloads: list[Workload], group: asyncio.TaskGroup) -> list[str]:
        """Returns the kinds that are new to this process, or have changed."""
        changed = {
            each.kind: each.version
            for each in workloads
            if self._seen.get(each.kind) != each.version and self._choice.admits(each.kind)
        }
        if not changed:
            return []
        definitions = await self._worker.database.run_async(self._read, changed)
        self._seen |= changed
        for definition in () if self._stopping else definitions:
            if definition.name not in self.lanes:
                self.lanes[definition.name] = self._make_lane(definition)
                self._tasks.append(group.create_task(self.lanes[definition.name].run()))
            self.lanes[definition.name].definition = definition
            self.lanes[definition.name].wake()
        return [definition.name for definition in definitions]

    def _read(self, tx: Transaction, versions: dict[str, int]) -> list[Definition]:
        definitions = []
        for name, version in versions.items():
            try:
                definitions.append(self._worker.definitions.get(tx, name, version))
            except Hold as hold:
                log.error("kind left to other dispatchers", kind=name, reason=str(hold))
        # Held effects get another look, since this process may have the variable that others lacked.
        queue.wake_held(tx, [definition.name for definition in definitions])
        return definitions

    def serving(self, workload: Workload) -> Lane | None:
        lane = self.lanes.get(workload.kind)
        return lane if lane and lane.definition.version == workload.version else None
