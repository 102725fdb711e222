"""What a person does about a database that has gone back in time, and what becomes of its effects."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC

from msgspec.structs import replace

from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox.errors import WrongState
from oncebox.states import CLAIMABLE, State
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.model.kind import StoredKind
from oncebox_core.operations import rewinding
from oncebox_core.operations.moving import move
from oncebox_core.operations.provider_keys import choose_provider_key
from oncebox_core.operations.scopes import job_scope
from oncebox_core.store import catalogs, kinds
from oncebox_core.store.effects.jobs import Job, LostClaim
from oncebox_core.store.effects.moves import Rewound
from oncebox_core.store.guards import guard_order
from oncebox_core.store.rewinds import gaps, lost_claims
from oncebox_core.store.rewinds.gaps import Gap
from oncebox_core.store.rewinds.lost_claims import Lost, Stake

_BATCH = 500
_USUAL_LEASE_SECONDS = 30
_COUNTING_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Situation:
    gap: Gap
    stakes: list[Stake]
    lost: list[Lost]


def look(tx: Transaction) -> Situation | None:
    if (gap := _lock(tx)) is None:
        return None
    return Situation(gap, lost_claims.stakes(tx, gap), lost_claims.keys(tx, gap))


def declare(tx: Transaction) -> None:
    """For a loss that no dispatcher saw, as when a disk's snapshot is restored. No account covers it."""
    if _lock(tx) is None:
        rewinding.begin(tx, rewinding.DECLARED, None, _USUAL_LEASE_SECONDS)
    gaps.learn(tx, is_loss_seen=True, is_partial=True)


def release(tx: Transaction, actor: str) -> None:
    """The person knows that nothing was lost."""
    gap = _require_gap(tx)
    if count := len(lost_claims.keys(tx, gap)):
        raise WrongState(
            f"Dispatchers made {count:,} claims that the database lacks, and those would be sent again. "
            "Use --doubt."
        )
    gaps.end(tx, "nothing_lost", actor)


def doubt(database: Database, actor: str) -> int:
    """Returns how many effects it put in doubt. The gate catches any that are recorded again later."""
    database.run(_end_in_doubt, actor)
    count = 0
    while moved := database.run(_doubt_a_batch, actor):
        count += moved
    return count


def _end_in_doubt(tx: Transaction, actor: str) -> None:
    gap = _require_gap(tx)
    if not gap.is_accounted_for:
        harmless, known = rewinding.harmless_kinds(tx), rewinding.readable_kinds(tx)
        exposed = [
            name for name in kinds.read(tx) if name not in known or known[name].can_happen_twice
        ]
        lost_claims.presume(tx, gap, exposed, harmless)
        gaps.learn(tx, is_partial=True)
    lost_claims.drop_settled(tx)
    gaps.end(tx, "doubt", actor)


def _doubt_a_batch(tx: Transaction, actor: str) -> int:
    guard_order(tx)
    jobs = lost_claims.lock_to_doubt(tx, _BATCH)
    newest = {name: catalogs.newest_kind(tx, name) for name in {job.kind for job in jobs}}
    return len(move(tx, [taken_as_sent(job, newest[job.kind], 0) for job in jobs], actor))


def taken_as_sent(job: Job, kind: StoredKind, version: int) -> Rewound:
    """A harmless one is then repeated under its key, if that is still safe. Any other is in doubt."""
    lost = job.lost_claim
    assert lost
    may_change_key = rewinding.may_change_key(job, kind)
    if may_change_key and job.created_at > lost.since and lost.payload_digest != job.payload_digest:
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
    is_repeated = (
        lost.is_harmless and kind.replays_alike and not may_change_key and job.state in CLAIMABLE
    )
    return Rewound(
        **job.standing(),
        to_state=State.READY if is_repeated else State.IN_DOUBT,
        event="rewound",
        reason=f"The database went back to {when}, and {what} an attempt to send this.",
        since=lost.since.isoformat(),
        generation=job.generation,
        provider_key=key,
        # Without the version that it was sent under, no lookup's absence counts.
        catalog_version=lost.catalog_version or (version if is_repeated else None),
        account=lost.account or job.account,
    )


def _lock(tx: Transaction) -> Gap | None:
    guard_order(tx)
    tx.allow(_COUNTING_SECONDS)
    rewinding.notice(tx, _USUAL_LEASE_SECONDS)
    return gaps.open_gap(tx)


def _require_gap(tx: Transaction) -> Gap:
    if (gap := _lock(tx)) is None:
        raise WrongState(
            "The database shows no sign of having gone back in time. If it has, add --rewound."
        )
    return gap
