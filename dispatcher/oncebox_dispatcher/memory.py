"""What a dispatcher remembers, so that it can say what a database that went back in time has lost."""

import math
import time
from collections import deque
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import msgspec

from oncebox._jsontext import encode
from oncebox_core.operations.rewinding import LastWord, Recollection, may_change_key
from oncebox_core.store.effects.moves import Started
from oncebox_core.store.rewinds.lost_claims import RememberedClaim
from oncebox_core.store.rewinds.witnesses import LIVE_SECONDS, Beaten, LastCommits
from oncebox_dispatcher.attempt import Attempt
from oncebox_dispatcher.last_commits import CommitFile

MOST_CALLS = 100_000
_MOST_PEERS = 10_000


class _Claims:
    """The newest claims, each with its number of calls and the heartbeat that it followed."""

    def __init__(self) -> None:
        self.kept: deque[tuple[int, int, RememberedClaim]] = deque()
        self.dropped_upto = -1
        self._calls = 0

    def add(self, beat: int, calls: int, claim: RememberedClaim) -> None:
        self.kept.append((beat, calls, claim))
        self._calls += calls
        while self._calls > MOST_CALLS:
            self.dropped_upto, dropped, _ = self.kept.popleft()
            self._calls -= dropped


class Memory:
    def __init__(self, name: str, state_folder: Path | None = None) -> None:
        self.file = CommitFile(state_folder)
        self.last = LastCommits(name)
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
        """Others may have stopped counting this dispatcher as alive."""
        return time.monotonic() > self._fresh_until

    @property
    def would_be_missed(self) -> bool:
        """Whether no replica could lack this dispatcher's claims without someone noticing."""
        return self._is_known and not self.has_lapsed

    def begin_beat(self) -> int:
        self._begun += 1
        return self._begun

    def note_beat(self, beaten: Beaten, began: float, *, was_forgotten: bool) -> None:
        self.last = (
            LastCommits(self.last.name, self._begun)
            if was_forgotten
            else replace(self.last, beat=self._begun)
        )
        self._is_known = beaten.is_known or self.would_be_missed
        self.last_at, self._fresh_until = beaten.at, began + LIVE_SECONDS
        self.write_down()
        self._peers |= dict.fromkeys(beaten.peers, self._begun)
        while len(self._peers) > _MOST_PEERS:
            self._peers_dropped_upto = self._peers.pop(
                min(self._peers, key=self._peers.__getitem__)
            )

    def note_claim(self, started: list[Started], attempts: list[Attempt]) -> None:
        """It has committed. `attempts` are those of its calls, and are of one kind."""
        first = attempts[0]
        self.last = replace(self.last, effect=first.job.id, attempt=first.number)
        self.write_down()
        if first.kind.can_happen_twice:
            by_id = {each.id: each for each in started}
            calls = [_remembered(each, by_id[each.job.id]) for each in attempts]
            claim = RememberedClaim(
                first.job.kind, first.job.id, first.number, msgspec.Raw(encode(calls))
            )
            is_safe = first.kind.replays_alike and not any(
                may_change_key(each.job, each.kind) for each in attempts
            )
            self._claims[is_safe].add(self._begun, len(calls), claim)

    def write_down(self, *, has_stopped: bool = False) -> None:
        if self.last_at:
            self.file.write(LastWord(self.last, self.last_at, has_stopped))

    def recall(self, beat: int) -> Recollection:
        """What may have committed after this heartbeat."""
        claims = [
            claim
            for each in self._claims.values()
            for after, _, claim in each.kept
            if after >= beat
        ]
        dropped_upto = max(
            self._peers_dropped_upto, *(each.dropped_upto for each in self._claims.values())
        )
        return Recollection(
            claims, [name for name, seen in self._peers.items() if seen > beat], dropped_upto < beat
        )


def _remembered(attempt: Attempt, started: Started) -> tuple[object, ...]:
    """One call, as `RememberedClaim` describes it."""
    job = attempt.job
    call = job.key, job.tenant, job.generation, started.catalog_version, started.account
    return (*call, job.event_key, job.payload_digest) if may_change_key(job, attempt.kind) else call
