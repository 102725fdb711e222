"""Which dispatchers are alive."""

from dataclasses import dataclass

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction

IS_LIVE = "seen_at > clock_timestamp() - interval '30s'"


@dataclass(frozen=True, slots=True)
class Presence:
    """`lacks` has, for a kind, why each of its ${...} references cannot be read there.

    `hung` has the kinds whose slots are all taken by calls that outlived their timeout.
    """

    name: str
    kinds: list[str]
    lacks: dict[str, list[str]]
    version: str | None
    hung: list[str]
    queue: str | None = None


def announce(tx: Transaction, presence: Presence) -> None:
    tx.values(
        """WITH gone AS (
               DELETE FROM oncebox.dispatcher WHERE name IN (
                   SELECT name FROM oncebox.dispatcher
                   WHERE name <> :name AND seen_at < now() - interval '1h' FOR UPDATE SKIP LOCKED))
           INSERT INTO oncebox.dispatcher (name, kinds, seen_at, lacks, version, hung, queue)
           VALUES (:name, CAST(:kinds AS text[]), clock_timestamp(), CAST(:lacks AS jsonb), :version,
                   CAST(:hung AS text[]), :queue)
           ON CONFLICT (name) DO UPDATE
           SET (kinds, seen_at, lacks, hung)
               = (excluded.kinds, excluded.seen_at, excluded.lacks, excluded.hung)""",
        hung=presence.hung,
        queue=presence.queue,
        name=presence.name,
        kinds=presence.kinds,
        lacks=dumps(presence.lacks),
        version=presence.version,
    )


def touch(tx: Transaction, name: str) -> bool:
    """Say that nothing has changed. Returns False if the row is gone, and must be announced again."""
    sql = "UPDATE oncebox.dispatcher SET seen_at = clock_timestamp() WHERE name = :name RETURNING name"
    return bool(tx.values(sql, name=name))


def retire(tx: Transaction, name: str) -> None:
    tx.values("DELETE FROM oncebox.dispatcher WHERE name = :name", name=name)


def live(tx: Transaction) -> list[Presence]:
    return tx.objects(Presence, f"SELECT * FROM oncebox.dispatcher WHERE {IS_LIVE} ORDER BY name")


def served_kinds(tx: Transaction) -> list[str]:
    return sorted({kind for each in live(tx) for kind in each.kinds})


def is_answering(tx: Transaction, name: str) -> bool:
    """Whether it has missed no more than one heartbeat."""
    sql = "SELECT seen_at > clock_timestamp() - interval '11s' FROM oncebox.dispatcher WHERE name = :name"
    return bool(tx.value(sql, name=name))
