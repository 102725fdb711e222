"""Effects of one kind whose `similar` fields are equal."""

from collections import defaultdict
from dataclasses import dataclass

from oncebox._postgres.transactions import Transaction, id_array
from oncebox_core.catalog.model.gate import Similar

MOST_NAMED = 10
_LOCK_CLASS = 0x6F627805
_LIKENESS = """oncebox.likeness_of(e.kind, CAST(:same AS text[]),
    coalesce(e.correction, (SELECT payload FROM oncebox.intent WHERE id = e.id)), e.tenant)"""
# An effect that is back at the gate keeps its claim, unless it has been started afresh since.
_COUNTS = """CASE WHEN e.finished_at IS NULL
    THEN e.state NOT IN ('proposed', 'waiting') OR e.gated_at >= e.waiting_since OR e.tries > 0
    ELSE (e.state = 'done' OR e.progress IS NOT NULL)
         AND coalesce(e.gated_at, e.finished_at) > statement_timestamp() - make_interval(secs => :within)
    END"""


@dataclass(frozen=True, slots=True)
class Twin:
    """`waits_on` names the twins for which it awaits approval itself."""

    id: int
    state: str
    likeness: str
    waits_on: list[str] | None = None


def index(tx: Transaction, kind: str, similar: Similar) -> None:
    """Take in the effects that were recorded before the kind had these `similar` settings."""
    tx.allow(3600)
    tx.values(
        f"""INSERT INTO oncebox.likeness
            SELECT e.id, {_LIKENESS} FROM oncebox.effect e
            WHERE e.kind = :kind AND NOT e.erased AND (e.finished_at IS NULL
                OR e.finished_at > statement_timestamp() - make_interval(secs => :within))
            ON CONFLICT (effect_id) DO UPDATE SET digest = excluded.digest
            WHERE likeness.digest <> excluded.digest""",
        kind=kind,
        same=similar.same,
        within=similar.within,
    )


def lock(tx: Transaction, effect_ids: list[int], similar: Similar) -> dict[int, str]:
    """Store each effect's likeness and return it. No twin is judged until this transaction ends."""
    rows = tx.values(
        f"""INSERT INTO oncebox.likeness
            SELECT e.id, {_LIKENESS} FROM oncebox.effect e WHERE e.id = ANY (CAST(:ids AS bigint[]))
            ORDER BY e.id ON CONFLICT (effect_id) DO UPDATE SET digest = excluded.digest
            RETURNING effect_id || ' ' || encode(digest, 'hex')""",
        ids=id_array(effect_ids),
        same=similar.same,
    )
    likenesses = {int(effect_id): digest for effect_id, digest in map(str.split, rows)}
    # They share 64 locks, taken in order, so that no batch deadlocks or fills the lock table.
    tx.values(
        f"""SELECT pg_advisory_xact_lock({_LOCK_CLASS}, slot)::text
            FROM unnest(CAST(:slots AS integer[])) slot""",
        slots=id_array(sorted({int(digest[:2], 16) % 64 for digest in likenesses.values()})),
    )
    return likenesses


def likeness_of(
    tx: Transaction, kind: str, payload: str, tenant: str, similar: Similar
) -> str | None:
    sql = """SELECT encode(oncebox.likeness_of(
                 :kind, CAST(:same AS text[]), CAST(:payload AS jsonb), :tenant), 'hex')"""
    found: str | None = tx.value(sql, kind=kind, same=similar.same, payload=payload, tenant=tenant)
    return found


def counting(tx: Transaction, likenesses: set[str], similar: Similar) -> dict[str, list[Twin]]:
    """For each likeness, the newest effects that await approval or have passed the gate."""
    # OFFSET 0 keeps the effect a lookup by id, so that the planner cannot walk the whole kind.
    twins = tx.objects(
        Twin,
        f"""SELECT found.*, likeness FROM unnest(CAST(:likenesses AS text[])) likeness, LATERAL (
                SELECT e.id, e.state, e.verdict -> 'named' AS waits_on FROM oncebox.likeness l,
                LATERAL (SELECT * FROM oncebox.effect WHERE id = l.effect_id OFFSET 0) e
                WHERE l.digest = decode(likeness, 'hex') AND {_COUNTS}
                ORDER BY l.effect_id DESC LIMIT {MOST_NAMED + 1}) found
            ORDER BY id""",
        likenesses=list(likenesses),
        within=similar.within,
    )
    found: dict[str, list[Twin]] = defaultdict(list)
    for twin in twins:
        found[twin.likeness].append(twin)
    return found
