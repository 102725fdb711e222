"""A dispatcher's lanes: one for each kind that it serves, kept at the newest version."""

import asyncio
from collections.abc import Callable, Collection

from oncebox_core.store import catalogs
from oncebox_core.store.kinds import Workload
from oncebox_dispatcher.delivery.pipeline import Lane
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.telemetry.logs import log
from oncebox_dispatcher.worker import Worker


class Lanes:
    """`opened` is told the name of each new lane."""

    def __init__(
        self,
        worker: Worker,
        kinds: Collection[str],
        except_kinds: Collection[str],
        opened: Callable[[str], None],
    ) -> None:
        self.by_kind: dict[str, Lane] = {}
        self._worker = worker
        self._kinds, self._except_kinds = kinds, except_kinds
        self._opened = opened
        self._tasks: list[asyncio.Task[None]] = []
        self._unreadable: set[tuple[str, int]] = set()
        self._stopping = False

    @property
    def is_idle(self) -> bool:
        return all(lane.is_idle for lane in self.by_kind.values())

    def stop(self) -> None:
        self._stopping = True
        for lane in self.by_kind.values():
            lane.stop()

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks)

    async def update(self, workload: Workload, group: asyncio.TaskGroup) -> bool:
        """True if the kind is new to this process, or has changed."""
        name, version, run = workload.kind, workload.version, self._worker.database.run_async
        lane = self.by_kind.get(name)
        is_ours = name not in self._except_kinds and (name in self._kinds or not self._kinds)
        is_current = lane is not None and lane.definition.version == version
        if is_current or not is_ours or (name, version) in self._unreadable:
            return False
        try:
            definition = await run(self._worker.definitions.get, name, version)
        except Hold as hold:
            self._unreadable.add((name, version))
            log.error("kind left to other dispatchers", kind=name, reason=str(hold))
            return False
        await run(
            catalogs.wake_held, [name]
        )  # This process may have the variable that others lacked.
        if self._stopping:
            return False
        if lane is None:
            lane = self.by_kind[name] = Lane(name, definition, self._worker)
            self._tasks.append(group.create_task(lane.run()))
            self._opened(name)
        lane.definition = definition
        lane.wake()
        return True

    def serving(self, workload: Workload) -> Lane | None:
        lane = self.by_kind.get(workload.kind)
        return lane if lane and lane.definition.version == workload.version else None
