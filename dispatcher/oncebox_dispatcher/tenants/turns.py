"""What one batch may take from a kind's queue, and the secrets that go with each effect."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects import queue, tenant_queue
from oncebox_core.store.effects.jobs import Job, is_full
from oncebox_dispatcher.accounts import Account
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import NoAnswer

# In a large batch a tenant gets at least this many, so that a small one is done in one turn.
_HANDFUL = 4
# A newcomer waits for as long as the batch before it takes. So while others are about, a backlog
# gets only this many in each.
_ARMFUL = 16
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
    """For a kind without tenants, it is simply the head of the queue.

    `under_way` has the tenants in the order of their turn, each with the slots that it has now.
    `free` is how many slots nobody has. With `has_company`, some tenant with no backlog has just had work.
    """

    def __init__(
        self,
        definition: Definition,
        under_way: Mapping[str, int] | None = None,
        free: int = 0,
        accounts: Mapping[str, Account | NoAnswer] | None = None,
        *,
        has_company: bool = False,
    ) -> None:
        self._has_company = has_company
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
        even = max(math.ceil(limit / max(1, len(self.under_way))), min(_HANDFUL, limit // 16))
        even = min(even, _ARMFUL) if self._has_company else even
        free = int(min(self._free, room))
        return {tenant: min(even, fair_share(own, free)) for tenant, own in self.under_way.items()}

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
        jobs = tenant_queue.lock_due(tx, name, version, states, asking, limit)
        counts, reached = Counter(job.tenant for job in jobs), list(quotas)
        cut_short = [tenant for tenant in quotas if counts[tenant] == quotas[tenant]]
        if is_filled := is_full(jobs, limit):
            reached = reached[: reached.index(jobs[-1].tenant) + 1] if jobs else []
            cut_short = [t for t in reached if counts[t] == quotas[t] or t == reached[-1]]
        return Taken(jobs, is_filled, reached, cut_short)


def fair_share(own: int, free: int) -> int:
    """A tenant takes no more than it leaves free, so calls that hang never fill the slots."""
    return max(0, (free - own + 1) // 2)
