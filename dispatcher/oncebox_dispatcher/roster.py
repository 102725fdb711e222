"""The kinds that a dispatcher serves. Each has a lane, which is kept at the newest version."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass

from oncebox._postgres.transactions import Transaction
from oncebox_core.store import kinds
from oncebox_core.store.catalogs import UnreadableKind
from oncebox_core.store.effects.workloads import Workload
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.lane import Lane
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

    def forget(self) -> None:
        """The next update reads every kind afresh."""
        self._seen = dict.fromkeys(self._seen, 0)

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks)

    async def update(self, held_kinds: Collection[str], group: asyncio.TaskGroup) -> None:
        """Follow a new version of the catalog. `held_kinds` are those that have held effects."""
        changed, definitions = await self._worker.database.run_async(self._read)
        self._seen |= changed
        for definition in () if self._stopping else definitions:
            if definition.name not in self.lanes:
                self.lanes[definition.name] = self._make_lane(definition)
                self._tasks.append(group.create_task(self.lanes[definition.name].run()))
            self.lanes[definition.name].pipeline.definition = definition
            if definition.name in held_kinds:
                self.lanes[definition.name].reconsider_held()

    def _read(self, tx: Transaction) -> tuple[dict[str, int], list[Definition]]:
        """The kinds that have changed, and the definitions of those that this release can read."""
        changed = {
            name: row.version
            for name, row in kinds.read(tx).items()
            if self._seen.get(name) != row.version and self._choice.admits(name) and not row.removed
        }
        definitions = []
        for name, version in changed.items():
            try:
                definitions.append(self._worker.definitions.get(tx, name, version))
            except UnreadableKind as error:
                log.error("kind left to other dispatchers", kind=name, reason=str(error))
        return changed, definitions

    def served(self) -> list[Lane]:
        """A kind whose newest version cannot be read keeps its lane only for the calls under way."""
        lanes = self.lanes.items()
        return [lane for name, lane in lanes if lane.definition.version == self._seen[name]]

    def serving(self, workload: Workload) -> Lane | None:
        lane = self.lanes.get(workload.kind)
        return lane if lane and lane.definition.version == workload.version else None
