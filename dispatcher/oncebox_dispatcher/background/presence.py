"""Tell `doctor`, the metrics and the console that this dispatcher is alive."""

from contextlib import suppress

from oncebox._postgres.database import DATABASE_ERRORS
from oncebox._version import VERSION
from oncebox_core.store.stats import dispatchers
from oncebox_core.store.stats.dispatchers import Presence
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.secrets import lacking
from oncebox_dispatcher.worker import Worker


async def announce(worker: Worker, served: list[Definition]) -> None:
    lacks = {each.name: reasons for each in served if (reasons := lacking(each.kind))}
    presence = Presence(worker.name, [each.name for each in served], lacks, VERSION)
    await worker.database.run_async(dispatchers.announce, presence)


async def retire(worker: Worker) -> None:
    """If this fails, the row grows old and stops counting by itself."""
    with suppress(*DATABASE_ERRORS):
        await worker.database.run_async(dispatchers.retire, worker.name)
