"""Notice that the database has gone back in time, and collect the claims that each dispatcher remembers."""

from collections.abc import Callable
from datetime import datetime, timedelta

from msgspec import Struct

from oncebox.shared.transactions import Transaction, guard_transaction
from oncebox_core import catalog
from oncebox_core.catalog import StoredKind
from oncebox_core.effects import Job
from oncebox_core.failover import queries

# The database may not know of every dispatcher, so each gets this long to report a loss.
_GRACE = timedelta(seconds=2)
_CAUSES = (
    "It is in another cluster.",
    "It is on a new timeline, as after a failover or a point-in-time recovery.",
    "Its tables were restored from a dump.",
)
DECLARED = "An operator said that it was restored."
_FORGOTTEN = "It lacks what a dispatcher had committed."


class RecentClaims(Struct, frozen=True):
    """What a dispatcher has claimed, and whom it has seen, since some heartbeat."""

    claims: list[queries.RememberedClaim]
    peers: list[str]
    is_whole: bool


class HeartbeatRequest(Struct, frozen=True):
    """One heartbeat. `last_at` is when the one before it was, by the database's clock."""

    last: queries.LastCommits
    last_at: datetime | None
    number: int
    joins: bool
    lease_seconds: float
    recall: Callable[[int], RecentClaims]
    goes_on_regardless: bool = False


class HeartbeatReply(Struct, frozen=True):
    written: queries.WrittenHeartbeat
    was_forgotten: bool
    is_holding: bool


class CommitRecord(Struct, frozen=True):
    """The last commit in a former dispatcher's state file. With `has_stopped`, it made no later one."""

    last: queries.LastCommits
    at: datetime
    has_stopped: bool


def take_over(tx: Transaction, records: list[CommitRecord], lease_seconds: float) -> None:
    """Check former dispatchers' last commits. This can reveal a loss, but not which effects were sent."""
    guard_transaction(tx, lease_seconds)
    check_lineage(tx, lease_seconds)
    for record in records:
        gap = queries.latest_gap(tx)
        if (gap and gap.verdict and gap.noticed_at > record.at) or queries.is_pruned(tx, record.at):
            continue
        gap, stored = queries.open_gap(tx), queries.stored_heartbeat(tx, record.last)
        if stored.is_forgotten:
            queries.mark_reported(
                tx, gap or begin_gap(tx, _FORGOTTEN, record.at, lease_seconds), record.last.name
            )
            queries.update_gap(tx, is_loss_seen=True, is_partial=True)
        elif gap and record.has_stopped:
            queries.update_gap(
                tx, is_witnessed=(gap.since - record.at).total_seconds() <= queries.LIVE_SECONDS
            )


def heartbeat(tx: Transaction, request: HeartbeatRequest) -> HeartbeatReply:
    guard_transaction(tx, request.lease_seconds)
    stored, is_holding = queries.stored_heartbeat(tx, request.last), False
    if request.joins or stored.is_forgotten or stored.is_rewound:
        check_lineage(tx, request.lease_seconds)
        stored = queries.stored_heartbeat(tx, request.last)
        if stored.is_forgotten or stored.owes:
            _report_claims(tx, request, stored)
        is_holding = _is_still_holding(tx, request)
    written = queries.write_heartbeat(tx, request.last.name, request.number, joins=request.joins)
    return HeartbeatReply(written, stored.is_forgotten, is_holding)


def check_lineage(tx: Transaction, lease_seconds: float) -> None:
    """Begin a gap if the cluster, timeline or tables have changed. This locks out other such checks."""
    before, now = queries.adopt_lineage(tx)
    if before is None or before == now:
        return
    if queries.open_gap(tx):  # Dispatchers' reports on the open gap do not cover this new loss.
        queries.update_gap(tx, is_loss_seen=True, is_partial=True)
    else:
        changes = zip(_CAUSES, before.split(), now.split(), strict=True)
        begin_gap(tx, next(cause for cause, old, new in changes if old != new), None, lease_seconds)


def begin_gap(
    tx: Transaction, cause: str, no_later_than: datetime | None, lease_seconds: float
) -> queries.Gap:
    queries.insert_gap(tx, cause, no_later_than)
    gap = queries.open_gap(tx)
    assert gap
    queries.request_claim_reports(tx, gap)
    _exempt_harmless_kinds(tx, gap, lease_seconds)
    return gap


def _report_claims(
    tx: Transaction, request: HeartbeatRequest, stored: queries.StoredHeartbeat
) -> None:
    gap, name = queries.latest_gap(tx), request.last.name
    # A dispatcher that was cut off may come back after a person has dealt with the gap.
    is_late = (
        gap
        and gap.verdict in ("doubt", "continued")
        and request.last_at
        and request.last_at < gap.noticed_at
    )
    if gap is None or (gap.verdict and not is_late):
        gap = begin_gap(tx, _FORGOTTEN, request.last_at, request.lease_seconds)
    recalled = request.recall(stored.beat)
    if not request.goes_on_regardless:
        since = min(gap.since, stored.at or gap.since)
        queries.store_lost_claims(tx, gap, name, recalled.claims, since, harmless_kinds(tx))
    if gap.verdict is None:
        queries.request_reports_from(tx, gap, recalled.peers)
        queries.mark_reported(tx, gap, name)
        queries.update_gap(
            tx,
            is_loss_seen=stored.is_forgotten,
            is_witnessed=stored.at is not None
            and 0 <= (gap.since - stored.at).total_seconds() <= queries.LIVE_SECONDS,
            is_partial=not recalled.is_whole,
        )


def _is_still_holding(tx: Transaction, request: HeartbeatRequest) -> bool:
    if (gap := queries.open_gap(tx)) is None:
        return False
    is_vouched_for = gap.is_accounted_for and not gap.is_loss_seen
    if is_vouched_for and gap.now - gap.noticed_at > _GRACE:
        queries.end_gap(tx, "vouched", request.last.name)
    elif request.goes_on_regardless and gap.cause != DECLARED:
        queries.end_gap(tx, "continued", request.last.name)
    elif gap.catalog_version != catalog.newest_version(tx):
        _exempt_harmless_kinds(tx, gap, request.lease_seconds)
    return queries.open_gap(tx) is not None


def _exempt_harmless_kinds(tx: Transaction, gap: queries.Gap, lease_seconds: float) -> None:
    """A call may start as late as the end of its lease, and then take its whole timeout.

    A kind that can have further effects holds, since a redelivery in another order would swap their keys.
    """
    version = catalog.newest_version(tx)
    until = {
        name: gap.since
        + timedelta(seconds=kind.keyed.remembered_for - lease_seconds - kind.timeout)
        if kind.keyed and kind.can_happen_twice
        else "infinity"
        for name, kind in harmless_kinds(tx).items()
        if kind.most_effects == 1
    }
    queries.exempt_kinds(tx, until, version)


def may_change_key(job: Job, kind: StoredKind) -> bool:
    """Whether its key goes by the order of its event's calls, which a redelivery may change."""
    return kind.most_effects > 1 and (job.is_from_a_model or kind.several is not None)


def harmless_kinds(tx: Transaction) -> dict[str, StoredKind]:
    """The kinds whose repeat is surely harmless, for as long as the provider remembers a key."""
    known = catalog.newest_kinds(tx)
    set_off = {name for kind in known.values() for name in kind.follow_up_kinds}
    return {
        name: kind for name, kind in known.items() if kind.replays_alike and name not in set_off
    }
