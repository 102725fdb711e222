"""What a person orders: retry, dismiss, cancel or resolve, for one effect or for many."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from typing import Any, Literal

from msgspec import structs

from oncebox.errors import Forbidden, InvalidInput, InvalidPayload, UnknownKind, WrongState
from oncebox.shared import reading
from oncebox.shared.database import Database
from oncebox.shared.jsontext import loads_exact
from oncebox.shared.limits import MAX_ID, checked_json, checked_name, checked_text
from oncebox.shared.models import Effect
from oncebox.shared.schemas import PayloadSchema, Shape, describe_faults
from oncebox.shared.transactions import Transaction, guard_order
from oncebox.states import CANCELLABLE, State
from oncebox_core import catalog, failover, reports
from oncebox_core.catalog import require_kind
from oncebox_core.effects import Job, Move, history, jobs, move, read_job, search
from oncebox_core.effects.causes import CauseName
from oncebox_core.effects.history import note
from oncebox_core.effects.jobs import lock_row
from oncebox_core.effects.moves import CORRECT, DUE_NOW
from oncebox_core.effects.search import Filter
from oncebox_core.failover import taken_as_sent

MAX_REASON_CHARACTERS = 2000


@dataclass(frozen=True, slots=True)
class Order:
    """Who decides, and why. With `revision` or `attempt`, only if the effect is as they saw it.

    `through` is the delegate that speaks for them. `form` names the console's form that it came from.
    """

    actor: str
    reason: str | None = None
    revision: int | None = None
    attempt: int | None = None
    through: str | None = None
    form: str | None = None

    def __post_init__(self) -> None:
        checked_name("actor", self.actor)
        checked_text("reason", self.reason or "", MAX_REASON_CHARACTERS)

    def require_as_seen(self, job: Job) -> None:
        if self.revision not in (None, job.revision) or self.attempt not in (None, job.attempt):
            raise WrongState(f"Effect {job.id} has changed since you saw it. Look at it again.")

    def detail(self, own: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """What its history entry keeps, so that the same form is known if it is sent again."""
        return (own or {}) | {"form": self.form} if self.form else own

    def says(self, what: str) -> str:
        why = f": {self.reason.strip().rstrip('.')}" if self.reason else ""
        through = f" through {self.through}" if self.through else ""
        return f"{what} by {self.actor}{through}{why}."


def require_recovered(tx: Transaction, effect_id: int | None = None) -> None:
    if failover.is_rewound(tx, effect_id):
        raise WrongState(
            "The database may have gone back in time, and may have forgotten that this was sent or decided. "
            "Nothing can be decided until an operator has run `oncebox recover`."
        )


def lock_for_order(tx: Transaction, effect_id: int, order: Order) -> Job:
    guard_order(tx)
    require_recovered(tx, min(max(effect_id, 0), MAX_ID))
    if not 0 < effect_id <= MAX_ID or not lock_row(tx, effect_id):
        raise reading.no_such_effect(effect_id)
    # Read after locking, so that the payload is the one that goes with the locked revision.
    job = read_job(tx, effect_id)
    order.require_as_seen(job)
    return job


def wrong_state(job: Job, rule: str) -> WrongState:
    advice = {
        "in_doubt": " Ask the provider what happened, then resolve it.",
        "accepted": " The provider has it, and will say how it ended.",
        "running": " Wait for its attempt to end.",
    }
    return WrongState(f"{rule}, and effect {job.id} is {job.state}.{advice.get(job.state, '')}")


REMOVED = object()  # As a field's new value, this takes the field out.


def corrected(
    tx: Transaction, job: Job, changes: Mapping[str, Any] | None
) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """The payload with a person's changes, and the history detail that keeps both payloads."""
    if not changes or job.erased:
        return None, None
    kind = reading.find_kind(tx, job.kind)
    if kind is None:
        raise UnknownKind(
            f"The kind {job.kind} is no longer in the catalog. Apply one that has it."
        )
    if job.ask:
        raise Forbidden(
            f"Effect {job.id} carries an approver's own link, so nobody can correct it."
        )
    before = loads_exact(job.payload)
    schema = PayloadSchema(kind.schema)
    values = {name: schema.read(name, given) for name, given in changes.items()}
    values = _with_whole_numbers(values, schema.shape)
    after = checked_json(
        "payload", {n: value for n, value in (before | values).items() if value is not REMOVED}
    )
    if after == before:
        return None, None
    if fixed := [field for field in kind.one_per if before.get(field) != after.get(field)]:
        raise InvalidInput(
            f"{fixed[0]} is part of the effect's key. Record another effect instead."
        )
    faults = schema.faults(after)
    if kind.checks_its_own_payload:  # Its tool may take more than its schema says.
        faults = {
            name: fault for name, fault in faults.items() if name.partition(".")[0] in changes
        }
    if faults:
        raise InvalidPayload(describe_faults(job.kind, faults), faults)
    if problem := jobs.payload_problem(tx, after):
        raise InvalidInput(problem)
    return after, {"previous_payload": before, "set": {name: after.get(name) for name in changes}}


def _with_whole_numbers(value: Any, shape: Shape) -> Any:
    """A schema takes 300.0 for an integer, and many providers do not."""
    if isinstance(value, dict):
        return {
            name: _with_whole_numbers(each, shape.fields.get(name) or shape.other_fields)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [_with_whole_numbers(each, shape.items) for each in value]
    is_number = isinstance(value, float | Decimal) and -1e30 < value < 1e30
    return int(value) if is_number and "integer" in shape.types and value == int(value) else value


Resolution = Literal["done", "not-sent", "failed"]


def carry_out(
    tx: Transaction, effect_id: int, order: Order, plan: Callable[[Transaction, Job, Order], Move]
) -> Effect:
    """A plan changes nothing, so that it can also be asked what an order would do."""
    move(tx, [plan(tx, lock_for_order(tx, effect_id, order), order)], order.actor)
    return reading.get_effect(tx, effect_id)


def withdrawal(tx: Transaction, job: Job) -> str | None:
    """Who has said that the effect must not be sent, by cancelling it or by undoing its event."""
    return history.withdrawn_by(tx, job.id) or ("An undo" if job.is_being_undone else None)


def retry(
    tx: Transaction, effect_id: int, order: Order, changes: Mapping[str, Any] | None = None
) -> Effect:
    """Send a failed effect through the gate again, under a new provider key."""
    return carry_out(tx, effect_id, order, partial(plan_retry, changes=changes))


def plan_retry(
    tx: Transaction, job: Job, order: Order, changes: Mapping[str, Any] | None = None
) -> Move:
    if job.state != State.FAILED:
        raise wrong_state(job, "Only a failed effect can be retried")
    if job.erased:
        raise WrongState(f"The payload of effect {job.id} was erased, so it cannot be retried.")
    if job.followed_by:
        raise WrongState(
            f"The agent corrected effect {job.id} with effect {job.followed_by}, so a retry would "
            "do it twice. Look at that one instead."
        )
    if actor := withdrawal(tx, job):
        raise WrongState(
            f"{actor} cancelled or undid effect {job.id}, so it cannot be retried. "
            "If it is wanted after all, record it under a new key."
        )
    correction, detail = corrected(tx, job, changes)
    return Retried.of(
        job,
        State.PROPOSED,
        "retried",
        order.says("Retried"),
        correction=correction,
        detail=order.detail(detail),
    )


_DISMISSIBLE: tuple[CauseName, ...] = ("failed", "duplicate", "flagged")


def dismissible(tx: Transaction, job: Job) -> list[CauseName]:
    return [each for each in _DISMISSIBLE if search.count(tx, Filter(id=job.id, need=each), 1)]


def dismiss(tx: Transaction, effect_id: int, order: Order) -> Effect:
    """Say that a failure, a possible duplicate or a flagged report needs nothing more."""
    job = lock_for_order(tx, effect_id, order)
    if dismissible(tx, job):
        planned = plan_dismissal(tx, job, order)
        note(tx, job.id, planned.event, order.actor, planned.reason, planned.detail)
        reports.drop_flags_of(tx, job.id)
    elif job.state != State.FAILED and not history.actors(tx, job.id, "dismissed"):
        raise wrong_state(job, "Only a failed or flagged effect can be dismissed")
    return reading.get_effect(tx, effect_id)


def plan_dismissal(tx: Transaction, job: Job, order: Order) -> Move:
    flags = reports.flags_of(tx, [job.id]).get(job.id)
    detail = order.detail({"flags": flags} if flags else None)
    return Move.of(job, job.state, "dismissed", order.says("Dismissed"), detail=detail)


def dismiss_report(
    tx: Transaction, report_id: str, order: Order, kinds: tuple[str, ...] | None = None
) -> bool:
    """Returns False if no such report is flagged, as when it has been dismissed already."""
    guard_order(tx)
    report = reports.find_flagged(tx, report_id, kinds)
    if report and report.effect_id:
        dismiss(tx, report.effect_id, order)
    elif report:
        reports.drop_flagged(tx, report, order.actor, order.says("Dismissed"))
    return report is not None


def cancel(tx: Transaction, effect_id: int, order: Order) -> Effect:
    """Stop an effect. One that may have been sent ends up in doubt, not cancelled."""
    job = lock_for_order(tx, effect_id, order)
    if job.state != State.CANCELLED:
        move(tx, [planned := plan_cancellation(tx, job, order)], order.actor)
        if planned.event != "cancelled":
            reason = f"{order.says('Cancelled')} It is not tried again."
            note(tx, job.id, "cancelled", order.actor, reason, order.detail())
    return reading.get_effect(tx, effect_id)


def plan_cancellation(tx: Transaction, job: Job, order: Order) -> Move:
    if job.state not in CANCELLABLE:
        raise wrong_state(job, "Only an effect that is waiting to be sent can be cancelled")
    if (
        job.lost_claim
    ):  # The database has gone back in time, and only this shows that it may have been sent.
        taken = taken_as_sent(job, catalog.newest_kind(tx, job.kind), 0)
        return structs.replace(taken, to_state=State.IN_DOUBT)
    state, reason = State.CANCELLED, order.says("Cancelled")
    if job.doubt_since:
        state = State.IN_DOUBT
        reason += " An earlier attempt may have reached the provider."
    return Move.of(job, state, "cancelled", reason, detail=order.detail())


def resolve(
    tx: Transaction,
    effect_id: int,
    order: Order,
    as_: Resolution,
    result: Mapping[str, Any] | None = None,
) -> Effect:
    """Settle doubt. `not-sent` sends it again, under the same provider key, unless it was cancelled."""
    if result is not None and as_ != "done":
        raise InvalidInput("Only an effect that is resolved as done has a result.")
    return carry_out(tx, effect_id, order, partial(plan_resolution, as_=as_, result=result))


def plan_resolution(
    tx: Transaction,
    job: Job,
    order: Order,
    as_: Resolution,
    result: Mapping[str, Any] | None = None,
) -> Move:
    if job.state != State.IN_DOUBT:
        raise wrong_state(job, "Only an effect in doubt can be resolved")
    state = {"done": State.DONE, "failed": State.FAILED, "not-sent": State.PROPOSED}[as_]
    reason = order.says(f"Resolved as {as_}")
    if as_ == "not-sent" and (actor := withdrawal(tx, job)):
        state, reason = State.CANCELLED, f"{reason} {actor} had cancelled it, so it is not sent."
    checked = None if result is None else checked_json("result", result, 64)
    return Resolved.of(job, state, "resolved", reason, result=checked, detail=order.detail())


ELIGIBLE: dict[str, list[State]] = {
    "approve": [State.AWAITING_APPROVAL],
    "reject": [State.AWAITING_APPROVAL],
    "retry": [State.FAILED],
    "dismiss": [State.FAILED],
    "cancel": sorted(CANCELLABLE),
    "resolve": [State.IN_DOUBT],
}
_PER_TRANSACTION = 100


def takes(tx: Transaction, operation: str, job: Job) -> bool:
    return (
        bool(dismissible(tx, job)) if operation == "dismiss" else job.state in ELIGIBLE[operation]
    )


@dataclass(slots=True)
class BulkResult:
    changed: list[int] = field(default_factory=list)
    skipped: dict[int, str] = field(default_factory=dict)


def eligible_among(operation: str, wanted: Filter) -> Filter:
    """Those that match, and that the operation takes in bulk."""
    if operation == "dismiss" and wanted.need in _DISMISSIBLE:
        return wanted
    states = [each for each in ELIGIBLE[operation] if each in (wanted.states or [each])]
    return replace(
        wanted,
        states=() if wanted.by_done and wanted.states is None else tuple(states),
        is_spared=False if operation == "retry" else None,
        need=wanted.need or ("failed" if operation == "dismiss" else None),
    )


def select_for(tx: Transaction, operation: str, wanted: Filter, limit: int = MAX_ID) -> list[int]:
    if wanted == Filter() and tx.tenants is None:
        raise InvalidInput(f"Say which effects to {operation}: give an id, or at least one filter.")
    for kind in wanted.kinds or ():
        require_kind(tx, kind)
    eligible = eligible_among(operation, wanted)
    if unfit := [state for state in wanted.states or () if state not in (eligible.states or ())]:
        raise InvalidInput(
            f"{operation} takes effects that are {', '.join(ELIGIBLE[operation])}, not {unfit[0]}."
        )
    return search.matching_ids(tx, eligible, limit)


def apply_to_all(
    database: Database, ids: list[int], act: Callable[[Transaction, int], object]
) -> BulkResult:
    """An effect that has moved on since it was selected is skipped."""
    result = BulkResult()
    for start in range(0, len(ids), _PER_TRANSACTION):
        with database.transaction() as tx:
            for effect_id in ids[start : start + _PER_TRANSACTION]:
                try:
                    act(tx, effect_id)
                    result.changed.append(effect_id)
                except (WrongState, InvalidInput, Forbidden) as refusal:
                    result.skipped[effect_id] = str(refusal)
    return result


_FRESH_START = f"{DUE_NOW}, waiting_since = clock_timestamp(), tries = 0, retried_for = 0"


class Retried(Move, kw_only=True):
    """The generation rises, since the provider would replay its stored error under the old key."""

    CHANGES = f"""{_FRESH_START}, {CORRECT}, generation = e.generation + 1, provider_key = NULL,
                  subject = NULL, has_turn = false, was_accepted = false, reference = NULL"""

    correction: dict[str, Any] | None


class Resolved(Move, kw_only=True):
    CHANGES = f"""{_FRESH_START}, doubt_since = NULL,
        result = CASE m.to_state WHEN 'done' THEN coalesce(m.result, e.result) END,
        reference = CASE WHEN m.to_state <> 'proposed' THEN e.reference END"""

    result: Any
