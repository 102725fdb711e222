"""What a gap has sent, or may have sent, by kind and key."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import msgspec

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction, id_array
from oncebox_core.store.access.confinement import in_scope
from oncebox_core.store.effects.jobs import Job, read_batch
from oncebox_core.store.rewinds.gaps import Gap

_AT_ONCE = 2000
_WITH_ITS_EFFECT = """oncebox.lost_claim l
    JOIN oncebox.intent i ON i.idempotency_key = l.key AND i.kind = l.kind
    JOIN oncebox.effect e ON e.id = i.id"""


class RememberedClaim(msgspec.Struct):
    """One claim, as its dispatcher remembers it. It is lost if the history lacks this `attempt` of `effect`.

    `calls` is JSON, with each call's key, tenant, generation, catalog version and account. Where a
    redelivery may give its key to another call, its event's key and its payload's digest follow.
    """

    kind: str
    effect: int
    attempt: int
    calls: msgspec.Raw


def write_down(
    tx: Transaction,
    gap: Gap,
    name: str,
    claims: list[RememberedClaim],
    since: datetime,
    harmless: Collection[str],
) -> None:
    """Of one dispatcher's claims, those that the database lacks."""
    for start in range(0, len(claims), _AT_ONCE):
        tx.values(
            """WITH lost AS (
                   SELECT claim.kind, call
                   FROM json_to_recordset(CAST(:claims AS json))
                            AS claim (kind text, effect bigint, attempt integer, calls json),
                        json_array_elements(calls) call
                   WHERE NOT oncebox.has_claim(:name, effect, attempt)
               ), events AS (
                   INSERT INTO oncebox.lost_event
                   SELECT kind, call ->> 1, call ->> 5, CAST(:since AS timestamptz) FROM lost
                   WHERE call ->> 5 IS NOT NULL ON CONFLICT DO NOTHING)
               INSERT INTO oncebox.lost_claim AS l
               SELECT DISTINCT ON (1, 2) kind, call ->> 0, call ->> 1, CAST(:since AS timestamptz),
                      (call ->> 2)::integer,
                      (SELECT version FROM oncebox.kind_version v
                       WHERE (v.kind, v.version) = (lost.kind, (call ->> 3)::integer) LIMIT 1),
                      call ->> 4, kind = ANY (CAST(:harmless AS text[])) AND call ->> 5 IS NULL, :gap,
                      call ->> 6
               FROM lost ORDER BY 1, 2, 5 DESC
               ON CONFLICT (kind, key) DO UPDATE
               SET (generation, catalog_version, account, rewind, payload_digest)
                   = (excluded.generation, excluded.catalog_version, excluded.account, excluded.rewind,
                      excluded.payload_digest)
               WHERE (l.generation, l.rewind) < (excluded.generation, excluded.rewind) IS NOT FALSE""",
            claims=dumps(claims[start : start + _AT_ONCE]),
            gap=gap.id,
            name=name,
            since=since,
            harmless=list(harmless),
        )


# A failed or accepted effect may have been retried in the gap. One scheduled for later was not due.
_MAY_HAVE_BEEN_SENT = """FROM oncebox.effect e JOIN oncebox.intent i ON i.id = e.id
    WHERE e.kind = ANY (CAST(:kinds AS text[])) AND coalesce(i.run_at <= :until, true)
      AND (e.finished_at IS NULL OR e.state = 'failed' OR e.correctable)"""
_PRESUME = """INSERT INTO oncebox.lost_claim (kind, key, tenant, catalog_version, since, rewind, is_harmless)
    SELECT e.kind, i.idempotency_key, e.tenant, (SELECT version FROM oncebox.kind WHERE name = e.kind),
           (SELECT since FROM oncebox.rewind WHERE id = :gap), :gap"""


def presume(tx: Transaction, gap: Gap, kinds: Collection[str], harmless: Collection[str]) -> None:
    """Take every effect of these kinds for sent that the gap could have sent."""
    tx.values(
        f"""{_PRESUME}, e.kind = ANY (CAST(:harmless AS text[]))
            {_MAY_HAVE_BEEN_SENT} ON CONFLICT DO NOTHING""",
        kinds=list(kinds),
        harmless=list(harmless),
        gap=gap.id,
        until=gap.noticed_at,
    )


def presume_one(tx: Transaction, gap_id: int, effect_id: int) -> None:
    tx.values(
        f"""{_PRESUME}, false FROM oncebox.effect e JOIN oncebox.intent i ON i.id = e.id
            WHERE e.id = :id ON CONFLICT DO NOTHING""",
        gap=gap_id,
        id=effect_id,
    )


@dataclass(frozen=True, slots=True)
class Stake:
    """`recorded` are those of a kind's `lost` claims whose effect the database has."""

    kind: str
    is_held: bool
    lost: int
    recorded: int
    unfinished: int


def stakes(tx: Transaction, gap: Gap) -> list[Stake]:
    return tx.objects(
        Stake,
        f"""SELECT k.name AS kind, k.name IN (SELECT name FROM oncebox.rewound_kind) AS is_held,
                   (SELECT count(*) FROM oncebox.lost_claim WHERE kind = k.name AND rewind = :gap) AS lost,
                   (SELECT count(*) FROM {_WITH_ITS_EFFECT}
                    WHERE l.kind = k.name AND l.rewind = :gap) AS recorded,
                   (SELECT count(*) FROM oncebox.effect
                    WHERE kind = k.name AND finished_at IS NULL) AS unfinished
            FROM oncebox.kind k WHERE NOT k.removed ORDER BY 1""",
        gap=gap.id,
    )


@dataclass(frozen=True, slots=True)
class Lost:
    kind: str
    key: str


def keys(tx: Transaction, gap: Gap) -> list[Lost]:
    sql = "SELECT * FROM oncebox.lost_claim WHERE rewind = :gap ORDER BY 1, 2"
    return tx.objects(Lost, sql, gap=gap.id)


def unrecorded(tx: Transaction) -> list[Lost]:
    """Calls that were made in some gap, and whose event has not come back."""
    return tx.objects(
        Lost,
        f"""SELECT * FROM oncebox.lost_claim l WHERE {in_scope(tx)} AND NOT EXISTS (
               SELECT FROM oncebox.intent i WHERE (i.kind, i.idempotency_key) = (l.kind, l.key))
           ORDER BY 1, 2""",
    )


def lock_to_doubt(tx: Transaction, limit: int) -> list[Job]:
    """An effect that has ended is taken only on a dispatcher's word. A presumption waits for its retry."""
    return read_batch(
        tx,
        f"""SELECT e.* FROM {_WITH_ITS_EFFECT}
            WHERE NOT e.erased AND e.state NOT IN ('running', 'accepted', 'in_doubt', 'done')
              AND CASE WHEN e.finished_at IS NULL THEN NOT l.is_harmless ELSE l.generation IS NOT NULL END
            LIMIT :limit FOR NO KEY UPDATE OF e""",
        limit=limit,
    )


def use_up(tx: Transaction, effect_ids: list[int]) -> None:
    tx.values(
        """DELETE FROM oncebox.lost_claim l USING oncebox.intent i
           WHERE i.id = ANY (CAST(:ids AS bigint[])) AND (l.kind, l.key) = (i.kind, i.idempotency_key)""",
        ids=id_array(effect_ids),
    )


def drop_settled(tx: Transaction) -> None:
    """Their calls were still under way, and have reported since."""
    tx.values(
        """DELETE FROM oncebox.lost_claim l USING oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
           WHERE (l.kind, l.key) = (i.kind, i.idempotency_key) AND e.state = 'done'"""
    )
