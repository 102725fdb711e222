"""Tell `doctor`, the metrics and the console that this dispatcher is alive."""

from contextlib import suppress

from oncebox._postgres.database import DATABASE_ERRORS
from oncebox._version import VERSION
from oncebox_core.store.stats import dispatchers
from oncebox_core.store.stats.dispatchers import Presence
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.secrets import lacking
from oncebox_dispatcher.telemetry.logs import log
from oncebox_dispatcher.worker import Worker


class Announcer:
    """The whole row is written only when it has changed, since it may list a thousand kinds."""

    def __init__(self, worker: Worker, queue: str | None) -> None:
        self._queue = queue
        self._worker = worker
        self._announced: Presence | None = None

    async def announce(self, served: list[Definition], hung: list[str]) -> None:
        kinds, run = {each.name: each.kind for each in served}, self._worker.database.run_async
        presence = Presence(
            self._worker.name, list(kinds), lacking(kinds), VERSION, hung, self._queue
        )
        for kind in set(hung) - set(self._announced.hung if self._announced else ()):
            log.error("every slot is taken by a call that hangs", kind=kind)
        if presence != self._announced or not await run(dispatchers.touch, presence.name):
            await run(dispatchers.announce, presence)
            self._announced = presence


async def retire(worker: Worker) -> None:
    """If this fails, the row grows old and stops counting by itself."""
    with suppress(*DATABASE_ERRORS):
        await worker.database.run_async(dispatchers.retire, worker.name)
