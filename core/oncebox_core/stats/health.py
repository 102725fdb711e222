"""How each kind, each dispatcher and the server stand now, and what needs a person."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby

from msgspec import Struct

from oncebox.shared.jsontext import dumps, loads
from oncebox.shared.tenants import in_scope, kinds_in_scope
from oncebox.shared.transactions import Transaction
from oncebox_core import failover
from oncebox_core.effects.causes import CAUSES, IS_LIVE, CauseName

NO_CAP = 2**62


@dataclass(frozen=True, slots=True)
class Backlog:
    """Age counts from recording, `run_at` or a person's retry; for what needs a person, from then."""

    count: int
    oldest_seconds: float


@dataclass(frozen=True, slots=True)
class KindHealth:
    """`window_seconds` is the least time left in which an unknown outcome can be repeated safely."""

    name: str
    removed: bool
    per_tenant: bool
    paused_by: str | None
    pause_reason: str | None
    is_rewound: bool
    is_breaker_open: bool
    dispatchers: int
    in_place: bool
    needs_dispatcher: bool
    lacks_secret: bool
    backlog: dict[str, Backlog]
    due: int
    window_seconds: float | None

    @property
    def unfinished(self) -> int:
        return sum(each.count for each in self.backlog.values())


def prefer_indexes(tx: Transaction) -> None:
    """The few unfinished effects must be found by their indexes, whatever the statistics say."""
    tx.values(
        """SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true),
                  set_config('enable_bitmapscan', 'off', true)"""
    )


def kind_health(tx: Transaction, cap: int = NO_CAP) -> list[KindHealth]:
    """Each count stops at `cap`."""
    prefer_indexes(tx)
    unfinished = (
        f"FROM oncebox.effect e WHERE e.kind = k.name AND e.finished_at IS NULL AND {in_scope(tx)}"
    )
    # Who paused a whole kind, and why, may concern other tenants.
    pause = (
        "k.paused_by, k.pause_reason"
        if tx.tenants is None
        else "CASE WHEN k.paused_by IS NOT NULL THEN 'an operator' END AS paused_by, NULL AS pause_reason"
    )
    return tx.objects(
        KindHealth,
        f"""SELECT k.name, k.removed, k.per_tenant, {pause}, k.in_place,
                   k.is_gated OR NOT k.in_place AS needs_dispatcher,
                   oncebox.is_held(k.name) AS is_rewound,
                   -- A breaker stays open while no effect can probe it, but then it blocks nothing.
                   EXISTS (SELECT FROM oncebox.breaker WHERE name = k.breaker AND {in_scope(tx)}
                           AND (open_until > now() OR open_until IS NOT NULL AND states.moving > 0))
                       AS is_breaker_open,
                   EXISTS (SELECT FROM oncebox.dispatcher WHERE lacks ? k.name AND {IS_LIVE})
                       AS lacks_secret,
                   (SELECT count(*) FROM oncebox.dispatcher WHERE k.name = ANY (kinds) AND {IS_LIVE})
                       AS dispatchers,
                   states.*
            FROM oncebox.kind k, LATERAL (
                SELECT json_object_agg(state, json_build_object('count', count, 'oldest_seconds',
                           greatest(0, date_part('epoch', now() - since)))) AS backlog,
                       coalesce(sum(due) FILTER (WHERE state IN ('proposed', 'ready')
                                                 AND k.paused_by IS NULL AND NOT k.removed
                                                 AND (NOT k.in_place OR k.is_gated AND state = 'proposed')
                                                ), 0)::bigint AS due,
                       sum(CASE state WHEN 'proposed' THEN due ELSE count END)
                           FILTER (WHERE state IN ('proposed', 'ready', 'running')) AS moving,
                       date_part('epoch', min(window_closes_at) - now()) AS window_seconds
                FROM (
                    -- This queue is the longest, as it holds what is scheduled, so only its index is read.
                    SELECT 'proposed' AS state, count(*), count(*) FILTER (WHERE due_at <= now()) AS due,
                           min(due_at) AS since, NULL::timestamptz AS window_closes_at
                    FROM (SELECT due_at {unfinished} AND e.state = 'proposed'
                          ORDER BY due_at LIMIT :cap) e
                    UNION ALL
                    SELECT queue.state, found.*
                    FROM unnest(ARRAY['waiting', 'awaiting_approval', 'ready', 'running',
                                      'accepted', 'in_doubt'])
                        AS queue (state), LATERAL (
                        SELECT count(*), count(*) FILTER (WHERE due_at <= now()),
                               min(CASE WHEN state IN ('awaiting_approval', 'accepted', 'in_doubt')
                                        THEN state_since ELSE waiting_since END),
                               min(doubt_since + (SELECT remembered_for FROM oncebox.kind_version
                                                  WHERE kind = k.name AND version = e.catalog_version))
                                   FILTER (WHERE doubt_since IS NOT NULL AND state <> 'in_doubt')
                        FROM (SELECT e.* {unfinished} AND e.state = queue.state
                              ORDER BY due_at LIMIT :cap) e) found
                ) by_state) states
            WHERE {kinds_in_scope(tx)} ORDER BY k.name""",
        cap=cap,
    )


class Presence(Struct, frozen=True):
    """`lacks` has, for a kind, why each of its ${...} references cannot be read there.

    `hung` has the kinds whose slots are all taken by calls that outlived their timeout. Where that is
    so of one tenant's share, the name is `scoped` to that tenant.
    """

    name: str
    kinds: list[str]
    lacks: dict[str, list[str]]
    version: str | None
    hung: list[str]
    queue: str | None = None


def announce_dispatcher(tx: Transaction, presence: Presence) -> None:
    tx.values(
        """WITH gone AS (
               DELETE FROM oncebox.dispatcher WHERE name IN (
                   SELECT name FROM oncebox.dispatcher
                   WHERE name <> :name AND seen_at < now() - interval '1h' FOR UPDATE SKIP LOCKED))
           INSERT INTO oncebox.dispatcher (name, kinds, seen_at, lacks, version, hung, queue)
           VALUES (:name, CAST(:kinds AS text[]), clock_timestamp(), CAST(:lacks AS jsonb), :version,
                   CAST(:hung AS text[]), :queue)
           ON CONFLICT (name) DO UPDATE
           SET (kinds, seen_at, lacks, hung)
               = (excluded.kinds, excluded.seen_at, excluded.lacks, excluded.hung)""",
        hung=presence.hung,
        queue=presence.queue,
        name=presence.name,
        kinds=presence.kinds,
        lacks=dumps(presence.lacks),
        version=presence.version,
    )


def touch_dispatcher(tx: Transaction, name: str) -> bool:
    """Say that nothing has changed. Returns False if the row is gone, and must be announced again."""
    sql = "UPDATE oncebox.dispatcher SET seen_at = clock_timestamp() WHERE name = :name RETURNING name"
    return bool(tx.values(sql, name=name))


def retire_dispatcher(tx: Transaction, name: str) -> None:
    tx.values("DELETE FROM oncebox.dispatcher WHERE name = :name", name=name)


def live_dispatchers(tx: Transaction) -> list[Presence]:
    return tx.objects(Presence, f"SELECT * FROM oncebox.dispatcher WHERE {IS_LIVE} ORDER BY name")


def served_kinds(tx: Transaction) -> list[str]:
    return sorted({kind for each in live_dispatchers(tx) for kind in each.kinds})


def is_answering(tx: Transaction, name: str) -> bool:
    """Whether it has missed no more than one heartbeat."""
    sql = "SELECT seen_at > clock_timestamp() - interval '11s' FROM oncebox.dispatcher WHERE name = :name"
    return bool(tx.value(sql, name=name))


class OpenTransaction(Struct, frozen=True):
    """`pid` is None for a prepared transaction, whose name is then in `application`."""

    pid: int | None
    role: str | None
    application: str | None
    seconds: float


def oldest_transaction(tx: Transaction) -> OpenTransaction | None:
    """While a snapshot is held, every claim must step over the rows that died since.

    A role without pg_read_all_stats sees only its own.
    """
    return tx.object(
        OpenTransaction,
        """SELECT pid, usename AS role, application_name AS application,
                  date_part('epoch', clock_timestamp() - xact_start) AS seconds
           FROM pg_stat_activity
           WHERE datname = current_database() AND pid <> pg_backend_pid()
             AND backend_type = 'client backend' AND xact_start IS NOT NULL
             AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
           UNION ALL
           SELECT NULL, owner, gid, date_part('epoch', clock_timestamp() - prepared)
           FROM pg_prepared_xacts WHERE database = current_database()
           ORDER BY seconds DESC LIMIT 1""",
    )


def sees_all_transactions(tx: Transaction) -> bool:
    return bool(tx.value("SELECT pg_has_role('pg_read_all_stats', 'USAGE')"))


def server_settings(tx: Transaction, *names: str) -> dict[str, str]:
    found = tx.value(
        """SELECT json_object_agg(name, current_setting(name))::text
           FROM unnest(CAST(:names AS text[])) name""",
        names=list(names),
    )
    return dict(loads(found))


def has_only_asynchronous_replicas(tx: Transaction) -> bool:
    return bool(
        tx.value(
            """SELECT current_setting('synchronous_standby_names') = ''
                      AND EXISTS (SELECT FROM pg_stat_replication)"""
        )
    )


def is_neon(tx: Transaction) -> bool:
    return bool(tx.value("SELECT current_setting('neon.timeline_id', true)"))


def may_read_tables(tx: Transaction) -> bool:
    return bool(tx.value("SELECT has_table_privilege('oncebox.effect', 'SELECT')"))


# There is one list of what needs a person. An item stays until it is mended or dismissed, however old it is.
@dataclass(frozen=True, slots=True)
class Need:
    """`count` effects have this cause, and a search with `need` lists them. `flagged` counts reports.

    `kind` and `tenant` are None where it is of none, or of several.
    """

    cause: CauseName
    kind: str | None
    tenant: str | None
    count: int
    oldest_seconds: float
    what: str = ""
    advice: str = ""


def needs(tx: Transaction, kinds: tuple[str, ...] | None = None) -> list[Need]:
    """By cause, kind and tenant, with the gravest cause first."""
    prefer_indexes(tx)
    parts = [
        f"""SELECT '{name}' AS cause, k.name AS kind, found.* FROM oncebox.kind k, LATERAL (
                SELECT e.tenant, count(*), min(e.state_since) AS since FROM oncebox.effect e
                WHERE e.kind = k.name AND {in_scope(tx, "e.tenant")} AND {cause.condition} GROUP BY 1) found"""
        for name, cause in CAUSES.items()
        if name != "flagged"
    ]
    parts.append(
        f"""SELECT 'flagged', kind, tenant, count(*), min(at) FROM oncebox.report
            WHERE flag IS NOT NULL AND {in_scope(tx)} GROUP BY 2, 3"""
    )
    found = tx.objects(
        Need,
        f"""SELECT cause, kind, nullif(tenant, '') AS tenant, count,
                   greatest(0, date_part('epoch', now() - since)) AS oldest_seconds
            FROM ({" UNION ALL ".join(parts)}) every
            WHERE coalesce(kind = ANY (CAST(:kinds AS text[])), true) ORDER BY kind, tenant""",
        kinds=None if kinds is None else list(kinds),
    )
    if failover.is_rewound(tx) and not any(each.cause == "recovery" for each in found):
        found.append(Need("recovery", None, None, 0, 0))
    return [
        replace(each, what=cause.what, advice=cause.advice)
        for name, cause in CAUSES.items()
        for each in found
        if each.cause == name
    ]


def by_cause(found: Iterable[Need]) -> list[Need]:
    """The same list, with each cause's kinds and tenants added up."""
    summed = []
    for _, alike in groupby(found, lambda each: each.cause):
        first, *others = every = list(alike)
        summed.append(
            replace(
                first,
                kind=None if any(each.kind != first.kind for each in others) else first.kind,
                tenant=None
                if any(each.tenant != first.tenant for each in others)
                else first.tenant,
                count=sum(each.count for each in every),
                oldest_seconds=max(each.oldest_seconds for each in every),
            )
        )
    return summed
