"""Stop and restart sending. In a tenant's transaction that is for the tenant alone, else for a kind."""

from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput, WrongState
from oncebox_core.operations.orders import Order
from oncebox_core.store import kinds
from oncebox_core.store.access.confinement import the_tenant
from oncebox_core.store.guards import guard_order


def pause(tx: Transaction, kind: str | None, order: Order) -> bool:
    """Calls under way still finish. Returns False if it was paused already."""
    guard_order(tx)
    return _switch(tx, kind, True, order)


def resume(tx: Transaction, kind: str | None, order: Order) -> bool:
    """Returns False if it was not paused."""
    if kind and tx.tenants and "" in kinds.paused_kinds(tx, the_tenant(tx)):
        raise WrongState(
            f"All kinds of {the_tenant(tx)} are paused. Resume the tenant, with no kind."
        )
    return _switch(tx, kind, False, order)


def _switch(tx: Transaction, kind: str | None, paused: bool, order: Order) -> bool:
    name = None if kind is None else kinds.require_kind(tx, kind)
    if tenant := the_tenant(tx):
        return kinds.set_tenant_paused(tx, tenant, name, paused, order.actor, order.reason)
    if name is None:
        raise InvalidInput("Name a kind, a tenant, or both.")
    return kinds.set_paused(tx, name, paused, order.actor, order.reason)
