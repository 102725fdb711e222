"""The audit: a hash chain over the history, and the trace of a run."""

import hashlib
import time
from collections.abc import Collection, Iterator
from datetime import datetime
from decimal import Decimal
from typing import Any

from msgspec import Struct

from oncebox.errors import InvalidInput, NotFound
from oncebox.shared.database import Database
from oncebox.shared.jsontext import loads_exact
from oncebox.shared.limits import checked_name
from oncebox.shared.models import Effect, HistoryEntry
from oncebox.shared.tenants import the_tenant
from oncebox.shared.transactions import Transaction
from oncebox_core.access import Caller
from oncebox_core.effects import history, jobs, search
from oncebox_core.effects.history import KEPT_REASON, MAX_TRACE_ROWS, STANDING

_LONGEST_STATEMENT_SECONDS = 3600  # One statement digests every payload.


def seal_block(tx: Transaction, upto: int) -> bool:
    """Seal the next block of history rows with ids up to `upto`. Returns False if there is none now."""
    if not tx.value("SELECT pg_try_advisory_xact_lock(:a, :b)", a=_LOCK[0], b=_LOCK[1]):
        return False  # Another process is sealing.
    last = head(tx)
    if entries := entries_between(tx, last.upto, upto, BLOCK_ROWS):
        new = last.next(row_id(entries[-ENTRY_BYTES:]), entries)
        sql = """INSERT INTO oncebox.seal (number, upto, entries, hash)
                 VALUES (:number, :upto, :entries, decode(:hash, 'hex'))"""
        tx.values(sql, number=new.number, upto=new.upto, entries=entries, hash=new.hash)
    return bool(entries)


class Head(Struct, frozen=True):
    number: int = 0
    upto: int = 0
    hash: str = ""

    def __str__(self) -> str:
        return f"{self.number}:{self.hash}"

    def next(self, upto: int, entries: bytes) -> "Head":
        sealed = bytes.fromhex(self.hash) + upto.to_bytes(8) + entries
        return Head(self.number + 1, upto, hashlib.sha256(sealed).hexdigest())


def seal_everything(database: Database, patience_seconds: float) -> Head:
    """Seal all that has been written so far, unless a writer stays open for too long."""
    horizon, deadline = database.run(history.horizon), time.monotonic() + patience_seconds
    while database.run(head).upto < horizon.upto and time.monotonic() < deadline:
        while database.run(history.has_passed, horizon) and database.run(seal_block, horizon.upto):
            pass
        time.sleep(0.02)
    return database.run(head)


def _by_id(entries: bytes) -> dict[int, bytes]:
    split = (entries[at : at + ENTRY_BYTES] for at in range(0, len(entries), ENTRY_BYTES))
    return {row_id(entry): entry for entry in split}


class Verification(Struct, frozen=True):
    """`fault` names the first thing that is wrong, if anything is."""

    head: Head
    sealed_rows: int
    fault: str | None


def verify(tx: Transaction, kept_head: str | None = None) -> Verification:
    """Check the chain. `kept_head` is a head saved elsewhere, which exposes a shortened or rebuilt chain."""
    kept_number, _, kept_hash = (kept_head or "0:").strip().partition(":")
    if not kept_number.isdecimal():
        raise InvalidInput("A head looks like 12:9f86d081..., as `oncebox audit head` prints it.")
    tx.allow(_LONGEST_STATEMENT_SECONDS)
    last, rows = Head(), 0
    for stored in chain(tx):
        entries = bytes(
            tx.value("SELECT entries FROM oncebox.seal WHERE number = :n", n=stored.number)
        )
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
    altered = tx.value(
        """SELECT min(e.id) FROM oncebox.effect_detail e, LATERAL (
               SELECT payload_digest FROM oncebox.history
               WHERE effect_id = e.id AND payload_digest IS NOT NULL ORDER BY id DESC LIMIT 1) h
           WHERE oncebox.digest(e.payload) <> h.payload_digest"""
    )
    fault = f"The payload of effect {altered} is not the one that its history names."
    return Verification(last, rows, fault if altered else None)


def _first_fault(tx: Transaction, sealed_entries: bytes, current_entries: bytes) -> str | None:
    if sealed_entries == current_entries:
        return None
    sealed, current = _by_id(sealed_entries), _by_id(current_entries)
    # Of an erased row, only the id and the digest of what is kept for ever can still be compared.
    compared = dict.fromkeys(erased_rows(tx, min(sealed), max(sealed)), 24)
    for row in sorted(sealed.keys() | current.keys()):
        length = compared.get(row, ENTRY_BYTES)
        if row not in current:
            return f"History row {row} is missing."
        if sealed.get(row, b"")[:length] != current[row][:length]:
            effect = tx.value("SELECT effect_id FROM oncebox.history WHERE id = :id", id=row)
            how = "is altered" if row in sealed else "was slipped in after sealing"
            return f"History row {row}, of effect {effect}, {how}."
    return None


BLOCK_ROWS = 5000
ENTRY_BYTES = 40
_LOCK = (0x6F627802, 0)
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


_HEADS = "SELECT number, upto, encode(hash, 'hex') AS hash FROM oncebox.seal"


def head(tx: Transaction) -> Head:
    return tx.object(Head, f"{_HEADS} ORDER BY number DESC LIMIT 1") or Head()


def chain(tx: Transaction) -> list[Head]:
    return tx.objects(Head, f"{_HEADS} ORDER BY number")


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


_OF_RUN = f"run_id = :run_id ORDER BY id LIMIT {MAX_TRACE_ROWS}"
_RUNS_HISTORY = f"SELECT * FROM oncebox.history WHERE run_tenant = :tenant AND {_OF_RUN}"
_RUNS_NOTES = f"SELECT * FROM oncebox.run_note WHERE tenant = :tenant AND {_OF_RUN}"
_RUNS_TOTALS = f"""SELECT workflow, cost::text
    FROM (SELECT CAST(:run_id AS text) AS id, CAST(:tenant AS text) AS tenant) run,
    LATERAL ({STANDING}) totals"""


class RunNote(Struct, frozen=True):
    at: datetime
    actor: str
    note: dict[str, Any]


class RunTotals(Struct, frozen=True):
    workflow: str | None
    cost: Decimal


def trace(tx: Transaction, run_id: str, caller: Caller | None = None) -> dict[str, Any]:
    """What a run intended, what ruled on it, and what came of it, as far as the caller may see."""
    run = {"run_id": checked_name("run id", run_id), "tenant": the_tenant(tx)}
    links, notes = (
        tx.objects(HistoryEntry, _RUNS_HISTORY, **run),
        tx.objects(RunNote, _RUNS_NOTES, **run),
    )
    linked = search.by_ids(tx, [link.effect_id for link in links])
    effects = {each.id: each for each in reversed(linked) if not caller or caller.sees(each.kind)}
    # A note has no kind, so a caller who cannot see the whole run sees only its own notes.
    is_whole = caller is None or caller.kinds is None or 0 < len(effects) == len(linked)
    if caller and not is_whole:
        notes = [note for note in notes if note.actor == caller.actor]
    if not (effects or notes):
        raise NotFound(
            f"Nothing is recorded for the run {run_id}. Check its id, and its tenant if it has one."
        )
    first_links: dict[int, HistoryEntry] = {}
    for link in links:
        first_links.setdefault(link.effect_id, link)
    claims = {id_: _claims(first_links[id_], effect) for id_, effect in effects.items()}
    said = [*claims.values(), *(note.note for note in notes)]
    whole = tx.object(RunTotals, _RUNS_TOTALS, **run) if is_whole else None
    totals = whole or _totals(claims.values(), notes)
    return {
        "run_id": run["run_id"],
        "workflow": totals.workflow,
        "tools_used": list(dict.fromkeys(t for each in said for t in each.get("tools_used") or [])),
        "cost": totals.cost,
        "notes": [{"at": note.at, "by": note.actor, **note.note} for note in notes],
        "effects": [_step(tx, effects[id_], first_links[id_], claims[id_]) for id_ in effects],
    }


def _totals(claims: Collection[dict[str, Any]], notes: list[RunNote]) -> RunTotals:
    """The same totals as `STANDING` gives in SQL, but over only these claims and notes."""
    said = [*claims, *(note.note for note in notes)]
    costs = [max((each.get("cost") or 0 for each in claims), default=0)]
    costs += [note.note.get("cost") or 0 for note in notes]
    workflow = next((each["workflow"] for each in said if each.get("workflow")), None)
    return RunTotals(workflow, sum((Decimal(str(cost)) for cost in costs), Decimal()))


def _claims(link: HistoryEntry, effect: Effect) -> dict[str, Any]:
    run = (link.detail or {}).get("run") or effect.run or {}
    return run if run.get("id") == link.run_id else {}


def _asked(tx: Transaction, effect: Effect, link: HistoryEntry) -> Any:
    """The payload that the run itself gave. A repeat is stored as its differences from the caller's."""
    if effect.erased:
        return None
    entries = history.read(tx, effect.id) if effect.revision > 1 else []
    replaced = [e.detail or {} for e in entries if e.id > link.id and e.event == "replaced"]
    if replaced:
        standing = replaced[0].get("previous_payload")
    else:
        standing = jobs.recorded_payload(tx, effect.id) if entries else None
    differs = (link.detail or {}).get("differs") or {}
    asked = (standing or effect.payload) | differs
    return {
        name: value for name, value in asked.items() if value is not None or name not in differs
    }


def _step(
    tx: Transaction, effect: Effect, link: HistoryEntry, claims: dict[str, Any]
) -> dict[str, Any]:
    verdict, approvals = effect.verdict, effect.approvals or []
    policy = verdict and {
        "decision": verdict["decision"],
        "rule": verdict["rule"],
        "catalog_version": effect.catalog_version,
        "facts": effect.facts,
        "budgets": verdict.get("budgets", []),
    }
    approval = None
    if approvals:
        last = approvals[-1]
        approval = {"approved_by": last["by"], "approved_at": last["at"], "approvals": approvals}
    return {
        "id": effect.id,
        "state": effect.state,
        "reason": effect.reason,
        "decision": {
            "action": effect.kind,
            "outcome": "created" if link.event == "recorded" else link.event,
            "step": claims.get("step"),
            "payload": effect.payload,
            "asked": _asked(tx, effect, link),
            "recommendations": claims.get("recommendations") or [],
            "recorded_by": link.actor,
            "recorded_at": link.at,
        },
        "policy_applied": policy,
        "approval": approval,
        "execution": {
            "idempotency_key": effect.idempotency_key,
            "provider_key": effect.provider_key,
            "provider_reference": _reference(effect),
            "attempts": effect.attempt,
            "result": effect.result,
            "finished_at": effect.finished_at,
        },
    }


def _reference(effect: Effect) -> Any:
    """The provider's own id for what it did: `reference` in the result, else what most call it."""
    if effect.reference:
        return effect.reference
    for found in (effect.result, (effect.reply or {}).get("body")):
        for name in ("reference", "id", "sid", "message_id"):
            if isinstance(found, dict) and name in found:
                return found[name]
    return None
