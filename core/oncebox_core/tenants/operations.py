"""Pause a kind or a tenant, and take a tenant off."""

from dataclasses import replace
from datetime import datetime
from functools import partial

from msgspec import Struct

from oncebox.errors import InvalidInput, NotFound, WrongState
from oncebox.shared import tenants
from oncebox.shared.database import Database
from oncebox.shared.limits import MAX_ID
from oncebox.shared.tenants import checked_tenant, the_tenant
from oncebox.shared.transactions import Transaction, guard_order
from oncebox.states import CANCELLABLE, ENDED, State
from oncebox_core import access, archive_files, catalog, interventions, reports, retention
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
    is_all_paused = "SELECT true FROM oncebox.tenant_pause WHERE tenant = :tenant AND kind = ''"
    if kind and tx.tenants and tx.value(is_all_paused, tenant=the_tenant(tx)):
        raise WrongState(
            f"All kinds of {the_tenant(tx)} are paused. Resume the tenant, with no kind."
        )
    return _switch(tx, kind, False, order)


def _switch(tx: Transaction, kind: str | None, paused: bool, order: Order) -> bool:
    """With a tenant and no kind, it is for all of that tenant's kinds."""
    name, tenant = None if kind is None else catalog.require_kind(tx, kind), the_tenant(tx)
    if tenant and paused:
        switch = """INSERT INTO oncebox.tenant_pause VALUES (:tenant, coalesce(:kind, ''), :actor, :reason)
                    ON CONFLICT DO NOTHING RETURNING kind"""
    elif tenant:
        switch = """DELETE FROM oncebox.tenant_pause
                    WHERE tenant = :tenant AND coalesce(kind = :kind, true) RETURNING kind"""
    elif name:
        switch = """UPDATE oncebox.kind SET paused_by = CASE WHEN :paused THEN :actor END,
                                            pause_reason = CASE WHEN :paused THEN :reason END
                    WHERE name = :kind AND (paused_by IS NULL) = :paused RETURNING name AS kind"""
    else:
        raise InvalidInput("Name a kind, a tenant, or both.")
    switched = tx.values(
        f"""WITH switched AS ({switch}) INSERT INTO oncebox.kind_history (kind, tenant, event, actor, reason)
            SELECT nullif(kind, ''), :tenant, :event, :actor, :reason FROM switched RETURNING id""",
        tenant=tenant,
        kind=name,
        paused=paused,
        event="paused" if paused else "resumed",
        actor=order.actor,
        reason=order.reason,
    )
    return bool(switched)


class Switch(Struct, frozen=True):
    at: datetime
    event: str
    actor: str
    reason: str | None


def last_switch(tx: Transaction, kind: str | None) -> Switch | None:
    sql = """SELECT * FROM oncebox.kind_history
             WHERE kind IS NOT DISTINCT FROM :kind AND tenant = :tenant
               AND event IN ('paused', 'resumed') ORDER BY id DESC LIMIT 1"""
    return tx.object(Switch, sql, kind=kind, tenant=the_tenant(tx))


_UNSENT = Filter(states=tuple(sorted(CANCELLABLE)))
_MOST_ROUNDS = 10


class Offboarded(Struct, frozen=True):
    """`unsettled` may have been sent, and `still_needed` belong to events that have such an effect.

    `archived` are in the archive's files, and are erased there besides.
    The tokens in `revoked` were for this tenant alone. `tokens` and `roles` still have access to it.
    """

    tenant: str
    cancelled: int
    erased: int
    archived: int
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
    cancelled, erased = _count(database) if dry_run else _carry_out(database, tenant, order)
    unsettled = database.run(
        search.matching_ids, Filter(states=(State.RUNNING, State.ACCEPTED, State.IN_DOUBT))
    )
    kept = [] if dry_run else database.run(search.matching_ids, Filter(is_erased=False))
    return Offboarded(
        tenant,
        cancelled,
        erased,
        database.run(archive_files.count_of_tenant, tenant),
        unsettled,
        sorted({*kept} - {*unsettled}),
        own,
        [each.name for each in live if tenant in (each.tenants or ()) and each.name not in own],
        whole.run(access.roles_of_tenant, tenant),
    )


def _count(database: Database) -> tuple[int, int]:
    unsent = database.run(search.count, _UNSENT, MAX_ID)
    ended = Filter(states=tuple(ENDED), is_erased=False)
    return unsent, unsent + database.run(search.count, ended, MAX_ID)


def _carry_out(database: Database, tenant: str, order: Order) -> tuple[int, int]:
    database.run(pause, None, order)
    database.run(search.erase_stops_of_tenant, tenant)
    cancelled, erased, cancel = 0, 0, partial(interventions.cancel, order=order)
    for _ in range(_MOST_ROUNDS):  # Cancelling an effect may record a notification of that.
        if unsent := database.run(search.matching_ids, _UNSENT):
            cancelled += len(interventions.apply_to_all(database, unsent, cancel).changed)
    kept = database.run(search.matching_ids, Filter(is_erased=False))
    for start in range(0, len(kept), retention.BATCH):
        erased += database.run(_erase, kept[start : start + retention.BATCH], order)
    database.run(retention.erase_tenants_decisions, tenant)
    database.run(reports.drop_of_tenant, tenant)
    database.run(archive_files.order_tenants_erasure, tenant, order)
    return cancelled, erased


def _erase(tx: Transaction, ids: list[int], order: Order) -> int:
    guard_order(tx)
    free = retention.lock_no_longer_needed(tx, ids)
    retention.erase_effects(tx, free, order.actor, order.says("Erased"))
    return len(free)
