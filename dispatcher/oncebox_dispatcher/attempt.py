"""One try at one effect, and the lease under which it is made."""

import time
from dataclasses import dataclass

from msgspec import Struct

from oncebox._jsontext import encode, loads_exact
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.kind import StoredKind
from oncebox_core.operations.provider_keys import choose_provider_key
from oncebox_core.store.effects.jobs import Job
from oncebox_dispatcher.secrets import Secrets


@dataclass(frozen=True, slots=True)
class Lease:
    """`began` is on this process's monotonic clock, and is no later than the database's start."""

    id: int
    seconds: float
    began: float
    may_be_probe: bool = True  # Its claim found a breaker that is open, or has counted a failure.

    def is_surely_held(self) -> bool:
        return time.monotonic() - self.began < self.seconds * 0.8


class Attempt(Struct, frozen=True):
    """`job` is the effect as it stood before its claim."""

    job: Job
    kind: StoredKind
    lease: Lease
    secrets: Secrets
    scope: Scope
    provider_key: str

    @classmethod
    def begin(
        cls, job: Job, kind: StoredKind, lease: Lease, secrets: Secrets, scope: Scope
    ) -> "Attempt":
        key = choose_provider_key(job, kind, scope)
        return cls(job, kind, lease, secrets, scope.plus(provider_key=key), key)

    @property
    def number(self) -> int:
        return self.job.attempt + 1

    @property
    def payload(self) -> bytes:
        """As it was recorded, digit for digit, with any defaults that the kind fills in."""
        recorded = bytes(self.job.payload)
        if self.kind.fills_defaults and (filled := self.scope.values["payload"]) != loads_exact(
            recorded
        ):
            return encode(filled)
        return recorded

    @property
    def due_since(self) -> float:
        """When it was recorded, scheduled for or retried, on this process's monotonic clock."""
        return self.lease.began - (self.job.now - self.job.waiting_since).total_seconds()
