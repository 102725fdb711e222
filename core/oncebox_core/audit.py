"""The audit: a hash chain over the history, and the trace of a run."""

import hashlib
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from datetime import datetime
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from oncebox.errors import InvalidInput, NotFound
from oncebox.shared.database import Database
from oncebox.shared.jsontext import dumps, loads_exact
from oncebox.shared.limits import MAX_ID, checked_name
from oncebox.shared.models import Effect, HistoryEntry
from oncebox.shared.tenants import the_tenant
from oncebox.shared.transactions import Transaction, id_array
from oncebox_core import archive_files
from oncebox_core.access import Caller
from oncebox_core.effects import history, jobs, search
from oncebox_core.effects.history import KEPT_REASON, MAX_TRACE_ROWS, STANDING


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


def verify(
    tx: Transaction, kept_head: str | None = None, archive: Path | None = None
) -> Verification:
    """Check the chain. `kept_head` is a head saved elsewhere, which exposes a shortened or rebuilt chain.

    `archive` is where the archive's files are, if that is not where they were written.
    """
    kept_number, _, kept_hash = (kept_head or "0:").strip().partition(":")
    if not kept_number.isdecimal():
        raise InvalidInput("A head looks like 12:9f86d081..., as `oncebox audit head` prints it.")
    archive_files.lock(tx, shared=True)
    last, rows = Head(), 0
    try:
        for stored, count in _checked_seals(tx, _ArchiveReader(tx, archive)):
            if stored.number == int(kept_number) and stored.hash != kept_hash:
                raise _Fault(f"Seal {stored.number} is not the head that you kept.")
            last, rows = stored, rows + count
        if last.number < int(kept_number):
            raise _Fault(f"Seals {last.number + 1} to {kept_number} are missing.")
        _require_payload(
            tx.value(
                """SELECT min(e.id) FROM oncebox.effect_detail e, LATERAL (
                       SELECT payload_digest FROM oncebox.history
                       WHERE effect_id = e.id AND payload_digest IS NOT NULL ORDER BY id DESC LIMIT 1) h
                   WHERE oncebox.digest(e.payload) <> h.payload_digest"""
            )
        )
    except (_Fault, archive_files.ArchiveError) as fault:
        return Verification(last, rows, str(fault))
    return Verification(last, rows, None)


class _Fault(Exception):
    pass


def _require_payload(altered: int | None) -> None:
    if altered:
        raise _Fault(f"The payload of effect {altered} is not the one that its history names.")


class _Row(Struct, frozen=True):
    """An archived history row, with its entry as worked out from the file."""

    id: int
    effect_id: int
    entry: str
    is_erased: bool


class _MovedEntries(Struct, frozen=True, tag_field="type", tag="seal"):
    """A seal, with those of its entries whose rows are in the same file."""

    number: int
    upto: int
    hash: str
    entries: str


class _ArchiveReader:
    """Reads the files in the order of their rows, and keeps only what no seal has asked for yet."""

    def __init__(self, tx: Transaction, moved_to: Path | None) -> None:
        self.rows: dict[int, _Row] = {}
        self.seals: dict[int, list[_MovedEntries]] = defaultdict(list)
        self._tx, self._moved_to = tx, moved_to
        self._unread = deque(archive_files.listed(tx))
        self._written = archive_files.how_it_was_written(tx)
        folders = {moved_to} if moved_to else {Path(each.folder) for each in self._unread}
        for path in archive_files.strangers(tx, folders):
            raise _Fault(
                f"The database does not know the file {path}. If the database was restored to a time "
                "before that was written, move the file elsewhere."
            )

    def read_next(self, upto: int = MAX_ID) -> bool:
        """Returns False if no further file has rows up to this one."""
        if not (self._unread and self._unread[0].first_row <= upto):
            return False
        file = self._unread.popleft()
        if file.digest not in self._written:
            raise _Fault(f"The archive's file {file.name} is not one that the history names.")
        lines = archive_files.read(archive_files.find(file, self._moved_to))
        while part := list(islice(lines, 200)):
            for line in part:
                if archive_files.outline(line).type == "seal":
                    seal = msgspec.json.decode(line, type=_MovedEntries)
                    self.seals[seal.number].append(seal)
            given = {
                "lines": f"[{b','.join(part).decode()}]",
                "was_rewritten": self._written[file.digest] == "erased",
            }
            self.rows |= {row.id: row for row in self._tx.objects(_Row, _ARCHIVED_ROWS, **given)}
            _require_payload(self._tx.value(_ALTERED_IN_ARCHIVE, lines=given["lines"]))
        return True


def _checked_seals(tx: Transaction, archive: _ArchiveReader) -> Iterator[tuple[Head, int]]:
    """Each seal that is intact, with its number of rows. Its parts may be in the database and in files."""
    last, heads = Head(), {each.number: each for each in chain(tx)}
    while True:
        number = last.number + 1
        while not (number in heads or number in archive.seals) and archive.read_next():
            pass
        if not (stored := heads.pop(number, None)):
            if number not in archive.seals:
                break
            moved = archive.seals[number][0]
            stored = Head(number, moved.upto, moved.hash)
        while archive.read_next(stored.upto):
            pass
        own = tx.value("SELECT entries FROM oncebox.seal WHERE number = :n", n=number) or b""
        parts = [
            bytes(own),
            *(bytes.fromhex(each.entries) for each in archive.seals.pop(number, ())),
        ]
        sealed = dict(sorted(_by_id(b"".join(parts)).items()))
        if stored != last.next(stored.upto, b"".join(sealed.values())):
            raise _Fault(f"Seal {number} is altered or missing.")
        current = _by_id(entries_between(tx, last.upto, stored.upto, BLOCK_ROWS + 1))
        archived = {row: archive.rows.pop(row) for row in sealed if row in archive.rows}
        _compare(tx, sealed, current, archived)
        yield (last := stored), len(sealed)
    if heads or archive.seals:
        raise _Fault(f"Seal {last.number + 1} is altered or missing.")
    for row in archive.rows.values():
        raise _Fault(
            f"History row {row.id}, of effect {row.effect_id}, was slipped in after sealing."
        )


def _compare(
    tx: Transaction, sealed: dict[int, bytes], current: dict[int, bytes], archived: dict[int, _Row]
) -> None:
    current = {row: bytes.fromhex(each.entry) for row, each in archived.items()} | current
    if sealed == current:
        return
    erased = {*erased_rows(tx, min(sealed), max(sealed))}
    erased |= {row for row, each in archived.items() if each.is_erased}
    for row in sorted(sealed.keys() | current.keys()):
        # Of an erased row, only the id and the digest of what is kept for ever can still be compared.
        length = 24 if row in erased else ENTRY_BYTES
        if row not in current:
            raise _Fault(f"History row {row} is missing.")
        if sealed.get(row, b"")[:length] != current[row][:length]:
            sql = "SELECT effect_id FROM oncebox.history WHERE id = :id"
            effect = archived[row].effect_id if row in archived else tx.value(sql, id=row)
            how = "is altered" if row in sealed else "was slipped in after sealing"
            raise _Fault(f"History row {row}, of effect {effect}, {how}.")


def take_entries(tx: Transaction, rows: list[int]) -> Iterator[_MovedEntries]:
    """Take the entries of these history rows out of their seals, for the file that gets the rows."""
    numbers = tx.values(
        """SELECT DISTINCT (SELECT number FROM oncebox.seal WHERE upto >= id ORDER BY upto LIMIT 1)
           FROM unnest(CAST(:rows AS bigint[])) id ORDER BY 1""",
        rows=id_array(rows),
    )
    leaving = set(rows)
    for start in range(0, len(numbers), 50):
        rests = {}
        for seal in tx.objects(
            _MovedEntries,
            """SELECT number, upto, encode(hash, 'hex') AS hash, encode(entries, 'hex') AS entries
               FROM oncebox.seal WHERE number = ANY (CAST(:numbers AS bigint[]))""",
            numbers=id_array(numbers[start : start + 50]),
        ):
            entries = _by_id(bytes.fromhex(seal.entries))
            taken = b"".join(entries.pop(row) for row in list(entries) if row in leaving)
            rests[seal.number] = b"".join(entries.values()).hex()
            yield msgspec.structs.replace(seal, entries=taken.hex())
        tx.values(
            """UPDATE oncebox.seal SET entries = decode(rest.value, 'hex')
               FROM jsonb_each_text(CAST(:rests AS jsonb)) rest WHERE number = rest.key::bigint""",
            rests=dumps(rests),
        )
    # The newest stays even if it is empty, since the next is made of it.
    tx.values(
        """DELETE FROM oncebox.seal WHERE number = ANY (CAST(:numbers AS bigint[])) AND entries = ''
             AND number < (SELECT max(number) FROM oncebox.seal)""",
        numbers=id_array(numbers),
    )


BLOCK_ROWS = 5000
ENTRY_BYTES = 40
_LOCK = (0x6F627802, 0)
# This is the stored format. Changing it would break every chain.
_ENTRY_FORMAT = f"""
    int8send(h.id)
    || substr(oncebox.digest(jsonb_build_array(
           h.effect_id, (extract(epoch FROM h.at) * 1000000)::bigint, h.revision, h.attempt, h.event,
           h.state, h.actor, h.run_id, encode(h.payload_digest, 'hex'),
           CASE WHEN {KEPT_REASON} THEN h.reason END,
           CASE WHEN h.event = 'recorded' THEN {{identity}} END)), 1, 16)
    || substr(CASE WHEN h.reason IS NULL AND h.detail IS NULL THEN (SELECT oncebox.digest('[null, null]'))
                   ELSE oncebox.digest(jsonb_build_array(h.reason, h.detail)) END, 1, 16)"""


_ENTRY = _ENTRY_FORMAT.format(
    identity="(SELECT jsonb_build_array(kind, idempotency_key) FROM oncebox.intent WHERE id = h.effect_id)"
)
_ARCHIVED = """jsonb_array_elements(CAST(:lines AS jsonb)) line,
    jsonb_populate_recordset(NULL::oncebox.history, line -> 'history') h"""
_ARCHIVED_ENTRY = _ENTRY_FORMAT.format(
    identity="jsonb_build_array(line -> 'kind', line -> 'idempotency_key')"
)
_ARCHIVED_ROWS = f"""SELECT h.id, h.effect_id, encode({_ARCHIVED_ENTRY}, 'hex') AS entry,
        h.detail IS NULL AND (h.reason IS NULL OR {KEPT_REASON}) AND (line -> 'erased')::boolean
            AND (:was_rewritten OR line -> 'history' @> '[{{"event": "erased"}}]') AS is_erased
    FROM {_ARCHIVED}"""
_ALTERED_IN_ARCHIVE = f"""SELECT min(effect_id) FROM (
        SELECT DISTINCT ON (h.effect_id) h.effect_id, h.payload_digest,
               coalesce(nullif(line -> 'correction', 'null'), nullif(line -> 'payload', 'null')) AS payload
        FROM {_ARCHIVED} WHERE h.payload_digest IS NOT NULL ORDER BY h.effect_id, h.id DESC) latest
    WHERE oncebox.digest(payload) <> payload_digest"""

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
            f"Nothing is recorded for the run {run_id}. Check its id, and its tenant if it has one. "
            "An old run may have been archived."
        )
    first_links: dict[int, HistoryEntry] = {}
    for link in links:
        first_links.setdefault(link.effect_id, link)
    stops = {id_: _stop(tx, first_links[id_], caller) for id_ in effects}
    claims = {id_: _claims(first_links[id_], each, stops[id_]) for id_, each in effects.items()}
    said = [*claims.values(), *(note.note for note in notes)]
    whole = tx.object(RunTotals, _RUNS_TOTALS, **run) if is_whole else None
    totals = whole or _totals(claims.values(), notes)
    return {
        "run_id": run["run_id"],
        "workflow": totals.workflow,
        "tools_used": list(dict.fromkeys(t for each in said for t in each.get("tools_used") or [])),
        "cost": totals.cost,
        "notes": [{"at": note.at, "by": note.actor, **note.note} for note in notes],
        "effects": [
            _step(tx, each, first_links[id_], claims[id_], stops[id_])
            for id_, each in effects.items()
        ],
    }


def _totals(claims: Collection[dict[str, Any]], notes: list[RunNote]) -> RunTotals:
    """The same totals as `STANDING` gives in SQL, but over only these claims and notes."""
    said = [*claims, *(note.note for note in notes)]
    costs = [max((each.get("cost") or 0 for each in claims), default=0)]
    costs += [note.note.get("cost") or 0 for note in notes]
    workflow = next((each["workflow"] for each in said if each.get("workflow")), None)
    return RunTotals(workflow, sum((Decimal(str(cost)) for cost in costs), Decimal()))


class _Stop(Struct, frozen=True):
    kind: str | None = None
    run: dict[str, Any] | None = None
    payload: dict[str, Any] | None = None


def _stop(tx: Transaction, link: HistoryEntry, caller: Caller | None) -> _Stop | None:
    """A stopped call keeps its words in a row of its own, since its twin may be another event's."""
    if link.event != "conflict":
        return None
    sql = "SELECT kind, run, payload FROM oncebox.stopped_call WHERE id = :id"
    stop = tx.object(_Stop, sql, id=link.id)
    if stop and (not caller or caller.sees(stop.kind or "")):
        return stop
    return _Stop() if "stopped" in (link.detail or {}) else None


def _claims(link: HistoryEntry, effect: Effect, stop: _Stop | None) -> dict[str, Any]:
    run = (stop and stop.run) or (link.detail or {}).get("run") or effect.run or {}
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
    tx: Transaction, effect: Effect, link: HistoryEntry, claims: dict[str, Any], stop: _Stop | None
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
            "asked": stop.payload if stop else _asked(tx, effect, link),
            "stopped": stop and stop.kind,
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
