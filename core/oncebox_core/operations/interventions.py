"""What people decide about one effect. Each stores who decided, and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from oncebox._jsontext import dumps, loads_exact
from oncebox._limits import MAX_ID, MAX_PAYLOAD_KIB, checked_json, checked_name, checked_text
from oncebox._payload_schema import PayloadSchema, describe_faults
from oncebox._postgres import reading
from oncebox._postgres.transactions import Db
from oncebox.errors import InvalidInput, InvalidPayload, UnknownKind, WrongState
from oncebox.models import Effect, KindInfo
from oncebox.states import CANCELLABLE, State
from oncebox_core.store.effects.queue import Job, read_job
from oncebox_core.store.effects.transitions import Move, Transition, lock_row

Resolution = Literal["done", "not-sent", "failed"]
MAX_REASON_CHARACTERS = 2000


@dataclass(frozen=True, slots=True)
class Order:
    """Who decides, and why. With `revision` or `attempt`, only if the effect is as they saw it."""

    actor: str
    reason: str | None = None
    revision: int | None = None
    attempt: int | None = None

    def __post_init__(self) -> None:
        checked_name("actor", self.actor)
        checked_text("reason", self.reason or "", MAX_REASON_CHARACTERS)

    def require_as_seen(self, job: Job) -> None:
        if self.revision not in (None, job.revision) or self.attempt not in (None, job.attempt):
            raise WrongState(f"Effect {job.id} has changed since you saw it. Look at it again.")

    def says(self, what: str) -> str:
        why = f": {self.reason.strip().rstrip('.')}" if self.reason else ""
        return f"{what} by {self.actor}{why}."


class _Decided(Move, kw_only=True):
    correction: dict[str, Any] | None = None
    result: Any = None


_FRESH_START = (
    "due_at = clock_timestamp(), waiting_since = clock_timestamp(), tries = 0, retried_for = 0"
)
CORRECT = """correction = coalesce(m.correction, e.correction),
             revision = e.revision + (m.correction IS NOT NULL)::integer"""
_RETRY = Transition(
    fields="correction jsonb",
    # Under the old provider key, the provider would replay its stored error.
    changes=f"""{_FRESH_START}, {CORRECT}, generation = e.generation + 1, provider_key = NULL,
                subject = NULL, has_turn = false""",
)
_CANCEL = Transition(changes="due_at = clock_timestamp()")
_RESOLVE = Transition(
    fields="result jsonb", changes=f"{_FRESH_START}, doubt_since = NULL, result = m.result"
)


def retry(db: Db, effect_id: int, order: Order, changes: Mapping[str, Any] | None = None) -> Effect:
    """Send a failed effect through the gate again, under a new provider key."""
    job = lock(db, effect_id, order)
    if job.state != State.FAILED:
        raise wrong_state(job, "Only a failed effect can be retried")
    if job.erased:
        raise WrongState(f"The payload of effect {job.id} was erased, so it cannot be retried.")
    correction, detail = corrected(db, job, changes)
    move = _Decided(
        **job.standing(),
        to_state=State.PROPOSED,
        event="retried",
        reason=order.says("Retried"),
        correction=correction,
        detail=detail,
    )
    _RETRY.apply(db, [move], order.actor)
    return reading.get_effect(db, effect_id)


def cancel(db: Db, effect_id: int, order: Order) -> Effect:
    """Stop an effect. One that may have been sent ends up in doubt, not cancelled."""
    job = lock(db, effect_id, order)
    if job.state != State.CANCELLED:
        if job.state not in CANCELLABLE:
            raise wrong_state(job, "Only an effect that is waiting to be sent can be cancelled")
        state, reason = State.CANCELLED, order.says("Cancelled")
        if job.doubt_since:
            state = State.IN_DOUBT
            reason += " An earlier attempt may have reached the provider."
        elif job.progress:
            reason += " The part that its reply shows was delivered."
        move = Move(**job.standing(), to_state=state, event="cancelled", reason=reason)
        _CANCEL.apply(db, [move], order.actor)
    return reading.get_effect(db, effect_id)


def resolve(
    db: Db, effect_id: int, order: Order, as_: Resolution, result: Mapping[str, Any] | None = None
) -> Effect:
    """Settle doubt. `not-sent` sends the effect again, under the same provider key."""
    if result is not None and as_ != "done":
        raise InvalidInput("Only an effect that is resolved as done has a result.")
    job = lock(db, effect_id, order)
    if job.state != State.IN_DOUBT:
        raise wrong_state(job, "Only an effect in doubt can be resolved")
    move = _Decided(
        **job.standing(),
        to_state={"done": State.DONE, "failed": State.FAILED, "not-sent": State.PROPOSED}[as_],
        event="resolved",
        reason=order.says(f"Resolved as {as_}"),
        result=None if result is None else checked_json("result", result, 64),
    )
    _RESOLVE.apply(db, [move], order.actor)
    return reading.get_effect(db, effect_id)


def lock(db: Db, effect_id: int, order: Order) -> Job:
    if not 0 < effect_id <= MAX_ID or not lock_row(db, effect_id):
        raise reading.no_such_effect(effect_id)
    # Read after locking, so that the payload is the one that goes with the locked revision.
    job = read_job(db, effect_id)
    order.require_as_seen(job)
    return job


def wrong_state(job: Job, rule: str) -> WrongState:
    advice = {
        "in_doubt": " Ask the provider what happened, then resolve it.",
        "running": " Wait for its attempt to end.",
    }
    return WrongState(f"{rule}, and effect {job.id} is {job.state}.{advice.get(job.state, '')}")


def corrected(
    db: Db, job: Job, changes: Mapping[str, Any] | None
) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """The payload with a person's changes, and the history detail that keeps both payloads."""
    if not changes or job.erased:
        return None, None
    kind = db.object(KindInfo, "SELECT * FROM oncebox.kinds WHERE name = :name", name=job.kind)
    if kind is None:
        raise UnknownKind(
            f"The kind {job.kind} is no longer in the catalog. Apply one that has it."
        )
    before = loads_exact(job.payload)
    schema = PayloadSchema(kind.schema)
    values = {name: schema.read(name, given) for name, given in changes.items()}
    after = checked_json("payload", before | values)
    if after == before:
        return None, None
    if fixed := [field for field in kind.one_per if before.get(field) != after.get(field)]:
        raise InvalidInput(
            f"{fixed[0]} is part of the effect's key. Record another effect instead."
        )
    if faults := schema.faults(after):
        raise InvalidPayload(describe_faults(job.kind, faults), faults)
    if problem := db.value(
        "SELECT oncebox.json_problem('payload', CAST(:payload AS jsonb), :limit)",
        payload=dumps(after),
        limit=MAX_PAYLOAD_KIB,
    ):
        raise InvalidInput(problem)
    return after, {"previous_payload": before, "set": {name: after[name] for name in changes}}
