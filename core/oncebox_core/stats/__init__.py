"""Counts and health, for reports, metrics and `doctor`."""

from oncebox_core.stats.health import (
    KindHealth,
    Need,
    Presence,
    announce_dispatcher,
    by_cause,
    has_only_asynchronous_replicas,
    is_answering,
    is_neon,
    kind_health,
    live_dispatchers,
    may_read_tables,
    needs,
    oldest_transaction,
    retire_dispatcher,
    sees_all_transactions,
    served_kinds,
    server_settings,
    touch_dispatcher,
)
from oncebox_core.stats.measures import (
    Measures,
    Rate,
    Step,
    Sums,
    all_time,
    epoch_now,
    flow,
    measure,
    measure_afresh,
)
from oncebox_core.stats.tally import count_batch
