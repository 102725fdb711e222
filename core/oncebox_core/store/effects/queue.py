"""Take due effects from the queue, and move each to where the gate sends it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec

from oncebox._jsontext import dumps
from oncebox._postgres.transactions import Db, decode, id_array
from oncebox_core.store.effects.transitions import Move, Transition


class Job(msgspec.Struct):
    """An effect as a dispatcher sees it. `now` is the database's clock when it was read."""

    id: int
    kind: str
    key: str
    event_key: str
    state: str
    reason: str | None
    revision: int
    generation: int
    attempt: int
    tries: int
    retried_for: float
    catalog_version: int | None
    provider_key: str | None
    reached: bool
    lease_id: int | None
    progress: Any
    late_confirmation: dict[str, Any] | None
    facts: dict[str, Any] | None
    results: dict[str, Any] | None
    verdict: dict[str, Any] | None
    approvals: list[dict[str, Any]] | None
    gated_at: datetime | None
    waiting_since: datetime
    waits_for: int | None
    subject: str | None
    erased: bool
    is_being_undone: bool
    result: Any
    payload: msgspec.Raw
    run: dict[str, Any] | None
    created_at: datetime
    state_since: datetime
    doubt_since: datetime | None
    now: datetime

    @property
    def frozen(self) -> bool:
        """Whether it may have been sent, and so must render the same bytes again."""
        return self.doubt_since is not None or (self.progress is not None and self.state == "ready")

    def in_doubt_for(self, later: float = 0) -> float | None:
        """Seconds since the first attempt whose outcome is unknown, as of `later` seconds on."""
        return (self.now - self.doubt_since).total_seconds() + later if self.doubt_since else None

    def standing(self) -> dict[str, Any]:
        """The fields of a `Move` that say what was judged."""
        return {
            "id": self.id,
            "from_state": self.state,
            "revision": self.revision,
            "attempt": self.attempt,
        }


def read_jobs(db: Db, effects: str, **params: Any) -> list[Job]:
    """`effects` selects whole rows of `oncebox.effect`."""
    jobs = db.value(
        f"""SELECT json_agg(job)::text FROM (
                SELECT e.id, e.kind, i.idempotency_key AS key, i.event_key, e.state, e.reason,
                       e.revision, e.generation, e.attempt, e.tries, e.retried_for,
                       e.catalog_version, e.provider_key, e.reached, e.lease_id, e.progress,
                       coalesce(e.correction, i.payload) AS payload, i.run, i.created_at,
                       e.facts, e.results, e.verdict, e.approvals, e.gated_at, e.result,
                       e.waiting_since, e.waits_for, e.subject, e.erased,
                       i.event_key IN (SELECT event_key FROM oncebox.undo) AS is_being_undone,
                       e.late_confirmation, e.state_since, e.doubt_since,
                       statement_timestamp() AS now
                FROM ({effects}) e,
                LATERAL (SELECT * FROM oncebox.intent WHERE id = e.id OFFSET 0) i
            ) job""",
        **params,
    )
    return decode(list[Job], jobs) if jobs else []


def read_job(db: Db, effect_id: int) -> Job:
    (job,) = read_jobs(db, "SELECT * FROM oncebox.effect WHERE id = :id", id=effect_id)
    return job


def guard_transaction(db: Db, lease_seconds: float) -> None:
    """Make the commit durable, and free the locked rows should this process freeze.

    A queue's statistics are always out of date, so the planner is held to index lookups.
    """
    db.values(
        """SELECT set_config('idle_in_transaction_session_timeout', :lease_ms, true),
                  set_config('enable_seqscan', 'off', true),
                  set_config('enable_bitmapscan', 'off', true),
                  set_config('enable_hashjoin', 'off', true),
                  set_config('enable_mergejoin', 'off', true),
                  set_config('jit', 'off', true),
                  CASE WHEN current_setting('synchronous_commit') = 'off'
                       THEN set_config('synchronous_commit', 'on', true) END""",
        lease_ms=str(int(max(lease_seconds, 5) * 1000)),
    )


def lock_due(db: Db, kind: str, version: int, states: Sequence[str], limit: int) -> list[Job]:
    """The oldest due effects of each state in turn. None if the kind is paused or has changed."""
    queues = " UNION ALL ".join(
        f"""SELECT * FROM (
                SELECT * FROM oncebox.effect
                WHERE kind = :kind AND state = '{state}' AND finished_at IS NULL
                  AND due_at <= statement_timestamp()
                ORDER BY due_at LIMIT :limit FOR NO KEY UPDATE SKIP LOCKED) {state}"""
        for state in states
    )
    return read_jobs(
        db,
        f"""SELECT * FROM ({queues}) due
            WHERE EXISTS (SELECT FROM oncebox.kind WHERE name = :kind AND version = :version
                          AND paused_by IS NULL AND NOT removed)
            LIMIT :limit""",
        kind=kind,
        version=version,
        limit=limit,
    )


class Start(Move, kw_only=True):
    catalog_version: int
    provider_key: str


_START = Transition(
    fields="catalog_version integer, provider_key text",
    changes="""attempt = e.attempt + 1, tries = e.tries + 1, lease_id = :lease_id,
               due_at = clock_timestamp() + make_interval(secs => :lease_seconds),
               catalog_version = m.catalog_version, provider_key = m.provider_key""",
)


def start(db: Db, moves: list[Start], actor: str, lease_id: int, lease_seconds: float) -> set[int]:
    return _START.apply(db, moves, actor, lease_id=lease_id, lease_seconds=lease_seconds)


class Stop(Move, kw_only=True):
    """The gate did not let an effect through: it is held, rejected or left in doubt."""

    delay: float = 0
    correctable: bool = False


_STOP = Transition(
    fields="delay float8, correctable boolean",
    changes="""due_at = CASE WHEN m.event = 'regated' THEN e.waiting_since
                        ELSE clock_timestamp() + make_interval(secs => coalesce(m.delay, 0)) END,
               correctable = m.correctable IS TRUE AND NOT e.reached,
               catalog_version = CASE WHEN m.to_state = 'rejected' THEN :version
                                      ELSE e.catalog_version END""",
)


def stop(db: Db, moves: list[Stop], actor: str, version: int) -> set[int]:
    return _STOP.apply(db, moves, actor, version=version)


def postpone(db: Db, ids: list[int], seconds: float) -> None:
    """Look at locked effects again later. Nothing has changed, so nothing enters their history."""
    if ids:
        db.values(
            """UPDATE oncebox.effect
               SET due_at = clock_timestamp() + make_interval(secs => :seconds)
               WHERE id = ANY (CAST(:ids AS bigint[]))""",
            ids=id_array(ids),
            seconds=seconds,
        )


def lock_unmoved(db: Db, jobs: list[Job]) -> set[int]:
    """Lock those effects that still stand exactly as they were read."""
    return set(
        db.values(
            """SELECT e.id
               FROM jsonb_to_recordset(CAST(:seen AS jsonb))
                   AS seen (id bigint, revision integer, since timestamptz)
               JOIN oncebox.effect e ON e.id = seen.id
               WHERE (e.revision, e.state_since) = (seen.revision, seen.since)
               FOR NO KEY UPDATE OF e SKIP LOCKED""",
            seen=dumps(
                [{"id": j.id, "revision": j.revision, "since": j.state_since} for j in jobs]
            ),
        )
    )
