"""The report on agents, brought up to date first."""

import time
from datetime import datetime

from oncebox._postgres.database import Database
from oncebox_core.store.stats import measures, tally
from oncebox_core.store.stats.measures import Report


def fresh_report(
    database: Database, since: datetime, kinds: tuple[str, ...] | None, patience_seconds: float
) -> Report:
    """Dispatchers keep the tally a few seconds behind. After an upgrade it may be far behind."""
    deadline = time.monotonic() + patience_seconds
    while (is_behind := database.run(tally.count_batch, wait=True)) and time.monotonic() < deadline:
        pass
    return database.run(measures.report, since, kinds, is_up_to_date=not is_behind)
