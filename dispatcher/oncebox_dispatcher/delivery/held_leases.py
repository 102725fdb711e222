"""The leases that this process holds. Each is renewed until its outcome is stored."""

from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects import leases
from oncebox_core.store.guards import guard_transaction
from oncebox_dispatcher.attempt import Attempt


class HeldLeases:
    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._held: set[tuple[int, int]] = set()
        self._lingering: set[tuple[int, int]] = set()

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, attempt: Attempt) -> None:
        self._held.add((attempt.job.id, attempt.lease.id))

    def release(self, attempt: Attempt) -> None:
        self._held.discard((attempt.job.id, attempt.lease.id))

    def linger(self, attempt: Attempt) -> None:
        """Its call has outlived the attempt. Until that ends, no lookup may find the effect absent."""
        self._lingering.add((attempt.job.id, attempt.lease.id))

    def stop_lingering(self, attempt: Attempt) -> None:
        self._lingering.discard((attempt.job.id, attempt.lease.id))

    async def renew(self, database: Database) -> None:
        if self._held or self._lingering:
            await database.run_async(self._renew)

    def _renew(self, tx: Transaction) -> None:
        guard_transaction(tx, self._lease_seconds)
        leases.renew(tx, list(self._held), self._lease_seconds)
        if self._lingering:
            leases.set_alive(
                tx, [effect_id for effect_id, _ in self._lingering], self._lease_seconds
            )
