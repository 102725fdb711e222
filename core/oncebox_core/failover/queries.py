"""Queries on gaps (spans of time that a failover lost), on heartbeats, and on the claims that were lost."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Struct

from oncebox.shared.jsontext import dumps
from oncebox.shared.models import as_dict
from oncebox.shared.tenants import in_scope
from oncebox.shared.transactions import Transaction, guard_transaction, id_array
from oncebox_core.effects import Job
from oncebox_core.effects.follow_ups import PRESUME_SENT
from oncebox_core.effects.jobs import read_batch
from oncebox_core.pacing import ANY_TROUBLED_BREAKER

Ending = Literal["vouched", "continued", "doubt", "nothing_lost"]


class Gap(Struct, frozen=True):
    """A span of time that the database may have lost. `owing` are the dispatchers that have yet to report."""

    id: int
    cause: str
    since: datetime
    noticed_at: datetime
    is_loss_seen: bool
    is_witnessed: bool
    is_partial: bool
    catalog_version: int | None
    verdict: Ending | None
    owing: list[str]
    now: datetime
    holds_in_place: bool
    # Callers keep no heartbeat, so no dispatcher can vouch for their claims.
    guarded_kinds: list[str]

    @property
    def is_accounted_for(self) -> bool:
        """Whether the claims that dispatchers wrote down are all that the gap can have sent."""
        return self.is_witnessed and not (self.is_partial or self.owing)


def database_name(tx: Transaction) -> str:
    """A name for this database that survives a restore, and differs for a copy under another name."""
    return str(
        tx.value("SELECT id || '-' || left(md5(current_database()), 8) FROM oncebox.installation")
    )


def latest_gap(tx: Transaction) -> Gap | None:
    return tx.object(
        Gap,
        """SELECT *, ARRAY(SELECT name FROM oncebox.witness WHERE owes ORDER BY name) AS owing,
                  clock_timestamp() AS now,
                  ARRAY(SELECT name FROM oncebox.kind WHERE in_place AND NOT observe ORDER BY 1)
                      AS guarded_kinds
           FROM oncebox.rewind ORDER BY id DESC LIMIT 1""",
    )


def open_gap(tx: Transaction) -> Gap | None:
    return gap if (gap := latest_gap(tx)) and gap.verdict is None else None


def is_rewound(tx: Transaction, effect_id: int | None = None) -> bool:
    """Whether the database may have gone back in time, even if no dispatcher has noticed yet.

    After dispatchers have vouched, that is still so for a guarded effect, and for the outbox as a whole.
    """
    sql = """SELECT oncebox.is_rewound() OR EXISTS (SELECT FROM oncebox.rewind WHERE holds_in_place) AND (
                 SELECT in_place FROM oncebox.kind JOIN oncebox.effect ON kind = name
                 WHERE id = CAST(:id AS bigint)) IS NOT FALSE"""
    return bool(tx.value(sql, id=effect_id))


def is_timeline_hidden(tx: Transaction) -> bool:
    sql = "SELECT NOT pg_is_in_recovery() AND split_part(oncebox.lineage_now(), ' ', 2) = '?'"
    return bool(tx.value(sql))


def adopt_lineage(tx: Transaction) -> tuple[str | None, str]:
    """Store the database's present cluster, timeline and tables. Returns the old and the new identity."""
    before = tx.value("SELECT identity FROM oncebox.lineage FOR UPDATE")
    return before, tx.value(
        "UPDATE oncebox.lineage SET identity = oncebox.lineage_now() RETURNING identity"
    )


def insert_gap(tx: Transaction, cause: str, no_later_than: datetime | None) -> None:
    """The gap starts at the last heartbeat that the database has from before `no_later_than`."""
    tx.values(
        """INSERT INTO oncebox.rewind (cause, since)
           SELECT :cause, coalesce(max(at), (SELECT min(applied_at) FROM oncebox.catalog), now())
           FROM (SELECT at FROM oncebox.witness UNION ALL SELECT quiet_since FROM oncebox.lineage) signs
           WHERE at <= coalesce(CAST(:until AS timestamptz), 'infinity')""",
        cause=cause,
        until=no_later_than,
    )


def update_gap(
    tx: Transaction,
    *,
    is_loss_seen: bool = False,
    is_witnessed: bool = False,
    is_partial: bool = False,
) -> None:
    tx.values(
        """UPDATE oncebox.rewind
           SET is_loss_seen = is_loss_seen OR :seen, is_witnessed = is_witnessed OR :witnessed,
               is_partial = is_partial OR :partial
           WHERE verdict IS NULL""",
        seen=is_loss_seen,
        witnessed=is_witnessed,
        partial=is_partial,
    )


def exempt_kinds(
    tx: Transaction, until: Mapping[str, datetime | str], catalog_version: int
) -> None:
    tx.values(
        """UPDATE oncebox.rewind SET goes_on = CAST(:until AS jsonb), catalog_version = :version
           WHERE verdict IS NULL""",
        until=dumps(until),
        version=catalog_version,
    )


def held_kinds(tx: Transaction) -> list[str]:
    return tx.values("SELECT name FROM oncebox.rewound_kind ORDER BY name")


def end_gap(tx: Transaction, verdict: Ending, actor: str) -> None:
    """Where dispatchers have only vouched, the kinds that run in place go on holding for a person."""
    tx.values(
        """WITH forgiven AS (UPDATE oncebox.witness SET owes = false WHERE owes)
           UPDATE oncebox.rewind SET verdict = :verdict, ended_at = clock_timestamp(), ended_by = :actor,
               holds_in_place = :verdict = 'vouched'
                   AND EXISTS (SELECT FROM oncebox.kind WHERE in_place AND NOT observe)
           WHERE verdict IS NULL OR holds_in_place""",
        verdict=verdict,
        actor=actor,
    )


LIVE_SECONDS = 3
_LIVE = f"interval '{LIVE_SECONDS}s'"
_KEPT = "interval '7 days'"
_MARKS = ":name, :beat, :effect, :attempt"


@dataclass(frozen=True, slots=True)
class LastCommits:
    """A dispatcher's last heartbeat, and an effect of its last claim."""

    name: str
    beat: int = 0
    effect: int | None = None
    attempt: int | None = None


class StoredHeartbeat(Struct, frozen=True):
    """`beat` and `at` are those of its last heartbeat that the database has."""

    beat: int
    at: datetime | None
    owes: bool
    is_forgotten: bool
    is_rewound: bool


class WrittenHeartbeat(Struct, frozen=True):
    """With `is_known`, each of the live `peers` has seen this dispatcher."""

    at: datetime
    peers: list[str]
    is_known: bool


class ClaimConditions(Struct, frozen=True):
    """Without `has_trouble`, every breaker is closed and has counted no failure."""

    may_claim: bool
    has_trouble: bool


def begin_claim(
    tx: Transaction, kind: str, last: LastCommits, lease_seconds: float
) -> ClaimConditions:
    """Set the transaction's timeouts and read the conditions in one trip, since each trip adds latency."""
    question = f"ARRAY[oncebox.may_send(:kind, {_MARKS}), {ANY_TROUBLED_BREAKER}]"
    return ClaimConditions(
        *guard_transaction(tx, lease_seconds, question, kind=kind, **as_dict(last))
    )


def stored_heartbeat(tx: Transaction, last: LastCommits) -> StoredHeartbeat:
    (found,) = tx.objects(
        StoredHeartbeat,
        f"""SELECT coalesce(beat, 0) AS beat, at, owes IS TRUE AS owes,
                   oncebox.has_forgotten({_MARKS}) AS is_forgotten, oncebox.is_rewound() AS is_rewound
            FROM (SELECT) one LEFT JOIN oncebox.witness ON name = :name""",
        **as_dict(last),
    )
    return found


def write_heartbeat(tx: Transaction, name: str, beat: int, *, joins: bool) -> WrittenHeartbeat:
    if joins:
        tx.values(
            f"DELETE FROM oncebox.witness WHERE coalesce(at < now() - {_KEPT}, true) AND NOT owes"
        )
    return tx.decoded(
        WrittenHeartbeat,
        f"""WITH peer AS (
                SELECT * FROM oncebox.witness
                WHERE name <> :name AND NOT is_retired AND at > clock_timestamp() - {_LIVE}
            ), own AS (
                INSERT INTO oncebox.witness AS w (name, beat, at, joined_at, saw_upto)
                SELECT :name, :beat, clock_timestamp(), clock_timestamp(), max(joined_at) FROM peer
                ON CONFLICT (name) DO UPDATE
                SET (beat, at, saw_upto) = (excluded.beat, excluded.at, excluded.saw_upto),
                    joined_at = CASE WHEN :joins THEN excluded.at ELSE coalesce(w.joined_at, excluded.at) END
                RETURNING at, joined_at)
            SELECT json_build_object('at', at, 'peers', ARRAY(SELECT name FROM peer), 'is_known', NOT EXISTS (
                SELECT FROM peer WHERE (peer.saw_upto >= own.joined_at) IS NOT TRUE))::text FROM own""",
        name=name,
        beat=beat,
        joins=joins,
    )


def request_claim_reports(tx: Transaction, gap: Gap) -> None:
    """Ask each dispatcher that was alive when the gap began to report its recent claims."""
    names = tx.values(
        f"""SELECT name FROM oncebox.witness
            WHERE NOT is_retired AND at >= CAST(:since AS timestamptz) - {_LIVE}""",
        since=gap.since,
    )
    request_reports_from(tx, gap, names)


def request_reports_from(tx: Transaction, gap: Gap, names: list[str]) -> None:
    tx.values(
        """INSERT INTO oncebox.witness AS w (name, owes) SELECT unnest(CAST(:names AS text[])), true
           ON CONFLICT (name) DO UPDATE SET owes = true
           WHERE w.told_of IS DISTINCT FROM :gap AND NOT w.is_retired""",
        names=names,
        gap=gap.id,
    )


def mark_reported(tx: Transaction, gap: Gap, name: str) -> None:
    tx.values(
        """INSERT INTO oncebox.witness (name, told_of) VALUES (:name, :gap)
           ON CONFLICT (name) DO UPDATE SET owes = false, told_of = :gap""",
        name=name,
        gap=gap.id,
    )


def retire(tx: Transaction, name: str) -> None:
    tx.values("UPDATE oncebox.lineage SET quiet_since = clock_timestamp()")
    tx.values("UPDATE oncebox.witness SET is_retired = true WHERE name = :name", name=name)


def is_pruned(tx: Transaction, at: datetime) -> bool:
    """Whether a heartbeat of that time may have been dropped for its age."""
    sql = f"SELECT max(joined_at) > CAST(:at AS timestamptz) + {_KEPT} FROM oncebox.witness"
    return bool(tx.value(sql, at=at))


_AT_ONCE = 2000
_WITH_ITS_EFFECT = """oncebox.lost_claim l
    JOIN oncebox.intent i ON i.idempotency_key = l.key AND i.kind = l.kind
    JOIN oncebox.effect e ON e.id = i.id"""


class RememberedClaim(msgspec.Struct):
    """One claim, as its dispatcher remembers it. It is lost if the history lacks this `attempt` of `effect`.

    `calls` is JSON, with each call's key, tenant, generation, catalog version and account. Where a
    redelivery may put another call under its key, four more follow: its event's key, its payload's
    digest, whether its key goes by the order of the calls, and whether a model made it.
    """

    kind: str
    effect: int
    attempt: int
    calls: msgspec.Raw


def store_lost_claims(
    tx: Transaction,
    gap: Gap,
    name: str,
    claims: list[RememberedClaim],
    since: datetime,
    harmless: Collection[str],
) -> None:
    """Store those of a dispatcher's remembered claims that the database lacks."""
    for start in range(0, len(claims), _AT_ONCE):
        tx.values(
            """WITH lost AS (
                   SELECT claim.kind, CAST(:since AS timestamptz) AS since,
                          call ->> 0 AS key, call ->> 1 AS tenant, (call ->> 2)::integer AS generation,
                          (call ->> 3)::integer AS version, call ->> 4 AS account, call ->> 5 AS event_key,
                          call ->> 6 AS payload_digest, (call ->> 7 = 'true') IS TRUE AS may_change_key,
                          call ->> 8 = 'true' AS is_from_a_model
                   FROM json_to_recordset(CAST(:claims AS json))
                            AS claim (kind text, effect bigint, attempt integer, calls json),
                        json_array_elements(calls) call
                   WHERE NOT oncebox.has_claim(:name, effect, attempt)
               ), events AS (
                   INSERT INTO oncebox.lost_event
                   SELECT kind, tenant, event_key, since FROM lost WHERE may_change_key ON CONFLICT DO NOTHING
               ), models_calls AS (
                   INSERT INTO oncebox.lost_call
                   SELECT tenant, event_key, kind, payload_digest, since FROM lost
                   WHERE is_from_a_model ON CONFLICT DO NOTHING)
               INSERT INTO oncebox.lost_claim AS l
               SELECT DISTINCT ON (kind, key) kind, key, tenant, since, generation,
                      (SELECT v.version FROM oncebox.kind_version v
                       WHERE (v.kind, v.version) = (lost.kind, lost.version) LIMIT 1),
                      account, kind = ANY (CAST(:harmless AS text[])) AND NOT may_change_key,
                      :gap, payload_digest
               FROM lost ORDER BY kind, key, generation DESC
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


def presume_sent(
    tx: Transaction, gap: Gap, kinds: Collection[str], harmless: Collection[str]
) -> None:
    """Presume that every effect of these kinds was sent, if it could have been during the gap."""
    tx.values(
        f"""{PRESUME_SENT}, e.kind = ANY (CAST(:harmless AS text[]))
            {_MAY_HAVE_BEEN_SENT} ON CONFLICT DO NOTHING""",
        kinds=list(kinds),
        harmless=list(harmless),
        gap=gap.id,
        until=gap.noticed_at,
    )


class KindAtRisk(Struct, frozen=True):
    """`recorded` are those of a kind's `lost` claims whose effect the database has."""

    kind: str
    is_held: bool
    lost: int
    recorded: int
    unfinished: int


def kinds_at_risk(tx: Transaction, gap: Gap) -> list[KindAtRisk]:
    return tx.objects(
        KindAtRisk,
        f"""SELECT k.name AS kind, k.name IN (SELECT name FROM oncebox.rewound_kind) AS is_held,
                   (SELECT count(*) FROM oncebox.lost_claim WHERE kind = k.name AND rewind = :gap) AS lost,
                   (SELECT count(*) FROM {_WITH_ITS_EFFECT}
                    WHERE l.kind = k.name AND l.rewind = :gap) AS recorded,
                   (SELECT count(*) FROM oncebox.effect
                    WHERE kind = k.name AND finished_at IS NULL) AS unfinished
            FROM oncebox.kind k WHERE NOT k.removed ORDER BY 1""",
        gap=gap.id,
    )


class Lost(Struct, frozen=True):
    kind: str
    key: str


def lost_keys(tx: Transaction, gap: Gap) -> list[Lost]:
    sql = "SELECT * FROM oncebox.lost_claim WHERE rewind = :gap ORDER BY 1, 2"
    return tx.objects(Lost, sql, gap=gap.id)


def unrecorded_claims(tx: Transaction) -> list[Lost]:
    """Calls that were made in some gap, and whose event has not come back."""
    return tx.objects(
        Lost,
        f"""SELECT * FROM oncebox.lost_claim l WHERE {in_scope(tx)} AND NOT EXISTS (
               SELECT FROM oncebox.intent i WHERE (i.kind, i.idempotency_key) = (l.kind, l.key))
           ORDER BY 1, 2""",
    )


def lock_to_doubt(tx: Transaction, limit: int) -> list[Job]:
    """Lock effects with a lost claim. One that has ended counts only if a dispatcher reported the claim."""
    return read_batch(
        tx,
        f"""SELECT e.* FROM {_WITH_ITS_EFFECT}
            WHERE NOT e.erased AND e.state NOT IN ('running', 'accepted', 'in_doubt', 'done')
              AND CASE WHEN e.finished_at IS NULL THEN NOT l.is_harmless ELSE l.generation IS NOT NULL END
            LIMIT :limit FOR NO KEY UPDATE OF e""",
        limit=limit,
    )


def drop_lost_claims(tx: Transaction, effect_ids: list[int]) -> None:
    tx.values(
        """DELETE FROM oncebox.lost_claim l USING oncebox.intent i
           WHERE i.id = ANY (CAST(:ids AS bigint[])) AND (l.kind, l.key) = (i.kind, i.idempotency_key)""",
        ids=id_array(effect_ids),
    )


def drop_settled(tx: Transaction) -> None:
    """Drop the lost claims of effects that have since been confirmed as done."""
    tx.values(
        """DELETE FROM oncebox.lost_claim l USING oncebox.intent i JOIN oncebox.effect e ON e.id = i.id
           WHERE (l.kind, l.key) = (i.kind, i.idempotency_key) AND e.state = 'done'"""
    )
