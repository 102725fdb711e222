"""Each way in which an effect's row changes with its state.

A class holds what the change needs. Its `CHANGES` sets columns of the effect `e` from the move `m`.
`transitions.py` sets the state, the reason and their times for all of them.
"""

from typing import Any, ClassVar, Literal

import msgspec

from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects import provider_reports
from oncebox_core.store.effects.provider_reports import Naming
from oncebox_core.store.rewinds import lost_claims

# A held effect waits for a fault to pass, for its subject, or for another effect to arrive, end or succeed.
HoldType = Literal["fault", "subject", "arrival", "ending", "success"]
_DUE_NOW = "due_at = clock_timestamp()"
_DUE_AFTER_DELAY = "due_at = clock_timestamp() + make_interval(secs => coalesce(m.delay, 0))"
_FRESH_START = f"{_DUE_NOW}, waiting_since = clock_timestamp(), tries = 0, retried_for = 0"
_CORRECT = """correction = coalesce(m.correction, e.correction),
              revision = e.revision + (m.correction IS NOT NULL)::integer"""


class Move(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One effect's change. It applies only if the effect still stands where it was judged."""

    CHANGES: ClassVar[str] = _DUE_NOW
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
    def after_writing(cls, tx: Transaction, moved: list[Any]) -> None:
        """Does whatever else these moves need, in the same transaction."""


class Held(Move, kw_only=True):
    """The effect is looked at again after `delay`, or when what `hold_key` names has passed.

    `is_news` is false if it was held so before. With `is_paced`, a crowd may lengthen its delay.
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

    CHANGES = f"{_DUE_NOW}, {_CORRECT}, masks = NULL"

    correction: dict[str, Any]


class Mended(Move, kw_only=True):
    """It is a notification, and its payload could be made at last."""

    CHANGES = f"""{_DUE_NOW}, {_CORRECT}, unmade = NULL,
                  masks = nullif(ARRAY(SELECT jsonb_array_elements_text(m.masks)), '{{}}')"""

    correction: dict[str, Any]
    masks: list[str]


class Rejected(Move, kw_only=True):
    """The payload is at fault, so the agent may replace it, unless it has reached the provider."""

    CHANGES = f"{_DUE_NOW}, correctable = NOT e.reached, catalog_version = m.catalog_version"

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


class Accepted(Settlement, kw_only=True):
    """The end of an attempt that the provider accepted, or that it gave a reference."""

    CHANGES = f"{Settlement.CHANGES}, was_accepted = true, reference = m.reference"

    reference: str | None = None
    naming: Naming | None = None

    @classmethod
    def after_writing(cls, tx: Transaction, moved: list["Accepted"]) -> None:
        provider_reports.add_references(tx, [each.naming for each in moved if each.naming])


class AcceptedLate(Move, kw_only=True):
    """An attempt that had lost its lease turns out to have been accepted."""

    CHANGES = f"""{_DUE_NOW}, doubt_since = NULL, reached = true, was_accepted = true,
                  reference = m.reference, reply = m.reply, result = m.result"""

    reference: str | None
    reply: Any
    result: Any


class Overdue(Move, kw_only=True):
    CHANGES = f"{_DUE_NOW}, doubt_since = clock_timestamp()"


class Rewound(Move, kw_only=True):
    """It takes on the attempt that the database may have forgotten, with an unknown outcome."""

    CHANGES = f"""{_DUE_NOW}, doubt_since = least(e.doubt_since, m.since::timestamptz), reached = true,
        correctable = false, has_turn = e.has_turn AND e.finished_at IS NULL, generation = m.generation,
        provider_key = m.provider_key, catalog_version = m.catalog_version, account = m.account"""

    since: str
    generation: int
    provider_key: str | None
    catalog_version: int | None
    account: str | None

    @classmethod
    def after_writing(cls, tx: Transaction, moved: list["Rewound"]) -> None:
        lost_claims.use_up(tx, ids := [each.id for each in moved])
        provider_reports.add_keys(tx, ids)


class ConfirmedLate(Move, kw_only=True):
    """An attempt that had lost its lease turns out to have succeeded."""

    CHANGES = f"""doubt_since = NULL, correctable = false, reached = true,
                  reply = m.reply, result = m.result, {_CORRECT}"""

    correction: dict[str, Any] | None

    reply: Any
    result: Any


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


class Approved(Move, kw_only=True):
    CHANGES = f"{_DUE_NOW}, {_CORRECT}, approvals = m.approvals, verdict = m.verdict"

    approvals: list[dict[str, Any]]
    verdict: dict[str, Any]
    correction: dict[str, Any] | None


class ApprovedAtTheGate(Approved, kw_only=True):
    """The revision rises, so that a verdict which did not count the approval is dropped."""

    CHANGES = f"""{_DUE_NOW}, revision = e.revision + 1, approvals = m.approvals, verdict = m.verdict,
                  correction = coalesce(m.correction, e.correction)"""


class Voided(Move, kw_only=True):
    """The revision rises, so that a verdict which counted the approval is dropped."""

    CHANGES = f"""{_DUE_NOW}, revision = e.revision + 1, approvals = m.approvals,
                  correction = coalesce(m.correction, e.correction)"""

    approvals: list[dict[str, Any]]
    correction: dict[str, Any] | None


class Retried(Move, kw_only=True):
    """The generation rises, since the provider would replay its stored error under the old key."""

    CHANGES = f"""{_FRESH_START}, {_CORRECT}, generation = e.generation + 1, provider_key = NULL,
                  subject = NULL, has_turn = false, was_accepted = false, reference = NULL"""

    correction: dict[str, Any] | None


class Resolved(Move, kw_only=True):
    CHANGES = f"""{_FRESH_START}, doubt_since = NULL,
        result = CASE m.to_state WHEN 'done' THEN coalesce(m.result, e.result) END,
        reference = CASE WHEN m.to_state <> 'proposed' THEN e.reference END"""

    result: Any
