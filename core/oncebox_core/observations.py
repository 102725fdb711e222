"""What Oncebox would have done with the calls that it only observed."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from msgspec import Struct

from oncebox.shared.jsontext import dumps
from oncebox.shared.tenants import in_scope, kinds_in_scope
from oncebox.shared.transactions import Transaction
from oncebox_core.catalog import require_kind
from oncebox_core.effects import Job
from oncebox_core.effects.jobs import read_batch
from oncebox_core.effects.search import IS_OF_CALLER

Would = Literal["allowed", "absorbed", "stopped", "reviewed", "denied", "held"]
FINDINGS: tuple[Would, ...] = ("absorbed", "stopped", "reviewed", "denied", "held")
_EXAMPLES = 3


def take_unjudged(tx: Transaction, kind: str, limit: int, seconds: float) -> list[Job]:
    """Observed calls that have not been through the gate. Other dispatchers leave them for these seconds."""
    jobs = read_batch(
        tx,
        """SELECT * FROM oncebox.effect WHERE id = ANY (ARRAY(
               SELECT effect_id FROM oncebox.observation WHERE kind = :kind AND look_at <= statement_timestamp()
               ORDER BY look_at LIMIT :limit FOR UPDATE SKIP LOCKED)) ORDER BY id""",
        kind=kind,
        limit=limit,
    )
    if jobs:
        tx.values(
            """UPDATE oncebox.observation SET look_at = clock_timestamp() + make_interval(secs => :seconds)
               WHERE effect_id = ANY (CAST(:ids AS bigint[]))""",
            ids=[job.id for job in jobs],
            seconds=float(seconds),
        )
    return jobs


class Finding(Struct, frozen=True):
    """The gate's verdict on an observed call. `detail` has the facts, which `simulate` replays."""

    id: int
    would: Would
    reason: str | None
    detail: dict[str, object] | None


def store_findings(tx: Transaction, findings: Sequence[Finding], actor: str) -> None:
    """A repeat would never have reached the gate, so it stays a repeat. A denial outweighs a review."""
    tx.values(
        """WITH judged AS (
               UPDATE oncebox.observation o SET look_at = NULL, would = CASE
                   WHEN o.would IS NULL OR o.would = 'reviewed' AND f.would = 'denied' THEN f.would
                   ELSE o.would END
               FROM jsonb_to_recordset(CAST(:findings AS jsonb))
                   AS f (id bigint, would text, reason text, detail jsonb)
               WHERE o.effect_id = f.id AND o.look_at IS NOT NULL RETURNING f.*, o.would = f.would AS counts)
           INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, reason, detail)
           SELECT e.id, e.revision, e.attempt, 'observed', :actor,
                  CASE WHEN counts THEN rtrim(format('It would have been %s. %s', would, judged.reason)) END,
                  detail
           FROM judged JOIN oncebox.effect e USING (id) WHERE NOT e.erased""",
        findings=dumps(findings),
        actor=actor,
    )


class Example(Struct, frozen=True):
    id: int
    would: str
    key: str
    payload: object
    reason: str | None


class Observed(Struct, frozen=True):
    """One caller's calls of one kind. `unjudged` wait for a dispatcher to apply the kind's rules."""

    kind: str
    caller: str
    calls: int
    absorbed: int
    stopped: int
    reviewed: int
    denied: int
    held: int
    unjudged: int
    examples: list[Example]


def report(
    tx: Transaction,
    since: datetime,
    kinds: tuple[str, ...] | None = None,
    caller: str | None = None,
) -> list[Observed]:
    """A caller is a gateway's, or else a role or a token, with the `name` of its block if that has one."""
    for kind in kinds or ():
        require_kind(tx, kind)
    counts = ", ".join(f"count(*) FILTER (WHERE would = '{each}') AS {each}" for each in FINDINGS)
    return tx.objects(
        Observed,
        f"""WITH seen AS (
                SELECT i.id, o.kind, o.would,
                       coalesce(i.run ->> 'caller',
                                concat_ws(' as ', i.recorded_by, i.run ->> 'agent')) AS caller
                FROM oncebox.observation o JOIN oncebox.intent i ON i.id = o.effect_id
                WHERE i.created_at >= :since AND {in_scope(tx, "i.tenant")}
                  AND coalesce(o.kind = ANY (CAST(:kinds AS text[])), true)
                  AND (CAST(:caller AS text) IS NULL OR {IS_OF_CALLER})
            ), ranked AS (
                SELECT *, row_number() OVER (PARTITION BY kind, caller, would ORDER BY id DESC) AS place
                FROM seen)
            SELECT kind, caller, count(*) AS calls, {counts}, count(*) FILTER (WHERE would IS NULL) AS unjudged,
                   coalesce(json_agg((
                       SELECT json_build_object(
                           'id', i.id, 'would', would, 'key', i.event_key, 'payload', i.payload, 'reason', (
                               SELECT reason FROM oncebox.history
                               WHERE effect_id = i.id AND event = 'observed' AND reason IS NOT NULL
                               ORDER BY id + 0 DESC LIMIT 1))
                       FROM oncebox.intent i WHERE i.id = ranked.id) ORDER BY would, id DESC)
                       FILTER (WHERE place <= {_EXAMPLES} AND would <> 'allowed'), '[]') AS examples
            FROM ranked GROUP BY kind, caller ORDER BY kind, caller""",
        since=since,
        caller=caller,
        kinds=None if kinds is None else list(kinds),
    )


def is_any_observed(tx: Transaction) -> bool:
    """Whether any kind is observed now, or has been."""
    return bool(
        tx.value(
            f"""SELECT EXISTS (SELECT FROM oncebox.kind WHERE observe AND {kinds_in_scope(tx)})
                    OR {tx.tenants is None} AND EXISTS (SELECT FROM oncebox.observation)"""
        )
    )
