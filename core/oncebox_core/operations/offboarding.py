"""Take a tenant off: stop its sending, cancel what is unsent, and erase the rest."""

from dataclasses import dataclass, replace
from functools import partial

from oncebox._limits import MAX_ID
from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox._tenants import checked_tenant
from oncebox.errors import NotFound
from oncebox.states import CANCELLABLE, ENDED, State
from oncebox_core.operations import bulk, credentials, interventions, pausing, retention
from oncebox_core.operations.orders import Order, require_recovered
from oncebox_core.store.access import confinement, grants, tokens
from oncebox_core.store.effects import erasure, provider_reports, search, stopped_calls
from oncebox_core.store.effects.search import Filter
from oncebox_core.store.guards import guard_order
from oncebox_core.store.stats import tenants

_UNSENT = Filter(states=tuple(sorted(CANCELLABLE)))
_MOST_ROUNDS = 10


@dataclass(frozen=True, slots=True)
class Offboarded:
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
    if not whole.run(tenants.exists, checked_tenant(tenant) or ""):
        raise NotFound(
            f"No effect has the tenant {tenant}. `oncebox tenants` lists them, and case counts."
        )
    whole.run(require_recovered)
    database = confinement.scoped_to(whole, [tenant])
    order = replace(order, reason=order.reason or "the tenant is offboarded")
    live = [each for each in whole.run(tokens.list_all) if each.status == "active"]
    own = [each.name for each in live if each.tenants == [tenant]]
    for name in () if dry_run else own:  # Otherwise one of these could resume the tenant.
        whole.run(credentials.revoke_token, name)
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
        whole.run(grants.roles_of_tenant, tenant),
    )


def _count(database: Database, tenant: str, order: Order) -> tuple[int, int]:
    unsent = database.run(search.count, _UNSENT, MAX_ID)
    ended = Filter(states=tuple(ENDED), is_erased=False)
    return unsent, unsent + database.run(search.count, ended, MAX_ID)


def _carry_out(database: Database, tenant: str, order: Order) -> tuple[int, int]:
    database.run(pausing.pause, None, order)
    database.run(stopped_calls.erase_of_tenant, tenant)
    cancelled = erased = 0
    for _ in range(_MOST_ROUNDS):  # Cancelling an effect may record a notification of that.
        if unsent := database.run(search.matching_ids, _UNSENT):
            cancelled += len(
                bulk.apply(database, unsent, partial(interventions.cancel, order=order)).changed
            )
    kept = database.run(search.matching_ids, Filter(is_erased=False))
    for start in range(0, len(kept), retention.BATCH):
        erased += database.run(_erase, kept[start : start + retention.BATCH], order)
    database.run(erasure.erase_tenants_decisions, tenant)
    database.run(provider_reports.drop_of_tenant, tenant)
    return cancelled, erased


def _erase(tx: Transaction, ids: list[int], order: Order) -> int:
    guard_order(tx)
    erasure.erase(
        tx, free := erasure.lock_no_longer_needed(tx, ids), order.actor, order.says("Erased")
    )
    return len(free)
