"""Each way in which an effect's row changes with its state.

A class holds what the change needs. Its `CHANGES` sets columns of the effect `e` from the move `m`.
`write_moves` sets the state, the reason and their times for all of them.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, Literal, Self

import msgspec
from msgspec import Struct

from oncebox.shared.jsontext import dumps, loads
from oncebox.shared.transactions import Hot, Transaction, id_array
from oncebox.states import UNSUCCESSFUL
from oncebox_core.effects.jobs import PARTLY_DELIVERED, Job

# A held effect waits for a fault to pass, for its subject, or for another effect to arrive, end or succeed.
HoldType = Literal["fault", "subject", "arrival", "ending", "success"]
DUE_NOW = "due_at = clock_timestamp()"
_DUE_AFTER_DELAY = "due_at = clock_timestamp() + make_interval(secs => coalesce(m.delay, 0))"
CORRECT = """correction = coalesce(m.correction, e.correction),
              revision = e.revision + (m.correction IS NOT NULL)::integer"""


def with_progress(reason: str | None, to_state: str, progress: Any) -> str | None:
    """An unsuccessful end would otherwise suggest that nothing was done."""
    if progress and to_state in UNSUCCESSFUL:
        return f"{reason or ''} {PARTLY_DELIVERED}".lstrip()
    return reason


class Move(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One effect's change. It applies only if the effect still stands where it was judged."""

    CHANGES: ClassVar[str] = DUE_NOW
    GUARD: ClassVar[str] = "true"

    id: int
    from_state: str
    revision: int
    attempt: int
    to_state: str
    event: str
    reason: str | None = None
    detail: dict[str, Any] | None = None

    @classmethod
    def of(
        cls, job: Job, to_state: str, event: str, reason: str | None = None, **more: Any
    ) -> Self:
        """The move of an effect from where it stood when it was read."""
        more |= {"id": job.id, "revision": job.revision, "attempt": job.attempt}
        reason = with_progress(reason, to_state, job.progress)
        return cls(from_state=job.state, to_state=to_state, event=event, reason=reason, **more)

    @classmethod
    def after_writing(cls, tx: Transaction, moved: list[Any]) -> None:
        """Does whatever else these moves need, in the same transaction."""


class Held(Move, kw_only=True):
    """The effect is looked at again after `delay`, or when what `hold_key` names has passed.

    `is_news` is false if it was already held for this reason. With `is_paced`, a backlog may add delay.
    """

    # An effect that may have been sent stays `ready`, and keeps the version that it was sent under.
    CHANGES = f"""{_DUE_AFTER_DELAY}, hold_type = m.hold_type, hold_key = m.hold_key,
        catalog_version = CASE m.to_state
        WHEN 'waiting' THEN (SELECT version FROM oncebox.kind WHERE name = e.kind)
        ELSE e.catalog_version END"""

    delay: float
    hold_type: HoldType
    hold_key: str
    is_news: bool
    is_paced: bool = True


class Unmasked(Move, kw_only=True):
    """The masks in its payload have given way to the values that they stood for."""

    CHANGES = f"{DUE_NOW}, {CORRECT}, masks = NULL"

    correction: dict[str, Any]


class Rerendered(Move, kw_only=True):
    """A held notification's payload could be rendered at last."""

    CHANGES = f"""{DUE_NOW}, {CORRECT}, unmade = NULL,
                  masks = nullif(ARRAY(SELECT jsonb_array_elements_text(m.masks)), '{{}}')"""

    correction: dict[str, Any]
    masks: list[str]


class Rejected(Move, kw_only=True):
    """The payload is at fault, so the agent may replace it, unless it has reached the provider."""

    CHANGES = f"{DUE_NOW}, correctable = NOT e.reached, catalog_version = m.catalog_version"

    catalog_version: int


class Regated(Move, kw_only=True):
    """The effect keeps its place in the queue. At the back, it could be stale again by its turn."""

    CHANGES = "due_at = e.waiting_since"


class Judged(Move, kw_only=True):
    """The gate's verdict. With `is_new_request`, approvers were shown something else."""

    # An effect that has been through the gate before keeps its place, as in `Regated`.
    CHANGES = """due_at = CASE WHEN m.to_state = 'ready' AND e.gated_at IS NOT NULL
                          THEN e.waiting_since ELSE clock_timestamp() END,
                 correctable = m.correctable IS TRUE AND NOT e.reached,
                 revision = e.revision + (m.is_new_request IS TRUE)::integer,
                 catalog_version = m.catalog_version, gated_at = clock_timestamp(),
                 facts = coalesce(m.facts, e.facts), results = coalesce(m.results, e.results),
                 verdict = coalesce(m.verdict, e.verdict),
                 approvals = coalesce(m.approvals, e.approvals)"""

    catalog_version: int
    correctable: bool = False
    facts: dict[str, Any] | None = None
    results: dict[str, Any] | None = None
    verdict: dict[str, Any] | None = None
    approvals: list[dict[str, Any]] | None = None
    is_new_request: bool = False


class Started(Move, kw_only=True):
    """A claim. While the effect runs, `due_at` is the end of its lease."""

    CHANGES = """attempt = e.attempt + 1, tries = e.tries + 1, lease_id = m.lease_id,
                 due_at = clock_timestamp() + make_interval(secs => m.lease_seconds),
                 catalog_version = m.catalog_version, provider_key = m.provider_key,
                 account = m.account, credentials = m.credentials"""

    lease_id: int
    lease_seconds: float
    catalog_version: int
    provider_key: str
    account: str | None = None
    credentials: str | None = None


class Settlement(Move, kw_only=True):
    """The end of an attempt. `event` is its outcome, and `doubt` says that it may have acted.

    `lingers_for` is how long its call counts as alive, where that could not be stopped.
    """

    GUARD = "e.lease_id = m.lease_id AND (e.late_confirmation IS NULL OR m.to_state = 'done')"
    # While an effect runs, state_since is the moment of its claim, which is when doubt begins.
    CHANGES = f"""{_DUE_AFTER_DELAY}, lease_id = NULL, late_confirmation = NULL,
        doubt_since = CASE WHEN m.doubt THEN coalesce(e.doubt_since, e.state_since) END,
        reached = e.reached OR m.doubt IS TRUE OR m.progress IS NOT NULL
                  OR m.event IN ('confirmed', 'accepted', 'refused'),
        retried_for = coalesce(m.retried_for, e.retried_for),
        reply = coalesce(m.reply, CASE WHEN m.to_state <> 'done' THEN e.reply END),
        alive_until = coalesce(clock_timestamp() + make_interval(secs => m.lingers_for), e.alive_until),
        result = m.result, progress = coalesce(m.progress, e.progress)"""

    lease_id: int
    doubt: bool = False
    delay: float = 0
    retried_for: float = 0
    lingers_for: float = 0
    is_outage: bool = False
    is_a_bug: bool = False
    may_be_probe: bool = True
    reply: Any = None
    result: Any = None
    progress: Any = None


class Finding(Move, kw_only=True):
    """A lookup's answer. If it settles nothing, the provider is asked after `delay`.

    `waited` is the time that counts towards `give_up_after`.
    """

    CHANGES = f"""{_DUE_AFTER_DELAY},
        result = CASE WHEN m.to_state <> 'failed' THEN coalesce(m.result, e.result) END,
        doubt_since = CASE WHEN m.to_state = 'in_doubt' THEN e.doubt_since END,
        retried_for = e.retried_for + coalesce(m.waited, 0)"""

    delay: float = 0
    waited: float = 0
    result: Any = None


_SQL_TYPES = {
    int: "bigint",
    float: "float8",
    bool: "boolean",
    str: "text",
    HoldType: "text",
    str | None: "text",
    int | None: "bigint",
}
# A move applies only if the row is as it was when the move was decided. Otherwise it is dropped.
FENCE = "(e.state, e.revision, e.attempt) = (m.from_state, m.revision, m.attempt)"
_IS_FOLLOWED = "(SELECT is_needed FROM oncebox.follow_up_rule(e, m.from_state))"
_SHARES = """, given_back AS (
    UPDATE oncebox.spending SET amount = 0, returned = amount + returned WHERE effect_id = ANY (ARRAY(
        SELECT id FROM moved WHERE oncebox.did_not_happen(state)))
), taken_again AS (
    UPDATE oncebox.spending SET amount = amount + returned, returned = 0 WHERE effect_id = ANY (ARRAY(
        SELECT id FROM moved WHERE oncebox.did_not_happen(from_state) AND state <> 'proposed')))"""


class Written(Struct, frozen=True):
    """`followed` are those of `moved` whose new state sets something off, such as a notification."""

    moved: set[int]
    followed: list[int]


def write_moves(tx: Transaction, moves: Sequence[Move], actor: str) -> Written:
    """The moves must be of one class. A locked row is passed over, so that none stalls its batch."""
    ids = id_array(move.id for move in moves)
    answer = tx.value(_statement(type(moves[0])), moves=dumps(moves), ids=ids, actor=actor)
    moved, followed = loads(answer)
    return Written(set(moved or ()), followed or [])


@cache
def _statement(shape: type[Move]) -> str:
    columns = ", ".join(
        f"{field.name} {_SQL_TYPES.get(field.type, 'jsonb')}"
        for field in msgspec.structs.fields(shape)
    )
    # A claim sets nothing off and moves no budget share, and even unused parts would delay its call.
    is_claim = shape is Started
    # IS TRUE hides a condition from the planner. It then finds each row by its id, and cannot
    # choose to scan the queue's index for the state.
    # The ids are a subquery, so that one plan serves batches of any size and can be kept.
    return Hot(f"""
        WITH free AS MATERIALIZED (
            SELECT id FROM oncebox.effect WHERE id = ANY ((SELECT CAST(:ids AS bigint[]))::bigint[])
            FOR NO KEY UPDATE SKIP LOCKED
        ), moved AS (
            UPDATE oncebox.effect e
            SET state = m.to_state,
                state_since = CASE WHEN e.state = m.to_state
                                   THEN e.state_since ELSE clock_timestamp() END,
                finished_at = CASE WHEN oncebox.has_ended(m.to_state) THEN clock_timestamp() END,
                reason = m.reason,
                {shape.CHANGES}
            FROM jsonb_to_recordset(CAST(:moves AS jsonb)) AS m ({columns})
            WHERE e.id = m.id AND (m.id IN (SELECT id FROM free)) IS TRUE
              AND ({FENCE}) IS TRUE AND {shape.GUARD}
            RETURNING e.id, e.revision, e.attempt, e.state, m.from_state, m.event, m.reason, m.detail,
                      CASE WHEN e.revision > m.revision AND e.correction IS NOT NULL
                           THEN oncebox.digest(e.correction) END AS payload_digest,
                      {"false" if is_claim else _IS_FOLLOWED} AS is_followed
        ), noted AS (
            INSERT INTO oncebox.history
                (effect_id, revision, attempt, state, event, reason, detail, payload_digest, actor)
            SELECT id, revision, attempt, state, event, reason, detail, payload_digest, :actor
            FROM moved
        ){"" if is_claim else _SHARES}
        SELECT json_build_array(array_agg(id), array_agg(id) FILTER (WHERE is_followed))::text
        FROM moved WHERE (SELECT bool_and(oncebox.require_transition(from_state, event, state))
                          FROM (SELECT DISTINCT from_state, event, state FROM moved) made)""")
