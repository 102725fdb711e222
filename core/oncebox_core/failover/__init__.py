"""Notice that the database has gone back in time, hold what could be sent twice, and recover."""

from oncebox_core.failover.detection import (
    CommitRecord,
    HeartbeatRequest,
    RecentClaims,
    heartbeat,
    may_change_key,
    take_over,
)
from oncebox_core.failover.queries import (
    LIVE_SECONDS,
    LastCommits,
    Lost,
    RememberedClaim,
    WrittenHeartbeat,
    begin_claim,
    database_name,
    is_rewound,
    is_timeline_hidden,
    retire,
    unrecorded_claims,
)
from oncebox_core.failover.recovery import (
    Situation,
    declare_gap,
    end_in_doubt,
    end_with_nothing_lost,
    situation,
    taken_as_sent,
)
