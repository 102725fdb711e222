"""Let the tenants of a kind take turns, at its gate, at its slots and at its lookups."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice, takewhile

from msgspec import Struct

from oncebox.shared.transactions import Transaction
from oncebox_core import tenants
from oncebox_core.effects import Job, queue
from oncebox_core.effects.jobs import is_full
from oncebox_dispatcher.polling import PeriodicTask, logging_errors
from oncebox_dispatcher.secrets import Account, Secrets
from oncebox_dispatcher.sources.base import NoAnswer
from oncebox_dispatcher.worker import Definition, Worker

# In a large batch a tenant gets at least this many effects, so that a small tenant needs one turn.
_SMALLEST_SHARE = 4
# A newcomer waits for as long as the batch before it takes. So while others are about, a backlog
# gets only this many in each.
_LARGEST_CONTENDED_SHARE = 16
# No more is claimed while the payloads under way take this much, so that large ones fit in memory.
MOST_BYTES = 8 * 2**20


@dataclass(frozen=True, slots=True)
class Taken:
    """`reached` are the tenants whose turn came, and `cut_short` those of them that may have more."""

    jobs: list[Job] = field(default_factory=list)
    is_full: bool = False
    reached: Sequence[str] = ()
    cut_short: Sequence[str] = ()


class Turn:
    """What one batch may take from a kind's queue. Without tenants, that is simply the oldest effects.

    `under_way` has the tenants in the order of their turn, each with the slots that it has now.
    `free` is the number of unused slots, unless `spare` says how many calls each may start.
    With `is_contended`, a tenant with no backlog has just had work.
    """

    def __init__(
        self,
        definition: Definition,
        under_way: Mapping[str, int] | None = None,
        free: int = 0,
        accounts: Mapping[str, Account | NoAnswer] | None = None,
        spare: Mapping[str, int] | None = None,
        *,
        is_contended: bool = False,
    ) -> None:
        self._spare = spare or {}
        self._is_contended = is_contended
        self.definition = definition
        self.shared_secrets = Secrets.of(definition.kind)
        self.under_way = under_way or {}
        self._free = free
        self._accounts = accounts or {}
        self._secrets: dict[str, Secrets] = {"": self.shared_secrets}

    def secrets(self, tenant: str) -> Secrets | NoAnswer:
        if tenant not in self._secrets:
            if isinstance(account := self._accounts.get(tenant), NoAnswer):
                return account
            self._secrets[tenant] = self.shared_secrets.for_tenant(tenant, account)
        return self._secrets[tenant]

    def quotas(self, limit: int, room: float = math.inf) -> dict[str, int]:
        """An even share of the batch each. `room` is what is free under a shared limit on concurrency."""
        even = max(
            math.ceil(limit / max(1, len(self.under_way))), min(_SMALLEST_SHARE, limit // 16)
        )
        even = min(even, _LARGEST_CONTENDED_SHARE) if self._is_contended else even
        return {
            tenant: min(
                even,
                self._spare.get(tenant) or fair_share(own, self._free),
                fair_share(own, int(min(room, 2**31))),
            )
            for tenant, own in self.under_way.items()
        }

    def take(
        self,
        tx: Transaction,
        states: Sequence[str],
        limit: int,
        quotas: Mapping[str, int] | None = None,
        *,
        newest: bool = False,
    ) -> Taken:
        name, version = self.definition.name, self.definition.version
        if not self.definition.kind.per_tenant:
            jobs = queue.lock_due(tx, name, version, states, limit, newest=newest)
            return Taken(jobs, is_full(jobs, limit))
        quotas = self.quotas(limit) if quotas is None else quotas
        asking = {tenant: quota for tenant, quota in quotas.items() if quota}
        jobs = tenants.lock_due_of_tenants(tx, name, version, states, asking, limit)
        counts, reached = Counter(job.tenant for job in jobs), list(quotas)
        cut_short = [tenant for tenant in quotas if counts[tenant] == quotas[tenant]]
        if is_filled := is_full(jobs, limit):
            reached = reached[: reached.index(jobs[-1].tenant) + 1] if jobs else []
            cut_short = [t for t in reached if counts[t] == quotas[t] or t == reached[-1]]
        return Taken(jobs, is_filled, reached, cut_short)


def fair_share(own: int, free: int) -> int:
    """A tenant takes no more than it leaves free, so its calls alone never fill the slots."""
    return max(0, (free - own + 1) // 2)


SLOW_SECONDS = 1.0
SPARE_SLOTS = 200
LOOK_AGAIN_SECONDS = 0.2
_REMEMBERED_TENANTS = 10_000


class _Pace(Enum):
    """How a tenant's latest call ended."""

    QUICK = auto()
    SLOW = auto()
    HUNG = auto()


class SpareSlots:
    """Many tenants' slow calls together can fill the slots. The other tenants then get these.

    Nobody knows beforehand whose calls will hang, so a tenant gets one at a time until it has proved quick.
    """

    def __init__(self) -> None:
        self._calls: dict[tuple[int, int], tuple[float, Job]] = {}
        self._paces: dict[str, _Pace] = {}

    def enter(self, job: Job) -> None:
        self._calls[job.id, job.attempt] = time.monotonic(), job

    def leave(self, job: Job, *, had_answer: bool) -> None:
        began, _ = self._calls.pop((job.id, job.attempt), (math.inf, job))
        pace = _Pace.SLOW if had_answer else _Pace.HUNG
        self._paces.pop(job.tenant, None)
        self._paces[job.tenant] = _Pace.QUICK if time.monotonic() - began < SLOW_SECONDS else pace
        if len(self._paces) > _REMEMBERED_TENANTS:
            del self._paces[next(iter(self._paces))]

    def _slow(self) -> list[Job]:
        since = time.monotonic() - SLOW_SECONDS
        return [job for _, job in takewhile(lambda call: call[0] < since, self._calls.values())]

    def free(self, slots: int) -> int:
        """There are none until slow calls take half of the slots, or half of the memory."""
        slow = self._slow()
        if 2 * len(slow) < slots and 2 * sum(job.size for job in slow) < MOST_BYTES:
            return 0
        if sum(job.size for _, job in self._calls.values()) >= 2 * MOST_BYTES:
            return 0
        return max(0, slots + SPARE_SLOTS - len(self._calls))

    def share(
        self, waiting: Iterable[str], under_way: Counter[str], slots: int
    ) -> dict[str, int] | None:
        """How many calls each of these tenants may start now. None if there are no spare slots."""
        if not (slots and (free := self.free(slots))):
            return None
        slow, shares = Counter(job.tenant for job in self._slow()), {}
        quick_slots = slots - (len(self._calls) - slow.total()) if free > SPARE_SLOTS // 2 else 0
        # However many tenants are known to hang, their probes together take no more than the slots.
        probes = slots - sum(n for t, n in under_way.items() if self._paces.get(t) is _Pace.HUNG)
        for tenant in waiting:
            pace, own = self._paces.get(tenant), under_way[tenant]
            share = max(int(not own), fair_share(own, free - SPARE_SLOTS))
            if pace is _Pace.QUICK and tenant not in slow:
                share = max(share, fair_share(own, quick_slots))
            elif pace is _Pace.HUNG:
                share = max(0, min(share, probes))
                probes -= share
            if share:
                shares[tenant], free = share, free - share
        return shares


_STEPS = 500  # One look at the queue passes this many tenants.
_LONGEST_LINE = 2000
_CONTENTION_SECONDS = 1


class TenantScheduler:
    """Tenants join the back of a line, and leave it when they have had a turn.

    Memory and work are bounded whatever their number. `wake` is called when one that had to be
    passed over may be able to go on.
    """

    def __init__(self, worker: Worker, wake: Callable[[], None]) -> None:
        self._worker = worker
        self._wake = wake
        self._line: dict[str, None] = {}
        self._returning: dict[str, None] = {}
        self._after = ""
        self._resting: dict[str, float] = {}
        self._under_way: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._free_bytes = MOST_BYTES
        self._peaks: dict[str, int] = {}
        self._contended_until = 0.0
        self.spare = SpareSlots()

    @property
    def under_way(self) -> int:
        return self._under_way.total()

    def enter(self, job: Job) -> None:
        if tenant := job.tenant:
            self._under_way[tenant] += 1
            self._bytes[tenant] += job.size
            self._free_bytes -= job.size
            self._peaks[tenant] = self._under_way[tenant]
            self.spare.enter(job)

    def leave(self, job: Job, *, had_answer: bool = True) -> None:
        if not (tenant := job.tenant):
            return
        self.spare.leave(job, had_answer=had_answer)
        self._under_way[tenant] -= 1
        self._bytes[tenant] -= job.size
        self._free_bytes += job.size
        # It waits until a quarter of its slots are free again, since batches are cheaper.
        if tenant in self._returning and self._under_way[tenant] <= self._peaks[tenant] * 3 // 4:
            self._wake()
        if not self._under_way[tenant]:
            del self._under_way[tenant], self._bytes[tenant], self._peaks[tenant]

    async def next_turn(
        self,
        definition: Definition,
        states: Sequence[str],
        free: int,
        limit: int,
        slots: int,
    ) -> tuple[Turn, int]:
        """A turn, and how many effects it may take: 0 if no tenant can go on now.

        With 0 for `slots`, no spare ones are used.
        """
        if not definition.kind.per_tenant:
            return Turn(definition), limit
        ready, spare = self._ready(definition, free, slots)
        if len(ready) < limit and len(self._line) < _LONGEST_LINE:
            due = await self._worker.database.run_async(
                tenants.due_tenants, definition.name, states, self._after, _STEPS
            )
            # Those that have just had a turn go behind those that have not.
            self._line |= (
                dict.fromkeys(t for t in due.tenants if t not in self._returning) | self._returning
            )
            self._after, self._returning = due.after, {}
            ready, spare = self._ready(definition, free, slots)
        # The spare slots that `limit` counted on are gone if the slow calls ended during that read.
        limit = min(limit, free) if spare is None else limit
        under_way = {tenant: self._under_way[tenant] for tenant in islice(ready, limit)}
        accounts = {tenant: account for tenant in under_way if (account := ready[tenant])}
        is_contended = time.monotonic() < self._contended_until
        turn = Turn(definition, under_way, free, accounts, spare, is_contended=is_contended)
        return turn, limit if under_way else 0

    def note(self, taken: Taken, rests: Mapping[str, float] = {}) -> bool:
        """Note a turn, and return whether to go on at once. `rests` says how long limits bar a tenant."""
        for tenant in taken.reached:
            self._line.pop(tenant, None)
        self._returning |= dict.fromkeys(taken.cut_short)
        self._resting |= {tenant: time.monotonic() + seconds for tenant, seconds in rests.items()}
        if {job.tenant for job in taken.jobs} - {"", *taken.cut_short}:
            self._contended_until = time.monotonic() + _CONTENTION_SECONDS
        if not taken.jobs:
            return bool(taken.reached and self._line)
        return bool(self._line or self._after or any(t not in rests for t in taken.cut_short))

    @property
    def rest_seconds(self) -> float | None:
        """How long until a tenant's rest is over, or calls may have turned slow and so freed spare slots."""
        ends = [end - time.monotonic() for end in self._resting.values()]
        ends += [LOOK_AGAIN_SECONDS] if self._under_way and (self._line or self._returning) else []
        return max(0.001, min(ends)) if ends else None

    def hung_tenants(self, lingering: Counter[str], free: int) -> list[str]:
        """Those that can start nothing, since all that they have under way has outlived its timeout."""
        return [
            tenant
            for tenant, count in lingering.items()
            if tenant and count >= self._under_way[tenant] > 0 and not self._has_room(tenant, free)
        ]

    def _ready(
        self, definition: Definition, free: int, slots: int
    ) -> tuple[Mapping[str, Account | NoAnswer | None], dict[str, int] | None]:
        """The tenants that may go on, each with its account, and their shares if spare slots are in use."""
        now = time.monotonic()
        self._resting = {tenant: end for tenant, end in self._resting.items() if end > now}
        self._line = {tenant: None for tenant in self._line if tenant not in self._resting}
        spare = self.spare.share(self._line, self._under_way, slots)
        for tenant in list(self._line):
            if not (self._has_room(tenant, free) if spare is None else tenant in spare):
                del self._line[tenant]
                self._returning[tenant] = None
        if definition.connections is None:
            return dict(self._line), spare
        return definition.connections.cached(self._line, self._wake), spare

    def _has_room(self, tenant: str, free: int) -> bool:
        has_bytes = fair_share(self._bytes[tenant], self._free_bytes)
        return bool(has_bytes and fair_share(self._under_way[tenant], free))


class StartedBatch(Struct, frozen=True):
    """A batch that has been taken. `progress` yields those of `jobs` that it has finished with."""

    taken: Taken
    jobs: list[Job]
    progress: AsyncIterator[list[Job]]


class TenantBatches:
    """`begin` takes a batch of up to so many. `slots` says how many effects may be under way in all."""

    def __init__(
        self,
        name: str,
        worker: Worker,
        definition: Callable[[], Definition],
        states: Sequence[str],
        slots: Callable[[Definition], int],
        begin: Callable[[Turn, int], Awaitable[StartedBatch]],
    ) -> None:
        self._name, self._worker, self._definition = name, worker, definition
        self._states, self._slots, self._begin = states, slots, begin
        self._task = PeriodicTask(name, self._begin_a_batch)
        self._scheduler = TenantScheduler(worker, self._task.wake)
        self._batches: set[asyncio.Task[None]] = set()
        self._is_crowded = False

    @property
    def is_busy(self) -> bool:
        return self._task.is_busy or bool(self._batches)

    def wake(self) -> None:
        self._task.wake()

    def stop(self) -> None:
        self._task.stop()

    async def run(self) -> None:
        await self._task.run()
        await asyncio.gather(*self._batches)

    async def _begin_a_batch(self) -> float | None:
        definition = self._definition()
        await self._worker.definitions.warm_up(definition.name)
        slots = self._slots(definition)
        free = max(0, slots - self._scheduler.under_way)
        self._is_crowded = not free
        limit = min(max(free, self._scheduler.spare.free(slots)), max(1, slots // 2))
        if limit <= 0:
            return LOOK_AGAIN_SECONDS
        turn, limit = await self._scheduler.next_turn(definition, self._states, free, limit, slots)
        if not limit:
            return self._scheduler.rest_seconds
        begun = await self._begin(turn, limit)
        for job in begun.jobs:
            self._scheduler.enter(job)
        self._batches.add(task := asyncio.create_task(self._finish(begun)))
        task.add_done_callback(self._batches.discard)
        return 0 if self._scheduler.note(begun.taken) else self._scheduler.rest_seconds

    async def _finish(self, begun: StartedBatch) -> None:
        left = {job.id: job for job in begun.jobs}
        with logging_errors(self._name):
            async for finished in begun.progress:
                self._release([left.pop(job.id) for job in finished])
        self._release(list(left.values()))

    def _release(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._scheduler.leave(job)
        if self._is_crowded:
            self.wake()
