"""The archive's files: write one safely, read it back, and erase what it holds.

A file is written under a name that ends in `.partial`, and is renamed once the database has committed its
digest. So after a crash, a partial file either has that digest and is whole, or is of no use.
"""

import gzip
import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from oncebox.errors import OnceboxError
from oncebox.shared.database import Database
from oncebox.shared.jsontext import dumps, encode, loads_exact
from oncebox.shared.transactions import Transaction, guard_order, id_array
from oncebox_core import catalog, failover
from oncebox_core.effects.history import KEEP_THEIR_REASON
from oncebox_core.effects.jobs import ERASED_REASON
from oncebox_core.interventions import Order

ARCHIVER = "oncebox:archive"
_LOCK = (0x6F627805, 0)
_LONGEST_WAIT_SECONDS = 3600  # `audit verify` holds the lock for as long as it reads.


class ArchiveError(OnceboxError):
    """A file cannot be written or read, or is not what was written."""


class ArchiveFile(Struct, frozen=True):
    number: int
    folder: str
    name: str
    digest: str
    first_row: int


class Line(Struct, frozen=True):
    """What is needed of a line without reading all of it."""

    type: str
    id: int = 0
    kind: str = ""
    tenant: str = ""
    idempotency_key: str = ""
    follows_key: str | None = None
    finished_at: datetime | None = None
    erased: bool = True


outline = msgspec.json.Decoder(Line).decode
_FILES = "SELECT number, folder, name, encode(digest, 'hex') AS digest, first_row FROM oncebox.archive_file"


def lock(tx: Transaction, *, shared: bool = False) -> None:
    """One transaction at a time changes the files. A reader shares the lock."""
    tx.allow(_LONGEST_WAIT_SECONDS)
    tx.values(f"SELECT pg_advisory_xact_lock{'_shared' * shared}{_LOCK}::text")


def listed(tx: Transaction) -> list[ArchiveFile]:
    return tx.objects(ArchiveFile, f"{_FILES} ORDER BY first_row, number")


def _prefix(tx: Transaction) -> str:
    """Several databases may share a folder, and must leave each other's files alone."""
    return hashlib.sha256(failover.database_name(tx).encode()).hexdigest()[:8]


def strangers(tx: Transaction, folders: Iterable[Path]) -> list[Path]:
    """The files that are named as this database's, and that it does not know."""
    known, pattern = {each.name for each in listed(tx)}, f"{_prefix(tx)}-*.jsonl.gz"
    return sorted(path for each in folders for path in each.glob(pattern) if path.name not in known)


@contextmanager
def _explained(doing: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArchiveError(
            f"Cannot {doing} {folder}: {error.strerror}. Nothing has left the database that is not in a "
            "whole file. Mend that, and run this again."
        ) from None


def _digest(path: Path) -> str | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    with _explained("write to", folder):
        folder.mkdir(parents=True, exist_ok=True)
        _sync(folder.parent)


def find(file: ArchiveFile, moved_to: Path | None) -> Path:
    """The path of a file that is exactly as it was written. It is looked for in `moved_to` first."""
    paths = [folder / file.name for folder in filter(None, (moved_to, Path(file.folder)))]
    for path in paths:
        with _explained("read", path):
            for each in (path, _partial(path)):
                if _digest(each) == file.digest:
                    return each
            if path.exists():
                raise ArchiveError(
                    f"The archive's file {path} is altered. Restore it from a backup."
                )
    raise ArchiveError(
        f"The archive's file {paths[0]} is missing. If the folder is elsewhere now, name it with --archive."
    )


def read(path: Path) -> Iterator[bytes]:
    with _explained("read", path), gzip.open(path) as file:
        yield from (line.rstrip(b"\n") for line in file)


def _write(path: Path, lines: Iterable[bytes]) -> tuple[str, dict[str, datetime]]:
    """Returns the file's digest, and for each kind when its oldest effect ended that is not erased."""
    unerased: dict[str, datetime] = {}
    with _explained("write to", path.parent):
        try:
            # The file holds payloads, so others than its owner and group may not read it.
            with open(_partial(path), "wb", opener=lambda at, how: os.open(at, how, 0o640)) as raw:
                with gzip.GzipFile("", "wb", 6, raw, mtime=0) as file:
                    for line in lines:
                        file.write(line + b"\n")
                        if not (own := outline(line)).erased and (ended := own.finished_at):
                            unerased[own.kind] = min(ended, unerased.get(own.kind, ended))
                raw.flush()
                os.fsync(raw.fileno())
            _sync(path.parent)
        except BaseException:
            with suppress(OSError):
                _partial(path).unlink()
            raise
        return _digest(_partial(path)) or "", unerased


def _note(tx: Transaction, digest: str, event: str, actor: str, reason: str) -> None:
    """This puts the file's digest under the history's seals."""
    tx.values(
        """INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason, payload_digest)
           VALUES (0, 0, 0, :event, :actor, :reason, decode(:digest, 'hex'))""",
        event=event,
        actor=actor,
        reason=reason,
        digest=digest,
    )


def how_it_was_written(tx: Transaction) -> dict[str, str]:
    """For each digest that a file has had: `archived`, or `erased` if an erasure made it."""
    sql = """SELECT coalesce(json_object_agg(encode(payload_digest, 'hex'), event), '{}')::text
             FROM oncebox.history WHERE effect_id = 0"""
    return tx.decoded(dict[str, str], sql)


def add(tx: Transaction, folder: Path, lines: Iterable[bytes], first_row: int) -> int:
    """Write a new file, and return its number. After the commit, `tidy` gives it its name."""
    # A database that was restored hands out its numbers again, so the name does not rest on those.
    name = f"{_prefix(tx)}-{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}.jsonl.gz"
    digest, unerased = _write(folder / name, lines)
    _note(tx, digest, "archived", ARCHIVER, f"Wrote {name}.")
    number: int = tx.value(
        """INSERT INTO oncebox.archive_file (folder, name, digest, first_row, unerased)
           VALUES (:folder, :name, decode(:digest, 'hex'), :first_row, CAST(:unerased AS jsonb))
           RETURNING number""",
        folder=str(folder),
        name=name,
        digest=digest,
        first_row=first_row,
        unerased=dumps(unerased),
    )
    return number


def tidy(tx: Transaction, folder: Path) -> None:
    """Rename each partial file that was committed, and delete the others."""
    lock(tx)
    with _explained("write to", folder):
        for path in sorted(folder.glob("*.jsonl.gz.partial")):
            file = tx.object(ArchiveFile, f"{_FILES} WHERE name = :name", name=path.stem)
            if file and file.digest == _digest(path):
                path.replace(folder / file.name)
                _sync(folder)
            elif file or path.name.startswith(_prefix(tx)):
                path.unlink()


_ORDER = "INSERT INTO oncebox.archive_erasure (file, effect_id, tenant, actor, reason)"
_RESTORED = "SELECT (digests -> 'archive')::integer AS file, id FROM oncebox.intent WHERE digests ? 'archive'"


def order_erasure(tx: Transaction, effect_ids: list[int], order: Order) -> None:
    """These effects have been restored, if they were archived."""
    tx.values(
        f"""WITH own AS ({_RESTORED} AND id = ANY (CAST(:ids AS bigint[]))),
            ordered AS ({_ORDER} SELECT *, NULL, :actor, :reason FROM own),
            told AS (UPDATE oncebox.effect SET reason = {ERASED_REASON} WHERE id IN (SELECT id FROM own))
            INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason)
            SELECT id, 1, 0, 'erased', :actor, :reason FROM own""",
        ids=id_array(effect_ids),
        actor=order.actor,
        reason=order.says("Erased"),
    )


_OF_TENANT = f"""{_RESTORED} AND tenant = :tenant AND tenant <> ''
    UNION ALL SELECT file, id FROM oncebox.archived_effect
    WHERE shape IN (SELECT id FROM oncebox.archived_shape WHERE tenant = :tenant)"""


def count_of_tenant(tx: Transaction, tenant: str) -> int:
    """How many of the tenant's effects the files have, erased or not."""
    lock(tx, shared=True)
    return int(tx.value(f"SELECT count(*) FROM ({_OF_TENANT}) own", tenant=tenant))


def order_tenants_erasure(tx: Transaction, tenant: str, order: Order) -> None:
    lock(tx)  # A file that is being written may have some of the tenant's effects.
    tx.values(
        f"{_ORDER} SELECT file, NULL, :tenant, :actor, :reason FROM ({_OF_TENANT}) own GROUP BY file",
        tenant=tenant,
        actor=order.actor,
        reason=order.says("Erased"),
    )


def erase_due(database: Database, moved_to: Path | None = None, *, by_age: bool = False) -> int:
    """Carry out the erasures that were ordered and, with `by_age`, those of `keep_for`.

    Returns how many files it rewrote. One that cannot be rewritten holds up no other, and stays due.
    """
    kinds, now = database.run(catalog.newest_kinds) if by_age else {}, datetime.now(UTC)
    ended_before = {
        name: now - timedelta(seconds=kind.keep_for)
        for name, kind in kinds.items()
        if kind.keep_for
    }
    count, failures = 0, []
    for number in database.run(_due, ended_before):
        try:
            path = database.run(_erase_in, number, moved_to, ended_before)
            database.run(tidy, path.parent)
            count += 1
        except ArchiveError as error:
            failures.append(error)
    if failures:
        raise ArchiveError(
            f"{len(failures)} of the archive's files still hold what is to be erased. The next "
            f"`oncebox archive` that can reach them erases it. {failures[0]}"
        )
    return count


def count_unerased(tx: Transaction) -> int:
    """How many files still hold something that a person has erased."""
    return int(tx.value("SELECT count(DISTINCT file) FROM oncebox.archive_erasure"))


def _due(tx: Transaction, ended_before: dict[str, datetime]) -> list[int]:
    return tx.values(
        """SELECT file FROM oncebox.archive_erasure UNION
           SELECT number FROM oncebox.archive_file, jsonb_each_text(CAST(:limits AS jsonb)) kept
           WHERE (unerased ->> kept.key)::timestamptz < kept.value::timestamptz ORDER BY 1""",
        limits=dumps(ended_before),
    )


class _Erasure(Struct, frozen=True):
    effect_id: int | None
    tenant: str | None
    actor: str
    reason: str


def _erase_in(
    tx: Transaction, number: int, moved_to: Path | None, ended_before: dict[str, datetime]
) -> Path:
    lock(tx)
    guard_order(tx)
    (file,) = tx.objects(ArchiveFile, f"{_FILES} WHERE number = :number", number=number)
    tidy(tx, folder := find(file, moved_to).parent)
    sql = "DELETE FROM oncebox.archive_erasure e WHERE file = :number RETURNING to_json(e)::text"
    orders = [msgspec.json.decode(each, type=_Erasure) for each in tx.values(sql, number=number)]
    ids, tenants = {each.effect_id for each in orders}, {each.tenant for each in orders}
    path = folder / file.name
    # Notifications and reversals quote their effect, and are always in its file.
    keys = {own.idempotency_key for own in map(outline, read(path)) if own.id in ids}

    def is_due(own: Line) -> bool:
        limit = ended_before.get(own.kind)
        is_old = bool(limit and own.finished_at and own.finished_at < limit)
        return is_old or own.id in ids or own.tenant in tenants or own.follows_key in keys

    lines = (
        _erased(line) if (own := outline(line)).type == "effect" and is_due(own) else line
        for line in read(path)
    )
    digest, unerased = _write(path, lines)
    for each in orders or [_Erasure(None, None, ARCHIVER, "Erased, since `keep_for` has passed.")]:
        whose = f" for effect {each.effect_id}" if each.effect_id else ""
        whose += f" for the tenant {each.tenant}" if each.tenant else ""
        _note(tx, digest, "erased", each.actor, f"{each.reason} It rewrote {file.name}{whose}.")
    tx.values(
        """UPDATE oncebox.archive_file
           SET digest = decode(:digest, 'hex'), unerased = CAST(:unerased AS jsonb) WHERE number = :number""",
        digest=digest,
        unerased=dumps(unerased),
        number=number,
    )
    return path


_OUTLAST_ERASURE = """type id kind tenant idempotency_key event_key follows_key state created_at finished_at
    recorded_by revision attempt generation approvals followed_by reversed_by""".split()  # noqa: SIM905


def _erased(line: bytes) -> bytes:
    effect: dict[str, Any] = loads_exact(line)
    run = {
        name: value for name, value in (effect["run"] or {}).items() if name != "recommendations"
    }
    history = [
        row | {"detail": None} | ({} if row["event"] in KEEP_THEIR_REASON else {"reason": None})
        for row in effect["history"]
    ]
    kept = {name: effect[name] for name in _OUTLAST_ERASURE}
    return encode(kept | {"erased": True, "run": run or None, "history": history})
