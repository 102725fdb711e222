"""Pause a kind or a tenant, and take a tenant off."""

from dataclasses import replace
from functools import partial

from msgspec import Struct

from oncebox.errors import InvalidInput, NotFound, WrongState
from oncebox.shared import tenants
from oncebox.shared.database import Database
from oncebox.shared.limits import MAX_ID
from oncebox.shared.tenants import checked_tenant, the_tenant
from oncebox.shared.transactions import Transaction, guard_order
from oncebox.states import CANCELLABLE, ENDED, State
from oncebox_core import access, catalog, interventions, reports, retention
from oncebox_core.effects import search
from oncebox_core.effects.search import Filter
from oncebox_core.interventions import Order, require_recovered
from oncebox_core.tenants import queries


def pause(tx: Transaction, kind: str | None, order: Order) -> bool:
    """Calls under way still finish. Returns False if it was paused already."""
    guard_order(tx)
    return _switch(tx, kind, True, order)


def resume(tx: Transaction, kind: str | None, order: Order) -> bool:
    """Returns False if it was not paused."""
    if kind and tx.tenants and "" in catalog.paused_kinds(tx, the_tenant(tx)):
        raise WrongState(
            f"All kinds of {the_tenant(tx)} are paused. Resume the tenant, with no kind."
        )
    return _switch(tx, kind, False, order)


def _switch(tx: Transaction, kind: str | None, paused: bool, order: Order) -> bool:
    name = None if kind is None else catalog.require_kind(tx, kind)
    if tenant := the_tenant(tx):
        return catalog.set_tenant_paused(tx, tenant, name, paused, order.actor, order.reason)
    if name is None:
        raise InvalidInput("Name a kind, a tenant, or both.")
    return catalog.set_paused(tx, name, paused, order.actor, order.reason)


_UNSENT = Filter(states=tuple(sorted(CANCELLABLE)))
_MOST_ROUNDS = 10


class Offboarded(Struct, frozen=True):
    """`unsettled` may have been sent, and `still_needed` belong to events that have such an effect.

    The tokens in `revoked` were for this tenant alone. `tokens` and `roles` still have access to it.
    """

    tenant: str
    cancelled: int
    erased: int
    unsettled: list[int]
    still_needed: list[int]
    revoked: list[str]
    tokens: list[str]
    roles: list[str]


def offboard(whole: Database, tenant: str, order: Order, *, dry_run: bool = False) -> Offboarded:
    """The tenant stays paused, so that nothing which is recorded for it later is sent. Repeat it freely."""
    if not whole.run(queries.tenant_exists, checked_tenant(tenant) or ""):
        raise NotFound(
            f"No effect has the tenant {tenant}. `oncebox tenants` lists them, and case counts."
        )
    whole.run(require_recovered)
    database = tenants.scoped_to(whole, [tenant])
    order = replace(order, reason=order.reason or "the tenant is offboarded")
    live = [each for each in whole.run(access.list_tokens) if each.status == "active"]
    own = [each.name for each in live if each.tenants == [tenant]]
    for name in () if dry_run else own:  # Otherwise one of these could resume the tenant.
        whole.run(access.revoke_token, name)
    cancelled, erased = (_count if dry_run else _carry_out)(database, tenant, order)
    unsettled = database.run(
        search.matching_ids, Filter(states=(State.RUNNING, State.ACCEPTED, State.IN_DOUBT))
    )
    kept = [] if dry_run else database.run(search.matching_ids, Filter(is_erased=False))
    return Offboarded(
        tenant,
        cancelled,
        erased,
        unsettled,
        sorted({*kept} - {*unsettled}),
        own,
        [each.name for each in live if tenant in (each.tenants or ()) and each.name not in own],
        whole.run(access.roles_of_tenant, tenant),
    )


def _count(database: Database, tenant: str, order: Order) -> tuple[int, int]:
    unsent = database.run(search.count, _UNSENT, MAX_ID)
    ended = Filter(states=tuple(ENDED), is_erased=False)
    return unsent, unsent + database.run(search.count, ended, MAX_ID)


def _carry_out(database: Database, tenant: str, order: Order) -> tuple[int, int]:
    database.run(pause, None, order)
    database.run(search.erase_stops_of_tenant, tenant)
    cancelled = erased = 0
    for _ in range(_MOST_ROUNDS):  # Cancelling an effect may record a notification of that.
        if unsent := database.run(search.matching_ids, _UNSENT):
            cancelled += len(
                interventions.apply_to_all(
                    database, unsent, partial(interventions.cancel, order=order)
                ).changed
            )
    kept = database.run(search.matching_ids, Filter(is_erased=False))
    for start in range(0, len(kept), retention.BATCH):
        erased += database.run(_erase, kept[start : start + retention.BATCH], order)
    database.run(retention.erase_tenants_decisions, tenant)
    database.run(reports.drop_of_tenant, tenant)
    return cancelled, erased


def _erase(tx: Transaction, ids: list[int], order: Order) -> int:
    guard_order(tx)
    retention.erase_effects(
        tx, free := retention.lock_no_longer_needed(tx, ids), order.actor, order.says("Erased")
    )
    return len(free)
