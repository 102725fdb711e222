"""Which dispatchers are alive."""

from dataclasses import dataclass

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Transaction

IS_LIVE = "seen_at > clock_timestamp() - interval '30s'"


@dataclass(frozen=True, slots=True)
class Presence:
    """`lacks` has, for a kind, why each of its ${...} references cannot be read there."""

    name: str
    kinds: list[str]
    lacks: dict[str, list[str]]
    version: str | None


def announce(tx: Transaction, presence: Presence) -> None:
    tx.values(
        """WITH gone AS (
               DELETE FROM oncebox.dispatcher WHERE name IN (
                   SELECT name FROM oncebox.dispatcher
                   WHERE name <> :name AND seen_at < now() - interval '1h' FOR UPDATE SKIP LOCKED))
           INSERT INTO oncebox.dispatcher (name, kinds, seen_at, lacks, version)
           VALUES (:name, CAST(:kinds AS text[]), clock_timestamp(), CAST(:lacks AS jsonb), :version)
           ON CONFLICT (name) DO UPDATE
           SET kinds = excluded.kinds, seen_at = excluded.seen_at, lacks = excluded.lacks""",
        name=presence.name,
        kinds=presence.kinds,
        lacks=dumps(presence.lacks),
        version=presence.version,
    )


def retire(tx: Transaction, name: str) -> None:
    tx.values("DELETE FROM oncebox.dispatcher WHERE name = :name", name=name)


def live(tx: Transaction) -> list[Presence]:
    return tx.objects(Presence, f"SELECT * FROM oncebox.dispatcher WHERE {IS_LIVE} ORDER BY name")


def served_kinds(tx: Transaction) -> list[str]:
    return sorted({kind for each in live(tx) for kind in each.kinds})
