"""A process's part in noticing a failover: its heartbeat, its recent claims and its last commit."""

import asyncio
import fcntl
import math
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import msgspec

from oncebox.shared.database import DATABASE_ERRORS, Database
from oncebox.shared.jsontext import encode
from oncebox_core import failover
from oncebox_core.effects.moves import Started
from oncebox_dispatcher.polling import logging_errors
from oncebox_dispatcher.senders.base import Attempt
from oncebox_dispatcher.telemetry import log

_SECONDS, _JOINING_SECONDS = 0.9, 0.1


class ClaimLog:
    def __init__(self, name: str, state_folder: Path | None = None) -> None:
        self.file = CommitFile(state_folder)
        self.last = failover.LastCommits(name)
        self.last_at: datetime | None = None
        self._begun = 0
        self._fresh_until = -math.inf
        self._is_known = False
        # A flood of calls that are safe to repeat must not push out those that are not.
        self._claims = {True: _Claims(), False: _Claims()}
        self._peers: dict[str, int] = {}
        self._peers_dropped_upto = -1

    @property
    def has_lapsed(self) -> bool:
        """Whether the last heartbeat is so old that peers may no longer count this dispatcher as alive."""
        return time.monotonic() > self._fresh_until

    @property
    def is_known_to_peers(self) -> bool:
        """Whether peers know of this dispatcher, so that they would notice if a failover lost its claims."""
        return self._is_known and not self.has_lapsed

    def begin_beat(self) -> int:
        self._begun += 1
        return self._begun

    def note_beat(
        self, written: failover.WrittenHeartbeat, began: float, *, was_forgotten: bool
    ) -> None:
        self.last = (
            failover.LastCommits(self.last.name, self._begun)
            if was_forgotten
            else replace(self.last, beat=self._begun)
        )
        self._is_known = written.is_known or self.is_known_to_peers
        self.last_at, self._fresh_until = written.at, began + failover.LIVE_SECONDS
        self.write_down()
        self._peers |= dict.fromkeys(written.peers, self._begun)
        while len(self._peers) > _MOST_PEERS:
            self._peers_dropped_upto = self._peers.pop(
                min(self._peers, key=self._peers.__getitem__)
            )

    def note_claim(self, started: list[Started], attempts: list[Attempt]) -> None:
        """Remember a claim that has committed. Its `attempts` are all of one kind."""
        first = attempts[0]
        self.last = replace(self.last, effect=first.job.id, attempt=first.number)
        self.write_down()
        if first.kind.can_happen_twice:
            by_id = {each.id: each for each in started}
            calls = [_remembered(each, by_id[each.job.id]) for each in attempts]
            claim = failover.RememberedClaim(
                first.job.kind, first.job.id, first.number, msgspec.Raw(encode(calls))
            )
            is_safe = first.kind.replays_alike and not any(
                failover.may_change_key(each.job, each.kind) for each in attempts
            )
            self._claims[is_safe].add(self._begun, len(calls), claim)

    def write_down(self, *, has_stopped: bool = False) -> None:
        if self.last_at:
            self.file.write(failover.CommitRecord(self.last, self.last_at, has_stopped))

    def recall(self, beat: int) -> failover.RecentClaims:
        """The claims and peers that this process has noted since the heartbeat with this number."""
        claims = [
            claim
            for each in self._claims.values()
            for after, _, claim in each.kept
            if after >= beat
        ]
        dropped_upto = max(
            self._peers_dropped_upto, *(each.dropped_upto for each in self._claims.values())
        )
        return failover.RecentClaims(
            claims, [name for name, seen in self._peers.items() if seen > beat], dropped_upto < beat
        )


class Heartbeat:
    """`forgotten` is called when the database turns out to lack something that this process committed."""

    def __init__(
        self,
        claim_log: ClaimLog,
        lease_seconds: float,
        database: Database,
        forgotten: Callable[[], None],
        *,
        goes_on_regardless: bool,
    ) -> None:
        self._claim_log, self._lease_seconds = claim_log, lease_seconds
        self._database, self._forgotten = database, forgotten
        self._goes_on_regardless = goes_on_regardless
        self._is_holding = False

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS if self._claim_log.is_known_to_peers else _JOINING_SECONDS)
            with logging_errors("heartbeat"):
                await self.beat()

    async def beat(self) -> None:
        claim_log = self._claim_log
        await claim_log.file.take_over(self._database, claim_log.last.name, self._lease_seconds)
        began = time.monotonic()
        request = failover.HeartbeatRequest(
            claim_log.last,
            claim_log.last_at,
            claim_log.begin_beat(),
            claim_log.has_lapsed,
            self._lease_seconds,
            claim_log.recall,
            self._goes_on_regardless,
        )
        reply = await self._database.run_async(failover.heartbeat, request)
        claim_log.note_beat(reply.written, began, was_forgotten=reply.was_forgotten)
        if reply.was_forgotten:
            log.error("the database lacks this dispatcher's last commit")
            self._forgotten()
        if reply.is_holding and not self._is_holding:
            log.error("kinds hold, since the database may have lost sends; run `oncebox recover`")
        elif self._is_holding and not reply.is_holding:
            log.info("kinds no longer hold")
        self._is_holding = reply.is_holding

    async def retire(self) -> None:
        """Send a last heartbeat, which reports any lost claims before this process forgets them.

        A process that has claimed waits until its peers know of it, so that they would notice a loss.
        """
        claim_log, deadline = self._claim_log, time.monotonic() + failover.LIVE_SECONDS
        with suppress(*DATABASE_ERRORS):
            await self.beat()
            while (
                claim_log.last.effect
                and not claim_log.is_known_to_peers
                and time.monotonic() < deadline
            ):
                await asyncio.sleep(_JOINING_SECONDS)
                await self.beat()
            await self._database.run_async(failover.retire, claim_log.last.name)
            claim_log.write_down(has_stopped=True)


MOST_CALLS = 100_000
_MOST_PEERS = 10_000


class _Claims:
    """The newest claims, each with its number of calls and the heartbeat that it followed."""

    def __init__(self) -> None:
        self.kept: deque[tuple[int, int, failover.RememberedClaim]] = deque()
        self.dropped_upto = -1
        self._calls = 0

    def add(self, beat: int, calls: int, claim: failover.RememberedClaim) -> None:
        self.kept.append((beat, calls, claim))
        self._calls += calls
        while self._calls > MOST_CALLS:
            self.dropped_upto, dropped, _ = self.kept.popleft()
            self._calls -= dropped


def _remembered(attempt: Attempt, started: Started) -> tuple[object, ...]:
    """One call, as `RememberedClaim` describes it."""
    job = attempt.job
    call = job.key, job.tenant, job.generation, started.catalog_version, started.account
    may_change_key = failover.may_change_key(job, attempt.kind)
    if not (may_change_key or job.is_from_a_model):
        return call
    return *call, job.event_key, job.payload_digest, may_change_key, job.is_from_a_model


# Keep each dispatcher's last commit in a file, where no restore of the database can take it back. A
# dispatcher locks its own file for as long as it lives. The next one to start reads those that are free.
# Every write has this length, so that one call replaces the whole file.
_FILE_BYTES = 512


class CommitFile:
    """Without a `folder`, nothing is kept."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
        self._replaced: list[Path] = []

    async def take_over(self, database: Database, name: str, lease_seconds: float) -> None:
        """Check, once, that the database has the last commits of the dispatchers that ran here before."""
        if self._folder is None or self._file:
            return
        folder = self._folder / await database.run_async(failover.database_name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "lock").open("ab") as turn, ExitStack() as files:
                await asyncio.to_thread(fcntl.flock, turn, fcntl.LOCK_EX)
                records = {path: _read(files, path) for path in folder.glob("*.json")}
                left = {path: record for path, record in records.items() if record}
                await database.run_async(failover.take_over, list(left.values()), lease_seconds)
                self._file = (folder / f"{name.replace('/', '-')}.json").open("wb", buffering=0)
                fcntl.flock(self._file, fcntl.LOCK_EX)
                self._replaced = list(left)
        except OSError as error:
            self._folder = None
            log.error(
                "a restore could go unnoticed; set ONCEBOX_STATE_DIR to a lasting folder",
                error=f"{error.filename}: {error.strerror}",
            )

    def write(self, record: failover.CommitRecord) -> None:
        """Save the last commit. It implies those of earlier dispatchers, so their files are then deleted."""
        if self._file is None:
            return
        with suppress(OSError):
            os.pwrite(self._file.fileno(), msgspec.json.encode(record).ljust(_FILE_BYTES), 0)
            if record.has_stopped or self._replaced:
                os.fsync(self._file.fileno())
            while self._replaced:
                self._replaced.pop().unlink(missing_ok=True)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _read(files: ExitStack, path: Path) -> failover.CommitRecord | None:
    """Returns None for the file of a dispatcher that is alive, or that never committed."""
    with suppress(BlockingIOError, FileNotFoundError, msgspec.DecodeError):
        file = files.enter_context(path.open("rb"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return msgspec.json.decode(file.read(), type=failover.CommitRecord)
    return None
