"""Each tenant's queue, and how it stands."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from oncebox.shared.jsontext import dumps
from oncebox.shared.tenants import in_scope
from oncebox.shared.transactions import Transaction
from oncebox_core.effects import Job
from oncebox_core.effects.causes import IS_FAILING, IS_HELD
from oncebox_core.effects.jobs import read_batch
from oncebox_core.effects.queue import IN_TENANT_QUEUE
from oncebox_core.stats import Need, needs

_IS_PAUSED = """EXISTS (SELECT FROM oncebox.tenant_pause p
    WHERE p.tenant = turn.tenant AND p.kind IN ('', :kind))"""


class DueTenants(Struct, frozen=True):
    """`after` is where to go on looking. It is empty once every tenant has been looked at."""

    tenants: list[str]
    after: str


def due_tenants(
    tx: Transaction, kind: str, states: Sequence[str], after: str, steps: int
) -> DueTenants:
    sql = "SELECT oncebox.due_tenants(:kind, CAST(:states AS text[]), :after, :steps)"
    return tx.decoded(
        DueTenants, sql, kind=kind, states=list(map(str, states)), after=after, steps=steps
    )


def lock_due_of_tenants(
    tx: Transaction,
    kind: str,
    version: int,
    states: Sequence[str],
    quotas: Mapping[str, int],
    limit: int,
) -> list[Job]:
    """Each tenant's oldest due effects, up to its quota, and tenant after tenant up to the limit."""
    if not (quotas and limit):
        return []
    queues = " UNION ALL ".join(
        f"""SELECT * FROM (
                SELECT * FROM oncebox.effect
                WHERE kind = :kind AND state = '{state}' AND tenant = turn.tenant AND {IN_TENANT_QUEUE}
                  AND due_at <= statement_timestamp()
                ORDER BY due_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED) {state}"""
        for state in states
    )
    # OFFSET 0 leaves out the paused tenants before any of their effects is read.
    return read_batch(
        tx,
        f"""SELECT own.* FROM (
                SELECT key AS tenant, value::integer AS quota
                FROM json_each_text(CAST(:quotas AS json)), LATERAL (SELECT key AS tenant) turn
                WHERE NOT {_IS_PAUSED} OFFSET 0) turn,
            LATERAL ({queues} LIMIT turn.quota) own
            WHERE EXISTS (SELECT FROM oncebox.kind WHERE name = :kind AND version = :version
                          AND paused_by IS NULL AND NOT removed)
            LIMIT :limit""",
        kind=kind,
        version=version,
        quotas=dumps(quotas),
        limit=limit,
    )


def has_due(tx: Transaction, kind: str, states: Sequence[str]) -> bool:
    """Whether any tenant that is not paused has work."""
    sql = f"""SELECT EXISTS (
                  SELECT FROM oncebox.effect turn
                  WHERE kind = :kind AND state = ANY (CAST(:states AS text[])) AND finished_at IS NULL
                    AND due_at <= statement_timestamp() AND NOT {_IS_PAUSED})"""
    return bool(tx.value(sql, kind=kind, states=list(states)))


def is_paused(tx: Transaction, kind: str, tenant: str) -> bool:
    """Whether the whole kind is, or this tenant's part of it."""
    sql = f"""SELECT paused_by IS NOT NULL OR {_IS_PAUSED}
              FROM oncebox.kind, (SELECT CAST(:tenant AS text) AS tenant) turn WHERE name = :kind"""
    return bool(tx.value(sql, kind=kind, tenant=tenant))


_RECENT_EFFECTS, _RECENT_SECONDS = 1000, 600


class TenantQueue(Struct, frozen=True):
    """A tenant's unfinished effects of one kind in one state. `reason` is that of the latest to move.

    `held` counts those that wait for someone to mend something, and not for another effect.
    """

    tenant: str
    kind: str
    state: str
    count: int
    due: int
    oldest_seconds: float
    held: int
    retried: int
    is_breaker_open: bool
    is_paused: bool
    reason: str | None

    @property
    def is_failing(self) -> bool:
        is_moving = self.state in ("ready", "running") or (
            self.state == "proposed" and self.due > 0
        )
        return self.retried > 0 or (self.is_breaker_open and is_moving)


def queues(tx: Transaction, kinds: tuple[str, ...] | None = None) -> list[TenantQueue]:
    return tx.objects(
        TenantQueue,
        f"""SELECT q.*, EXISTS (SELECT FROM oncebox.tenant_pause p
                                WHERE p.tenant = q.tenant AND p.kind IN ('', q.kind)) AS is_paused,
                   (q.tenant, k.breaker) IN (
                       SELECT tenant, substr(name, length(tenant) + 3) FROM oncebox.breaker
                       WHERE open_until IS NOT NULL) IS TRUE AS is_breaker_open,
                   (SELECT reason FROM oncebox.effect WHERE id = q.telling) AS reason
            FROM (SELECT tenant, kind, state, count(*), count(*) FILTER (WHERE due_at <= now()) AS due,
                         greatest(0, date_part('epoch', now() - min(waiting_since))) AS oldest_seconds,
                         count(*) FILTER (WHERE {IS_HELD}) AS held,
                         count(*) FILTER (WHERE {IS_FAILING}) AS retried,
                         max(id) FILTER (WHERE reason IS NOT NULL AND ({IS_HELD} OR tries > 0)) AS telling
                  FROM oncebox.effect
                  WHERE {IN_TENANT_QUEUE} AND {in_scope(tx)}
                    AND coalesce(kind = ANY (CAST(:kinds AS text[])), true)
                  GROUP BY 1, 2, 3) q
            JOIN oncebox.kind k ON k.name = q.kind ORDER BY q.tenant, q.kind, q.state""",
        kinds=None if kinds is None else list(kinds),
    )


def tenant_names(tx: Transaction) -> list[str]:
    """Every tenant that has recorded an effect. Each step skips through the index to the next."""
    if tx.tenants is not None:
        return [tenant for tenant in tx.tenants if tenant_exists(tx, tenant)]
    first = "SELECT tenant FROM oncebox.intent WHERE tenant <> '' {} ORDER BY tenant LIMIT 1"
    return tx.values(
        f"""WITH RECURSIVE known AS (
                ({first.format("")})
                UNION ALL SELECT ({first.format("AND tenant > known.tenant")}) FROM known
                WHERE tenant IS NOT NULL)
            SELECT tenant FROM known WHERE tenant IS NOT NULL"""
    )


def tenant_exists(tx: Transaction, tenant: str) -> bool:
    sql = """SELECT coalesce(
        (SELECT true FROM oncebox.intent WHERE tenant = :tenant AND tenant <> '' ORDER BY id LIMIT 1),
        (SELECT true FROM oncebox.archived_shape WHERE tenant = :tenant AND tenant <> '' LIMIT 1))"""
    return bool(tx.value(sql, tenant=tenant))


def succeeding(tx: Transaction) -> dict[str, int]:
    """For each kind, how many tenants are among its latest effects that were done."""
    return tx.decoded(
        dict[str, int],
        f"""SELECT coalesce(json_object_agg(name, (
                SELECT count(DISTINCT tenant) FILTER (WHERE state = 'done') FROM (
                    SELECT tenant, state FROM oncebox.effect
                    WHERE kind = k.name AND {in_scope(tx)}
                      AND NOT erased AND finished_at > now() - interval '{_RECENT_SECONDS}s'
                    ORDER BY finished_at DESC LIMIT {_RECENT_EFFECTS}) latest)), '{{}}')::text
            FROM oncebox.kind k WHERE per_tenant""",
    )


@dataclass(frozen=True, slots=True)
class Pause:
    """An empty kind stands for all."""

    tenant: str
    kind: str
    paused_by: str
    reason: str | None


@dataclass(frozen=True, slots=True)
class TenantStatus:
    """`held` and `failing` have a reason for each kind that is so. `breakers` are kinds too."""

    tenant: str
    backlog: int
    awaiting_approval: int
    in_doubt: int
    breakers: list[str]
    held: dict[str, str]
    failing: dict[str, str]
    paused: list[Pause] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)

    @property
    def is_troubled(self) -> bool:
        return bool(self.paused) or any(each.cause != "approval" for each in self.needs)


def standings(tx: Transaction, kinds: tuple[str, ...] | None = None) -> list[TenantStatus]:
    """Every tenant, with those in trouble first."""
    by_tenant: dict[str, list[TenantQueue]] = defaultdict(list)
    pauses: dict[str, list[Pause]] = defaultdict(list)
    for queue in queues(tx, kinds):
        by_tenant[queue.tenant].append(queue)
    paused = f"SELECT * FROM oncebox.tenant_pause WHERE {in_scope(tx)} ORDER BY kind"
    for pause in tx.objects(Pause, paused):
        if kinds is None or pause.kind in ("", *kinds):
            pauses[pause.tenant].append(pause)
    needed: dict[str | None, list[Need]] = defaultdict(list)
    for need in needs(tx, kinds):
        needed[need.tenant].append(need)
    names = {*tenant_names(tx), *by_tenant, *pauses}
    found = [_standing(t, by_tenant[t], pauses[t], needed[t]) for t in names]
    return sorted(found, key=lambda each: (not each.is_troubled, each.tenant))


def _standing(
    tenant: str, own: list[TenantQueue], pauses: list[Pause], needed: list[Need]
) -> TenantStatus:
    counts: Counter[str] = Counter()
    for queue in own:
        counts[queue.state] += queue.count
    reasons = {q.kind: q.reason for q in own if q.reason and q.state in ("in_doubt", "ready")}
    return TenantStatus(
        tenant,
        counts.total(),
        counts["awaiting_approval"],
        counts["in_doubt"],
        sorted({q.kind for q in own if q.is_breaker_open}),
        {q.kind: q.reason or "" for q in own if q.held},
        {q.kind: reasons.get(q.kind, "Its provider is failing.") for q in own if q.is_failing},
        pauses,
        needed,
    )
