"""What a person does about a database that has gone back in time, and what becomes of its effects."""

from contextlib import suppress
from datetime import UTC

from msgspec import Struct
from msgspec.structs import replace

from oncebox.errors import WrongState
from oncebox.shared.database import Database
from oncebox.shared.transactions import Transaction, guard_order
from oncebox.states import CLAIMABLE, State
from oncebox_core import catalog, reports
from oncebox_core.catalog import ExpressionError, StoredKind
from oncebox_core.effects import Job, Move, job_scope, move
from oncebox_core.effects.jobs import LostClaim
from oncebox_core.effects.moves import DUE_NOW
from oncebox_core.effects.scopes import choose_provider_key
from oncebox_core.failover import detection, queries
from oncebox_core.failover.queries import Gap, KindAtRisk, Lost

_BATCH = 500
_USUAL_LEASE_SECONDS = 30
_COUNTING_SECONDS = 600


class Situation(Struct, frozen=True):
    gap: Gap
    stakes: list[KindAtRisk]
    lost: list[Lost]


def situation(tx: Transaction) -> Situation | None:
    if (gap := _lock(tx)) is None:
        return None
    return Situation(gap, queries.kinds_at_risk(tx, gap), queries.lost_keys(tx, gap))


def declare_gap(tx: Transaction) -> None:
    """Begin a gap that no dispatcher saw, as after restoring a disk snapshot. No report can cover it."""
    _lock(tx)
    if queries.open_gap(tx) is None:
        detection.begin_gap(tx, detection.DECLARED, None, _USUAL_LEASE_SECONDS)
    queries.update_gap(tx, is_loss_seen=True, is_partial=True)


def end_with_nothing_lost(tx: Transaction, actor: str) -> None:
    """The person knows that nothing was lost."""
    gap = _require_gap(tx)
    if count := len(queries.lost_keys(tx, gap)):
        raise WrongState(
            f"Dispatchers made {count:,} claims that the database lacks, and those would be sent again. "
            "Use --doubt."
        )
    queries.end_gap(tx, "nothing_lost", actor)


def end_in_doubt(database: Database, actor: str) -> int:
    """Returns how many effects it put in doubt. The gate catches any that are recorded again later."""
    database.run(_end_gap_in_doubt, actor)
    count = 0
    while moved := database.run(_doubt_a_batch, actor):
        count += moved
    return count


def _end_gap_in_doubt(tx: Transaction, actor: str) -> None:
    gap = _require_gap(tx)
    queries.presume_sent(tx, gap, gap.guarded_kinds, ())
    if not (gap.is_accounted_for or gap.holds_in_place):
        harmless, known = detection.harmless_kinds(tx), catalog.newest_kinds(tx)
        exposed = [name for name, kind in known.items() if kind.can_happen_twice]
        queries.presume_sent(tx, gap, exposed, harmless)
        queries.update_gap(tx, is_partial=True)
    queries.drop_settled(tx)
    queries.end_gap(tx, "doubt", actor)


def _doubt_a_batch(tx: Transaction, actor: str) -> int:
    guard_order(tx)
    jobs = queries.lock_to_doubt(tx, _BATCH)
    newest = {name: catalog.newest_kind(tx, name) for name in {job.kind for job in jobs}}
    return len(move(tx, [taken_as_sent(job, newest[job.kind], 0) for job in jobs], actor))


class Rewound(Move, kw_only=True):
    """The effect records an attempt that the database may have lost, with an unknown outcome."""

    CHANGES = f"""{DUE_NOW}, doubt_since = least(e.doubt_since, m.since::timestamptz), reached = true,
        correctable = false, has_turn = e.has_turn AND e.finished_at IS NULL, generation = m.generation,
        provider_key = m.provider_key, catalog_version = m.catalog_version, account = m.account"""

    since: str
    generation: int
    provider_key: str | None
    catalog_version: int | None
    account: str | None

    @classmethod
    def after_writing(cls, tx: Transaction, moved: list["Rewound"]) -> None:
        queries.drop_lost_claims(tx, ids := [each.id for each in moved])
        reports.add_keys(tx, ids)


def taken_as_sent(job: Job, kind: StoredKind, version: int) -> Rewound:
    """The move for an effect with a lost claim: sent again under its key if that is safe, else in doubt."""
    lost = job.lost_claim
    assert lost
    may_change_key = detection.may_change_key(job, kind)
    is_compared = may_change_key or lost.payload_digest is not None
    if is_compared and job.created_at > lost.since and lost.payload_digest != job.payload_digest:
        # Its key may have been another call's. A lookup must not find that call under it, and the
        # provider must not take this one for a repeat of it.
        generation = max(job.generation, lost.generation or 0) + 1
        job, lost = replace(job, generation=generation, reached=False), LostClaim(lost.since)
    elif lost.generation is not None and lost.generation > job.generation:
        job = replace(job, generation=lost.generation, reached=False)
    key = None
    with suppress(ExpressionError):  # A key that is made of facts cannot be had before the gate.
        key = choose_provider_key(job, kind, job_scope(job, kind))
    what = "may have forgotten" if lost.generation is None else "has forgotten"
    when = f"{lost.since.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
    is_harmless = lost.is_harmless and not (may_change_key or job.has_unsafe_claim)
    is_repeated = is_harmless and kind.replays_alike and job.state in CLAIMABLE
    return Rewound.of(
        job,
        State.READY if is_repeated else State.IN_DOUBT,
        "rewound",
        f"The database went back to {when}, and {what} an attempt to send this.",
        since=lost.since.isoformat(),
        generation=job.generation,
        provider_key=key,
        catalog_version=lost.catalog_version or (version if is_repeated else None),
        account=lost.account or job.account,
    )


def _lock(tx: Transaction) -> Gap | None:
    guard_order(tx)
    tx.allow(_COUNTING_SECONDS)
    detection.check_lineage(tx, _USUAL_LEASE_SECONDS)
    gap = queries.latest_gap(tx)
    return gap if gap and (gap.verdict is None or gap.holds_in_place) else None


def _require_gap(tx: Transaction) -> Gap:
    if (gap := _lock(tx)) is None:
        raise WrongState(
            "The database shows no sign of having gone back in time. If it has, add --rewound."
        )
    return gap
