"""Seal the history into a hash chain, and check it against that chain."""

import time
from dataclasses import dataclass

from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput
from oncebox_core.store.audit import horizons, seals
from oncebox_core.store.audit.seals import (
    BLOCK_ROWS,
    ENTRY_BYTES,
    Head,
    entries_between,
    head,
    row_id,
)

_LONGEST_STATEMENT_SECONDS = 3600  # One statement digests every payload.


def seal_block(tx: Transaction, upto: int) -> bool:
    """Seal the next block below a horizon that has passed. Returns False if there is none now."""
    if not seals.try_lock(tx):
        return False
    last = head(tx)
    if entries := entries_between(tx, last.upto, upto, BLOCK_ROWS):
        seals.add(tx, last.next(row_id(entries[-ENTRY_BYTES:]), entries), entries)
    return bool(entries)


def seal_everything(database: Database, patience_seconds: float) -> Head:
    """Seal all that has been written so far, unless a writer stays open for too long."""
    horizon, deadline = database.run(horizons.horizon), time.monotonic() + patience_seconds
    while database.run(head).upto < horizon.upto and time.monotonic() < deadline:
        while database.run(horizons.has_passed, horizon) and database.run(seal_block, horizon.upto):
            pass
        time.sleep(0.02)
    return database.run(head)


def _by_id(entries: bytes) -> dict[int, bytes]:
    split = (entries[at : at + ENTRY_BYTES] for at in range(0, len(entries), ENTRY_BYTES))
    return {row_id(entry): entry for entry in split}


@dataclass(frozen=True, slots=True)
class Verification:
    """`fault` names the first thing that is wrong, if anything is."""

    head: Head
    sealed_rows: int
    fault: str | None


def verify(tx: Transaction, kept_head: str | None = None) -> Verification:
    """`kept_head` was printed earlier and kept elsewhere. It shows a chain that was cut or redone."""
    kept_number, _, kept_hash = (kept_head or "0:").strip().partition(":")
    if not kept_number.isdecimal():
        raise InvalidInput("A head looks like 12:9f86d081..., as `oncebox audit head` prints it.")
    tx.allow(_LONGEST_STATEMENT_SECONDS)
    last, rows = Head(), 0
    for stored in seals.chain(tx):
        entries = seals.sealed_entries(tx, stored.number)
        if stored != last.next(stored.upto, entries):
            return Verification(last, rows, f"Seal {last.number + 1} is altered or missing.")
        if fault := _first_fault(
            tx, entries, entries_between(tx, last.upto, stored.upto, BLOCK_ROWS + 1)
        ):
            return Verification(last, rows, fault)
        if stored.number == int(kept_number) and stored.hash != kept_hash:
            return Verification(last, rows, f"Seal {stored.number} is not the head that you kept.")
        last, rows = stored, rows + len(entries) // ENTRY_BYTES
    if last.number < int(kept_number):
        return Verification(last, rows, f"Seals {last.number + 1} to {kept_number} are missing.")
    return Verification(last, rows, _altered_payload(tx))


def _first_fault(tx: Transaction, sealed_entries: bytes, current_entries: bytes) -> str | None:
    if sealed_entries == current_entries:
        return None
    sealed, current = _by_id(sealed_entries), _by_id(current_entries)
    # Of an erased row, only the id and the digest of what is kept for ever can still be compared.
    compared = dict.fromkeys(seals.erased_rows(tx, min(sealed), max(sealed)), 24)
    for row in sorted(sealed.keys() | current.keys()):
        length = compared.get(row, ENTRY_BYTES)
        if row not in current:
            return f"History row {row} is missing."
        if sealed.get(row, b"")[:length] != current[row][:length]:
            effect = seals.effect_of_row(tx, row)
            how = "is altered" if row in sealed else "was slipped in after sealing"
            return f"History row {row}, of effect {effect}, {how}."
    return None


def _altered_payload(tx: Transaction) -> str | None:
    if effect := seals.first_altered_payload(tx):
        return f"The payload of effect {effect} is not the one that its history names."
    return None
