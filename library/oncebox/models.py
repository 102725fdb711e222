"""What callers hand in and get back."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from oncebox.states import STATES, UNSUCCESSFUL, AnyState, State

Key = str | int | UUID


def as_dict(model: Any) -> dict[str, Any]:
    return {field.name: getattr(model, field.name) for field in fields(model)}


class _InState:
    __slots__ = ()
    state: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", STATES.get(self.state, self.state))


@dataclass(frozen=True, slots=True)
class Intent:
    """An effect to record. In a decision, `key` and `run` are the decision's and are left out."""

    kind: str
    payload: Mapping[str, Any]
    key: Key | None = None
    run: Mapping[str, Any] | None = None
    run_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Receipt(_InState):
    """The answer to recording an effect."""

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

    @property
    def created(self) -> bool:
        return self.outcome == "created"

    @property
    def ok(self) -> bool:
        return self.outcome != "conflict" and self.state not in UNSUCCESSFUL

    @property
    def message(self) -> str:
        """One sentence that a model or a person can act on."""
        if self.outcome == "conflict":
            return (
                f"{self.kind} was already recorded for this event with a different "
                f"{', '.join(self.differs)}, and that request stands (effect {self.id}, "
                f"{self.state}); do not call it again, and tell a person if it is wrong."
            )
        opening = {
            "created": f"{self.kind} is recorded",
            "replaced": f"The corrected {self.kind} is recorded",
            "duplicate": f"{self.kind} was already recorded for this event",
        }[self.outcome]
        return f"{opening} (effect {self.id}) and {self._standing()}."

    def as_json(self) -> dict[str, Any]:
        return as_dict(self) | {"created": self.created, "ok": self.ok, "message": self.message}

    def _standing(self) -> str:
        why = (self.reason or "").rstrip(".")
        match self.state:
            case State.DONE:
                return "is done; use its result and do not call it again"
            case State.REJECTED if self.correctable:
                return f"was rejected ({why}); correct the fields and call it again"
            case State.REJECTED | State.CANCELLED:
                return f"was {self.state} ({why}); do not call it again, and tell a person"
            case State.FAILED:
                return f"has failed ({why}); only a person can retry it, so tell one"
            case State.IN_DOUBT:
                return "may or may not have happened; it is being checked, so do not call it again"
            case State.AWAITING_APPROVAL:
                return "waits for a person's approval; do not call it again"
            case _:
                return "is not done yet, but needs nothing more; do not call it again"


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
    """A row of the view `oncebox.kinds`."""

    name: str
    version: int
    description: str | None
    schema: dict[str, Any]
    bound: list[str]
    one_per: list[str]
    may_differ: list[str]
    paused: bool
