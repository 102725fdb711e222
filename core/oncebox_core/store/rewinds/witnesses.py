"""The dispatchers' heartbeats, by which each can tell whether the database has forgotten anything."""

from dataclasses import dataclass
from datetime import datetime

from oncebox._postgres.transactions import Transaction, decode
from oncebox.models import as_dict
from oncebox_core.store.effects.throttles import ANY_TROUBLED_BREAKER
from oncebox_core.store.guards import guard_transaction
from oncebox_core.store.rewinds.gaps import Gap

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


@dataclass(frozen=True, slots=True)
class Standing:
    """`beat` and `at` are those of its last heartbeat that the database has."""

    beat: int
    at: datetime | None
    owes: bool
    is_forgotten: bool
    is_rewound: bool


@dataclass(frozen=True, slots=True)
class Beaten:
    """With `is_known`, each of the live `peers` has seen this dispatcher."""

    at: datetime
    peers: list[str]
    is_known: bool


@dataclass(frozen=True, slots=True)
class Outlook:
    """Without `has_trouble`, every breaker is closed and has counted no failure."""

    may_claim: bool
    has_trouble: bool


def begin_claim(tx: Transaction, kind: str, last: LastCommits, lease_seconds: float) -> Outlook:
    """It guards the transaction too. Each trip to the database adds to the wait of an idle outbox."""
    question = f"ARRAY[oncebox.may_send(:kind, {_MARKS}), {ANY_TROUBLED_BREAKER}]"
    return Outlook(*guard_transaction(tx, lease_seconds, question, kind=kind, **as_dict(last)))


def standing(tx: Transaction, last: LastCommits) -> Standing:
    (found,) = tx.objects(
        Standing,
        f"""SELECT coalesce(beat, 0) AS beat, at, owes IS TRUE AS owes,
                   oncebox.has_forgotten({_MARKS}) AS is_forgotten, oncebox.is_rewound() AS is_rewound
            FROM (SELECT) one LEFT JOIN oncebox.witness ON name = :name""",
        **as_dict(last),
    )
    return found


def write_beat(tx: Transaction, name: str, beat: int, *, joins: bool) -> Beaten:
    if joins:
        tx.values(
            f"DELETE FROM oncebox.witness WHERE coalesce(at < now() - {_KEPT}, true) AND NOT owes"
        )
    answer = tx.value(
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
    return decode(Beaten, answer)


def call_on_the_living(tx: Transaction, gap: Gap) -> None:
    """Those that were alive when the gap began."""
    names = tx.values(
        f"""SELECT name FROM oncebox.witness
            WHERE NOT is_retired AND at >= CAST(:since AS timestamptz) - {_LIVE}""",
        since=gap.since,
    )
    call_on(tx, gap, names)


def call_on(tx: Transaction, gap: Gap, names: list[str]) -> None:
    tx.values(
        """INSERT INTO oncebox.witness AS w (name, owes) SELECT unnest(CAST(:names AS text[])), true
           ON CONFLICT (name) DO UPDATE SET owes = true
           WHERE w.told_of IS DISTINCT FROM :gap AND NOT w.is_retired""",
        names=names,
        gap=gap.id,
    )


def mark_told(tx: Transaction, gap: Gap, name: str) -> None:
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
