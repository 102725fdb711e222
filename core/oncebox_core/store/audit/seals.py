"""The seals over the history, and the entries that each one covers."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from oncebox._jsontext import loads_exact
from oncebox._postgres.transactions import Transaction

BLOCK_ROWS = 5000
ENTRY_BYTES = 40
_LOCK = (0x6F627802, 0)
# People's reasons outlast an erasure. Other reasons may quote the payload, and go with it.
KEPT_REASON = """h.event IN (
    'approved', 'declined', 'retried', 'cancelled', 'resolved', 'undone', 'erased')"""
# This is the stored format. Changing it would break every chain.
_ENTRY = f"""
    int8send(h.id)
    || substr(oncebox.digest(jsonb_build_array(
           h.effect_id, (extract(epoch FROM h.at) * 1000000)::bigint, h.revision, h.attempt, h.event,
           h.state, h.actor, h.run_id, encode(h.payload_digest, 'hex'),
           CASE WHEN {KEPT_REASON} THEN h.reason END,
           CASE WHEN h.event = 'recorded' THEN (
               SELECT jsonb_build_array(kind, idempotency_key) FROM oncebox.intent
               WHERE id = h.effect_id) END)), 1, 16)
    || substr(CASE WHEN h.reason IS NULL AND h.detail IS NULL THEN (SELECT oncebox.digest('[null, null]'))
                   ELSE oncebox.digest(jsonb_build_array(h.reason, h.detail)) END, 1, 16)"""


@dataclass(frozen=True, slots=True)
class Head:
    number: int = 0
    upto: int = 0
    hash: str = ""

    def __str__(self) -> str:
        return f"{self.number}:{self.hash}"

    def next(self, upto: int, entries: bytes) -> "Head":
        sealed = bytes.fromhex(self.hash) + upto.to_bytes(8) + entries
        return Head(self.number + 1, upto, hashlib.sha256(sealed).hexdigest())


_HEADS = "SELECT number, upto, encode(hash, 'hex') AS hash FROM oncebox.seal"


def head(tx: Transaction) -> Head:
    return tx.object(Head, f"{_HEADS} ORDER BY number DESC LIMIT 1") or Head()


def chain(tx: Transaction) -> list[Head]:
    return tx.objects(Head, f"{_HEADS} ORDER BY number")


def try_lock(tx: Transaction) -> bool:
    """One process seals at a time."""
    return bool(tx.value("SELECT pg_try_advisory_xact_lock(:a, :b)", a=_LOCK[0], b=_LOCK[1]))


def add(tx: Transaction, new: Head, entries: bytes) -> None:
    tx.values(
        "INSERT INTO oncebox.seal (number, upto, entries, hash) "
        "VALUES (:number, :upto, :entries, :hash)",
        number=new.number,
        upto=new.upto,
        entries=entries,
        hash=bytes.fromhex(new.hash),
    )


def sealed_entries(tx: Transaction, number: int) -> bytes:
    return bytes(tx.value("SELECT entries FROM oncebox.seal WHERE number = :n", n=number))


def erased_rows(tx: Transaction, first: int, last: int) -> list[int]:
    """History rows in this range of ids whose text a later erasure of their effect has removed."""
    return tx.values(
        f"""SELECT h.id FROM oncebox.history h
            WHERE h.id BETWEEN :first AND :last AND h.detail IS NULL
              AND (h.reason IS NULL OR {KEPT_REASON}) AND EXISTS (
                  SELECT FROM oncebox.history later
                  WHERE later.effect_id = h.effect_id AND later.event = 'erased' AND later.id > h.id)""",
        first=first,
        last=last,
    )


def effect_of_row(tx: Transaction, row: int) -> int:
    return int(tx.value("SELECT effect_id FROM oncebox.history WHERE id = :id", id=row))


def first_altered_payload(tx: Transaction) -> int | None:
    """The first effect whose payload does not have the digest that its history names."""
    effect_id: int | None = tx.value(
        """SELECT min(e.id) FROM oncebox.effect_detail e, LATERAL (
               SELECT payload_digest FROM oncebox.history
               WHERE effect_id = e.id AND payload_digest IS NOT NULL ORDER BY id DESC LIMIT 1) h
           WHERE oncebox.digest(e.payload) <> h.payload_digest"""
    )
    return effect_id


def entries_between(tx: Transaction, above: int, upto: int, limit: int) -> bytes:
    entries = tx.value(
        f"""SELECT string_agg(entry, '' ORDER BY id) FROM (
                SELECT h.id, {_ENTRY} AS entry FROM oncebox.history h
                WHERE h.id > :above AND h.id <= :upto ORDER BY h.id LIMIT :limit) block""",
        above=above,
        upto=upto,
        limit=limit,
    )
    return bytes(entries or b"")


def row_id(entry: bytes) -> int:
    return int.from_bytes(entry[:8])


def export(tx: Transaction) -> Iterator[dict[str, Any]]:
    """Every history row in order, each block followed by its seal."""
    seals = chain(tx)[::-1]
    above = 0
    while rows := tx.values(
        f"""SELECT to_json(exported)::text FROM (
                SELECT h.id, h.effect_id, i.kind, i.idempotency_key, h.at, h.event, h.state,
                       h.revision, h.attempt, h.actor, h.run_id, h.reason, h.detail,
                       encode(h.payload_digest, 'hex') AS payload_digest,
                       encode({_ENTRY}, 'hex') AS entry
                FROM oncebox.history h LEFT JOIN oncebox.intent i ON i.id = h.effect_id
                WHERE h.id > :above ORDER BY h.id LIMIT 1000) exported""",
        above=above,
    ):
        for row in map(loads_exact, rows):
            above = row["id"]
            yield {"type": "history", **row}
            while seals and seals[-1].upto <= above:
                seal = seals.pop()
                yield {"type": "seal", "number": seal.number, "upto": seal.upto, "hash": seal.hash}
