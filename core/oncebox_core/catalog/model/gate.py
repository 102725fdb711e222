"""The keys that say whether an effect may go ahead, and who hears of it."""

from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from oncebox.states import ANSWERABLE, ENDED, State
from oncebox_core.catalog.expressions.language import Expression
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.mcp import McpCall
from oncebox_core.catalog.model.names import host_pattern, python_target
from oncebox_core.catalog.model.sections import Condition, KindName, Section, Text, Tree, expression
from oncebox_core.catalog.model.senders import Endpoint
from oncebox_core.catalog.model.walking import walk
from oncebox_core.durations import Seconds

Label = Annotated[str, Field(min_length=1, max_length=100)]
if TYPE_CHECKING:
    NotifiedState = str
else:
    NotifiedState = Literal[(*(state.value for state in State if state in ANSWERABLE), "ended")]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_endpoint(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class Source(Section):
    """A question to a system of record."""

    sql: str | None = None
    database: Text | None = None
    many: bool = False
    http: Annotated[Endpoint, BeforeValidator(_as_endpoint)] | None = None
    mcp: McpCall | None = None
    python: Annotated[str, AfterValidator(python_target)] | None = None
    params: dict[str, Tree] | None = None
    timeout: Seconds = 5.0


class Fact(Source):
    """With `stable`, no effect changes its answer, so those that read it need not take turns."""

    stable: bool = False

    @cached_property
    def has_parameters(self) -> bool:
        return any(isinstance(found, Template) and found.expressions for _, found in walk(self))


class Lookup(Source):
    found: Condition | None = None
    failed: Condition | None = None
    complete: Condition | None = None
    result: Tree = None
    absent_after: Seconds | None = None


class Connection(Source):
    """Where a tenant's own account and credentials are read from."""

    secret: list[str] = Field(default_factory=list)
    plain: list[str] = Field(default_factory=list)
    hosts: list[Annotated[str, AfterValidator(host_pattern)]] = Field(default_factory=list)
    result: Tree = None
    valid_for: Seconds = 30.0


class Undo(Section):
    kind: KindName
    payload: Tree


class Check(Section):
    that: Condition
    otherwise: Text = Field(alias="else")


class Asking(Section):
    kind: KindName
    payload: Tree


class Rule(Section):
    name: Label
    when: Condition | None = None
    then: Literal["allow", "review", "deny"]
    reason: str | None = None
    approvals: int = Field(1, ge=1, le=10)
    approvers: list[str] = Field(default_factory=list)
    approvers_from: Condition | None = None
    ask: Asking | None = None
    delegates: list[str] = Field(default_factory=list)


def _limit(value: object) -> float | Expression:
    if isinstance(value, str):
        return expression(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
        raise ValueError("This must be a number of 0 or more, or an expression that gives one.")
    return float(value)


class Budget(Section):
    name: Label
    limit: Annotated[float | Expression, PlainValidator(_limit)]
    period: Seconds
    amount: Condition | None = None
    per: Condition | None = None


class Notification(Section):
    on: Annotated[list[NotifiedState], BeforeValidator(_as_list)]
    kind: KindName
    payload: Tree = None

    @property
    def states(self) -> set[str]:
        return {str(state) for each in self.on for state in (ENDED if each == "ended" else [each])}


class Similar(Section):
    same: list[str] = Field(min_length=1)
    within: Seconds
    then: Literal["review", "deny"] = "review"
