"""A hash chain over the history, written in blocks, well behind the dispatch path."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from oncebox._jsontext import loads_exact
from oncebox._postgres.transactions import Db
from oncebox.errors import InvalidInput

BLOCK_ROWS = 5000
_ENTRY_BYTES = 40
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


def head(db: Db) -> Head:
    return db.object(Head, f"{_HEADS} ORDER BY number DESC LIMIT 1") or Head()


def seal_block(db: Db, upto: int) -> bool:
    """Seal the next block below a horizon that has passed. False if there is none to seal now."""
    if not db.value("SELECT pg_try_advisory_xact_lock(:a, :b)", a=_LOCK[0], b=_LOCK[1]):
        return False
    last = head(db)
    entries = _entries(db, last.upto, upto, BLOCK_ROWS)
    if entries:
        new = last.next(_id(entries[-_ENTRY_BYTES:]), entries)
        db.values(
            "INSERT INTO oncebox.seal (number, upto, entries, hash) "
            "VALUES (:number, :upto, :entries, :hash)",
            number=new.number,
            upto=new.upto,
            entries=entries,
            hash=bytes.fromhex(new.hash),
        )
    return bool(entries)


def _entries(db: Db, above: int, upto: int, limit: int) -> bytes:
    entries = db.value(
        f"""SELECT string_agg(entry, '' ORDER BY id) FROM (
                SELECT h.id, {_ENTRY} AS entry FROM oncebox.history h
                WHERE h.id > :above AND h.id <= :upto ORDER BY h.id LIMIT :limit) block""",
        above=above,
        upto=upto,
        limit=limit,
    )
    return bytes(entries or b"")


def _id(entry: bytes) -> int:
    return int.from_bytes(entry[:8])


def _by_id(entries: bytes) -> dict[int, bytes]:
    split = (entries[at : at + _ENTRY_BYTES] for at in range(0, len(entries), _ENTRY_BYTES))
    return {_id(entry): entry for entry in split}


@dataclass(frozen=True, slots=True)
class Verification:
    """`fault` names the first thing that is wrong, if anything is."""

    head: Head
    sealed_rows: int
    fault: str | None


def verify(db: Db, kept_head: str | None = None) -> Verification:
    """`kept_head` was printed earlier and kept elsewhere. It shows a chain that was cut or redone."""
    kept_number, _, kept_hash = (kept_head or "0:").strip().partition(":")
    if not kept_number.isdecimal():
        raise InvalidInput("A head looks like 12:9f86d081..., as `oncebox audit head` prints it.")
    last, rows = Head(), 0
    for stored in db.objects(Head, f"{_HEADS} ORDER BY number"):
        entries = bytes(
            db.value("SELECT entries FROM oncebox.seal WHERE number = :n", n=stored.number)
        )
        if stored != last.next(stored.upto, entries):
            return Verification(last, rows, f"Seal {last.number + 1} is altered or missing.")
        if fault := _first_fault(db, entries, _entries(db, last.upto, stored.upto, BLOCK_ROWS + 1)):
            return Verification(last, rows, fault)
        if stored.number == int(kept_number) and stored.hash != kept_hash:
            return Verification(last, rows, f"Seal {stored.number} is not the head that you kept.")
        last, rows = stored, rows + len(entries) // _ENTRY_BYTES
    if last.number < int(kept_number):
        return Verification(last, rows, f"Seals {last.number + 1} to {kept_number} are missing.")
    return Verification(last, rows, _altered_payload(db))


def _first_fault(db: Db, sealed_entries: bytes, current_entries: bytes) -> str | None:
    if sealed_entries == current_entries:
        return None
    sealed, current = _by_id(sealed_entries), _by_id(current_entries)
    erased = db.values(
        f"""SELECT h.id FROM oncebox.history h
            WHERE h.id BETWEEN :first AND :last AND h.detail IS NULL
              AND (h.reason IS NULL OR {KEPT_REASON}) AND EXISTS (
                  SELECT FROM oncebox.history later
                  WHERE later.effect_id = h.effect_id AND later.event = 'erased' AND later.id > h.id)""",
        first=min(sealed),
        last=max(sealed),
    )
    compared = dict.fromkeys(erased, 24)
    for row in sorted(sealed.keys() | current.keys()):
        length = compared.get(row, _ENTRY_BYTES)
        if row not in current:
            return f"History row {row} is missing."
        if sealed.get(row, b"")[:length] != current[row][:length]:
            effect = db.value("SELECT effect_id FROM oncebox.history WHERE id = :id", id=row)
            how = "is altered" if row in sealed else "was slipped in after sealing"
            return f"History row {row}, of effect {effect}, {how}."
    return None


def _altered_payload(db: Db) -> str | None:
    effect = db.value(
        """SELECT min(e.id) FROM oncebox.effect_detail e, LATERAL (
               SELECT payload_digest FROM oncebox.history
               WHERE effect_id = e.id AND payload_digest IS NOT NULL ORDER BY id DESC LIMIT 1) h
           WHERE oncebox.digest(e.payload) <> h.payload_digest"""
    )
    return effect and f"The payload of effect {effect} is not the one that its history names."


def export(db: Db) -> Iterator[dict[str, Any]]:
    """Every history row in order, each block followed by its seal."""
    seals = db.objects(Head, f"{_HEADS} ORDER BY number")[::-1]
    above = 0
    while rows := db.values(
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
