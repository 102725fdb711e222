"""Stop and restart the sending of a kind."""

from oncebox._postgres.transactions import Transaction
from oncebox_core.operations.orders import Order
from oncebox_core.store import kinds
from oncebox_core.store.guards import guard_order


def pause(tx: Transaction, kind: str, order: Order) -> bool:
    """Calls under way still finish. Returns False if the kind was paused already."""
    guard_order(tx)
    return kinds.set_paused(tx, kinds.require_kind(tx, kind), True, order.actor, order.reason)


def resume(tx: Transaction, kind: str, order: Order) -> bool:
    """Returns False if the kind was not paused."""
    return kinds.set_paused(tx, kinds.require_kind(tx, kind), False, order.actor, order.reason)
