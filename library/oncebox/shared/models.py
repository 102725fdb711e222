"""What callers hand in and get back."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal, Self
from uuid import UUID

import msgspec

from oncebox.shared.sentences import message_of
from oncebox.states import STATES, UNSUCCESSFUL, AnyState

DEFAULT_DECISION = "default"
Key = str | int | UUID
Amendment = Literal["changed", "too_late", "not_found"]
ReportedOutcome = Literal["done", "failed"]
Settled = Literal["settled", "duplicate", "kept", "flagged"]


def as_dict(model: Any) -> dict[str, Any]:
    return {each.name: getattr(model, each.name) for each in fields(model)}


class _InState:
    __slots__ = ()
    state: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", STATES.get(self.state, self.state))


@dataclass(frozen=True, slots=True)
class Intent:
    """An effect to record. In a decision, `key`, `run` and `tenant` are the decision's."""

    kind: str
    payload: Mapping[str, Any]
    key: Key | None = None
    run: Mapping[str, Any] | None = None
    run_at: datetime | None = None
    tenant: Key | None = None


@dataclass(frozen=True, slots=True)
class StoppedIntent(Intent):
    """A call that a plan has stopped. Its decision remembers it, and does not record it."""


@dataclass(frozen=True, slots=True)
class Receipt(_InState):
    """The answer to recording an effect.

    `stands` gives the stored values that differ from this call's: fields of `payload`, and `run_at`.
    `repeat` says how a model's call repeats the effect. `twins` describes the effects that make the
    call doubtful, and any later one of its kind.
    `advice` is for the developer, and names the catalog key that would have let the call in.
    """

    id: int
    kind: str
    idempotency_key: str
    outcome: Literal["created", "duplicate", "conflict", "replaced"]
    state: AnyState
    differs: list[str]
    result: Any
    reason: str | None
    reply: Any
    correctable: bool
    stands: dict[str, Any] | None = None
    conflict_cause: str | None = None
    advice: str | None = None
    tenant: str | None = None
    repeat: Literal["rerun", "loop", "reworded"] | None = None
    twins: list[dict[str, Any]] | None = None

    @property
    def created(self) -> bool:
        return self.outcome == "created"

    @property
    def ok(self) -> bool:
        return self.outcome != "conflict" and self.state not in UNSUCCESSFUL

    @property
    def answers_this_call(self) -> bool:
        """Whether the effect's result can be given as this very call's, with no word of explanation."""
        return self.outcome != "conflict" and not self.stands and self.repeat in (None, "rerun")

    @property
    def message(self) -> str:
        """What a model or a person needs to hear in order to act."""
        return message_of(self)

    def as_json(self) -> dict[str, Any]:
        """`advice` is left out, since workflow tools hand this whole object to a model."""
        shown = {name: value for name, value in as_dict(self).items() if name != "advice"}
        return shown | {"created": self.created, "ok": self.ok, "message": self.message}


class Sentence(str):
    """What a decorated function returns for the model in place of a result.

    `receipt` is for your code. It is None if nothing was recorded, as for a wrong argument or in a plan.
    """

    receipt: Receipt | None

    def __new__(cls, text: str, receipt: Receipt | None = None) -> Self:
        sentence = super().__new__(cls, text)
        sentence.receipt = receipt
        return sentence


@dataclass(frozen=True, slots=True)
class Decision:
    """The effects that the first run chose for an event."""

    key: str
    name: str
    created: bool
    created_at: datetime
    run: dict[str, Any] | None
    effects: list[Receipt]

    def as_json(self) -> dict[str, Any]:
        return as_dict(self) | {"effects": [receipt.as_json() for receipt in self.effects]}


@dataclass(frozen=True, slots=True)
class Effect(_InState):
    """A row of the view `oncebox.effects`."""

    id: int
    idempotency_key: str
    kind: str
    state: AnyState
    reason: str | None
    attempt: int
    payload: Any
    result: Any
    created_at: datetime
    finished_at: datetime | None
    event_key: str
    reply: Any
    revision: int
    generation: int
    provider_key: str | None
    catalog_version: int | None
    run: dict[str, Any] | None
    run_at: datetime | None
    recorded_by: str
    state_since: datetime
    due_at: datetime | None
    doubt_since: datetime | None
    window_closes_at: datetime | None
    erased: bool
    possible_duplicate: bool
    facts: dict[str, Any] | None
    verdict: dict[str, Any] | None
    approvals: list[dict[str, Any]] | None
    correctable: bool
    conversation: str | None = None
    tenant: str | None = None
    reference: str | None = None
    followed_by: int | None = None
    twins: list[int] | None = None

    @property
    def ok(self) -> bool:
        return self.state not in UNSUCCESSFUL


@dataclass(frozen=True, slots=True)
class HistoryEntry(_InState):
    """Something that happened to an effect. `state` is where it led, if it led anywhere."""

    id: int
    effect_id: int
    at: datetime
    event: str
    state: AnyState | None
    revision: int
    attempt: int
    actor: str
    run_id: str | None
    reason: str | None
    detail: Any


@dataclass(frozen=True, slots=True)
class KindInfo:
    """A row of the view `oncebox.kinds`. `tenants` are those that the caller is limited to, if any."""

    name: str
    version: int
    description: str | None
    schema: dict[str, Any]
    bound: list[str]
    one_per: list[str]
    may_differ: list[str]
    paused: bool
    several: int | None = None
    may_correct: bool = False
    per_tenant: bool = False
    tenants: list[str] | None = None
    each_call: bool = False
    # Oncebox records it after other effects, so agents must be given it by name.
    is_follow_up: bool = False
    # Its guarded tool runs it. If the schema is that tool's own, only the tool checks a payload.
    in_place: bool = False
    observe: bool = False
    checks_its_own_payload: bool = False
    server: str | None = None  # It calls a tool of this MCP server.


@dataclass(frozen=True, slots=True)
class Call:
    """What a dispatcher tells an `@oncebox.effect` function about the attempt that it is making."""

    provider_key: str = ""
    key: str = ""
    attempt: int = 1
    facts: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    tenant: str | None = None
    connection: dict[str, Any] | None = field(default=None, repr=False)


class Entry(msgspec.Struct, omit_defaults=True):
    """An intent, ready to send, with what the schema said of it."""

    kind: str
    payload: dict[str, Any]
    key: str | None = None
    run: dict[str, Any] | None = None
    run_at: datetime | None = None
    checked_version: int | None = None
    fault: str | None = None
    tenant: str | None = None
    stopped: bool = False


def fresh_id() -> str:
    return str(uuid.uuid4())
