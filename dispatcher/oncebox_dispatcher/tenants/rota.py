"""Whose turn it is, among the tenants that have due effects of one kind."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from oncebox_core.store.effects import tenant_queue
from oncebox_core.store.effects.jobs import Job
from oncebox_dispatcher.accounts import Account
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.sources.base import NoAnswer
from oncebox_dispatcher.tenants.turns import MOST_BYTES, Taken, Turn, fair_share
from oncebox_dispatcher.worker import Worker

_STEPS = 500  # One look at the queue passes this many tenants.
_LONGEST_LINE = 2000
_COMPANY_SECONDS = 1


class Rota:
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
        self._company_until = 0.0

    @property
    def under_way(self) -> int:
        return self._under_way.total()

    def enter(self, job: Job) -> None:
        if tenant := job.tenant:
            self._under_way[tenant] += 1
            self._bytes[tenant] += job.size
            self._free_bytes -= job.size
            self._peaks[tenant] = self._under_way[tenant]

    def leave(self, job: Job) -> None:
        if not (tenant := job.tenant):
            return
        self._under_way[tenant] -= 1
        self._bytes[tenant] -= job.size
        self._free_bytes += job.size
        # It waits until a quarter of its slots are free again, since batches are cheaper.
        if tenant in self._returning and self._under_way[tenant] <= self._peaks[tenant] * 3 // 4:
            self._wake()
        if not self._under_way[tenant]:
            del self._under_way[tenant], self._bytes[tenant], self._peaks[tenant]

    async def next_turn(
        self, definition: Definition, states: Sequence[str], free: int, limit: int
    ) -> Turn | None:
        """None if no tenant can go on now."""
        if not definition.kind.per_tenant:
            return Turn(definition)
        ready = self._ready(definition, free)
        if len(ready) < limit and len(self._line) < _LONGEST_LINE:
            due = await self._worker.database.run_async(
                tenant_queue.due_tenants, definition.name, states, self._after, _STEPS
            )
            # Those that have just had a turn go behind those that have not.
            self._line |= (
                dict.fromkeys(t for t in due.tenants if t not in self._returning) | self._returning
            )
            self._after, self._returning = due.after, {}
            ready = self._ready(definition, free)
        under_way = {tenant: self._under_way[tenant] for tenant in islice(ready, limit)}
        accounts = {tenant: account for tenant in under_way if (account := ready[tenant])}
        has_company = time.monotonic() < self._company_until
        return (
            Turn(definition, under_way, free, accounts, has_company=has_company)
            if under_way
            else None
        )

    def note(self, taken: Taken, rests: Mapping[str, float] = {}) -> bool:
        """`rests` has the seconds for which a tenant's own limits bar it. Returns whether to go on at once."""
        for tenant in taken.reached:
            self._line.pop(tenant, None)
        self._returning |= dict.fromkeys(taken.cut_short)
        self._resting |= {tenant: time.monotonic() + seconds for tenant, seconds in rests.items()}
        if {job.tenant for job in taken.jobs} - {"", *taken.cut_short}:
            self._company_until = time.monotonic() + _COMPANY_SECONDS
        if not taken.jobs:
            return bool(taken.reached and self._line)
        return bool(self._line or self._after or any(t not in rests for t in taken.cut_short))

    @property
    def rest_seconds(self) -> float | None:
        """How long until the first tenant's rest is over."""
        return max(0.001, min(self._resting.values()) - time.monotonic()) if self._resting else None

    def _ready(self, definition: Definition, free: int) -> Mapping[str, Account | NoAnswer | None]:
        now = time.monotonic()
        self._resting = {tenant: end for tenant, end in self._resting.items() if end > now}
        for tenant in [tenant for tenant in self._line if not self._may_go_on(tenant, free)]:
            del self._line[tenant]
            if tenant not in self._resting:
                self._returning[tenant] = None
        if definition.connections is None:
            return dict(self._line)
        return definition.connections.at_hand(self._line, self._wake)

    def _may_go_on(self, tenant: str, free: int) -> bool:
        if tenant not in self._under_way:
            return tenant not in self._resting
        has_room = fair_share(self._under_way[tenant], free) and fair_share(
            self._bytes[tenant], self._free_bytes
        )
        return bool(has_room) and tenant not in self._resting
