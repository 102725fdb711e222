"""Notice that the database has gone back in time, and take each dispatcher's account of it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from oncebox._postgres.transactions import Transaction
from oncebox.models import Receipt
from oncebox_core.catalog.model.kind import StoredKind
from oncebox_core.store import catalogs, kinds
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.guards import guard_transaction
from oncebox_core.store.rewinds import gaps, lost_claims, witnesses
from oncebox_core.store.rewinds.gaps import Gap
from oncebox_core.store.rewinds.lost_claims import RememberedClaim
from oncebox_core.store.rewinds.witnesses import Beaten, LastCommits, Standing

# The database may not know of every dispatcher, so each gets this long to report a loss.
_GRACE = timedelta(seconds=2)
_CAUSES = (
    "It is in another cluster.",
    "It is on a new timeline, as after a failover or a point-in-time recovery.",
    "Its tables were restored from a dump.",
)
DECLARED = "An operator said that it was restored."
_FORGOTTEN = "It lacks what a dispatcher had committed."


@dataclass(frozen=True, slots=True)
class Recollection:
    """What a dispatcher has claimed, and whom it has seen, since some heartbeat."""

    claims: list[RememberedClaim]
    peers: list[str]
    is_whole: bool


@dataclass(frozen=True, slots=True)
class Pulse:
    """One heartbeat. `last_at` is when the one before it was, by the database's clock."""

    last: LastCommits
    last_at: datetime | None
    number: int
    joins: bool
    lease_seconds: float
    recall: Callable[[int], Recollection]
    goes_on_regardless: bool = False


@dataclass(frozen=True, slots=True)
class Echo:
    beaten: Beaten
    was_forgotten: bool
    is_holding: bool


@dataclass(frozen=True, slots=True)
class LastWord:
    """What a dispatcher that has gone left in its file. With `has_stopped`, it committed nothing later."""

    last: LastCommits
    at: datetime
    has_stopped: bool


def take_over(tx: Transaction, words: list[LastWord], lease_seconds: float) -> None:
    """A new dispatcher speaks for those that have gone, but cannot say what they sent."""
    guard_transaction(tx, lease_seconds)
    notice(tx, lease_seconds)
    for word in words:
        gap = gaps.latest(tx)
        if (gap and gap.verdict and gap.noticed_at > word.at) or witnesses.is_pruned(tx, word.at):
            continue
        gap, standing = gaps.open_gap(tx), witnesses.standing(tx, word.last)
        if standing.is_forgotten:
            witnesses.mark_told(
                tx, gap or begin(tx, _FORGOTTEN, word.at, lease_seconds), word.last.name
            )
            gaps.learn(tx, is_loss_seen=True, is_partial=True)
        elif gap and word.has_stopped:
            gaps.learn(
                tx, is_witnessed=(gap.since - word.at).total_seconds() <= witnesses.LIVE_SECONDS
            )


def beat(tx: Transaction, pulse: Pulse) -> Echo:
    guard_transaction(tx, pulse.lease_seconds)
    standing, is_holding = witnesses.standing(tx, pulse.last), False
    if pulse.joins or standing.is_forgotten or standing.is_rewound:
        notice(tx, pulse.lease_seconds)
        standing = witnesses.standing(tx, pulse.last)
        if standing.is_forgotten or standing.owes:
            _give_account(tx, pulse, standing)
        is_holding = _is_still_holding(tx, pulse)
    beaten = witnesses.write_beat(tx, pulse.last.name, pulse.number, joins=pulse.joins)
    return Echo(beaten, standing.is_forgotten, is_holding)


def notice(tx: Transaction, lease_seconds: float) -> None:
    """Begin a gap if the lineage has changed. Nobody else can begin or end one until the commit."""
    before, now = gaps.lock_and_adopt(tx)
    if before is None or before == now:
        return
    if gaps.open_gap(tx):  # The accounts of the first gap say nothing about this one.
        gaps.learn(tx, is_loss_seen=True, is_partial=True)
    else:
        changes = zip(_CAUSES, before.split(), now.split(), strict=True)
        begin(tx, next(cause for cause, old, new in changes if old != new), None, lease_seconds)


def begin(tx: Transaction, cause: str, no_later_than: datetime | None, lease_seconds: float) -> Gap:
    gaps.begin(tx, cause, no_later_than)
    gap = gaps.open_gap(tx)
    assert gap
    witnesses.call_on_the_living(tx, gap)
    _let_the_harmless_go_on(tx, gap, lease_seconds)
    return gap


def _give_account(tx: Transaction, pulse: Pulse, standing: Standing) -> None:
    gap, name = gaps.latest(tx), pulse.last.name
    # A dispatcher that was cut off may come back after a person has dealt with the gap.
    is_late = (
        gap
        and gap.verdict in ("doubt", "continued")
        and pulse.last_at
        and pulse.last_at < gap.noticed_at
    )
    if gap is None or (gap.verdict and not is_late):
        gap = begin(tx, _FORGOTTEN, pulse.last_at, pulse.lease_seconds)
    recalled = pulse.recall(standing.beat)
    if not pulse.goes_on_regardless:
        since = min(gap.since, standing.at or gap.since)
        lost_claims.write_down(tx, gap, name, recalled.claims, since, harmless_kinds(tx))
    if gap.verdict is None:
        witnesses.call_on(tx, gap, recalled.peers)
        witnesses.mark_told(tx, gap, name)
        gaps.learn(
            tx,
            is_loss_seen=standing.is_forgotten,
            is_witnessed=standing.at is not None
            and 0 <= (gap.since - standing.at).total_seconds() <= witnesses.LIVE_SECONDS,
            is_partial=not recalled.is_whole,
        )


def _is_still_holding(tx: Transaction, pulse: Pulse) -> bool:
    if (gap := gaps.open_gap(tx)) is None:
        return False
    is_vouched_for = gap.is_accounted_for and not gap.is_loss_seen
    if is_vouched_for and gap.now - gap.noticed_at > _GRACE:
        gaps.end(tx, "vouched", pulse.last.name)
    elif pulse.goes_on_regardless and gap.cause != DECLARED:
        gaps.end(tx, "continued", pulse.last.name)
    elif gap.catalog_version != catalogs.newest_version(tx):
        _let_the_harmless_go_on(tx, gap, pulse.lease_seconds)
    return gaps.open_gap(tx) is not None


def _let_the_harmless_go_on(tx: Transaction, gap: Gap, lease_seconds: float) -> None:
    """A call may start as late as the end of its lease, and then take its whole timeout.

    A kind that can have further effects holds, since a redelivery in another order would swap their keys.
    """
    version = catalogs.newest_version(tx)
    until = {
        name: gap.since
        + timedelta(seconds=kind.keyed.remembered_for - lease_seconds - kind.timeout)
        if kind.keyed and kind.can_happen_twice
        else "infinity"
        for name, kind in harmless_kinds(tx).items()
        if kind.most_effects == 1
    }
    gaps.let_go_on(tx, until, version)


def doubt_follow_up(tx: Transaction, recorded: Receipt, source: Job, *, is_reversal: bool) -> None:
    """A gap that nobody could account for may have sent this already, along with its source."""
    if gap_id := gaps.hiding_follow_ups_of(tx, source.id, is_reversal=is_reversal):
        with suppress(catalogs.UnreadableKind):
            if not catalogs.newest_kind(tx, recorded.kind).can_happen_twice:
                return
        lost_claims.presume_one(tx, gap_id, recorded.id)


def may_change_key(job: Job, kind: StoredKind) -> bool:
    """Whether its key goes by the order of its event's calls, which a redelivery may change."""
    return kind.most_effects > 1 and (job.is_from_a_model or kind.several is not None)


def readable_kinds(tx: Transaction) -> dict[str, StoredKind]:
    found = {}
    for name, row in kinds.read(tx).items():
        with suppress(catalogs.UnreadableKind):
            found[name] = catalogs.stored_kind(tx, name, row.version)
    return found


def harmless_kinds(tx: Transaction) -> dict[str, StoredKind]:
    """Those whose repeat is surely harmless, for as long as the provider remembers a key."""
    known = readable_kinds(tx)
    if len(known) < len(kinds.read(tx)):  # One that cannot be read may set off any other.
        return {}
    set_off = {name for kind in known.values() for name in kind.follow_up_kinds}
    return {
        name: kind for name, kind in known.items() if kind.replays_alike and name not in set_off
    }
