"""The bodies of requests, and how OpenAPI describes requests and answers."""

from dataclasses import fields, make_dataclass
from typing import Any, Literal

import jsonschema_rs
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StrictInt, create_model

from oncebox.shared import claims, models
from oncebox.shared.models import DEFAULT_DECISION
from oncebox_core.effects.search import StoppedCall
from oncebox_core.interventions import MAX_REASON_CHARACTERS, Order, Resolution
from oncebox_core.prospects import Prospect
from oncebox_core.reports import Unapplied
from oncebox_core.tenants import TenantStatus


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Query(Body):
    tenant: str | None = Field(None, description="The same as the header X-Oncebox-Tenant.")


class ChosenEffect(Body):
    kind: str
    payload: dict[str, Any]
    run_at: AwareDatetime | None = None
    stopped: bool = Field(
        False, description="A plan has stopped this call, so it is only remembered."
    )


class PlannedCall(Body):
    payload: dict[str, Any]
    names: dict[str, str] | None = None
    action: Literal["create", "review", "stop"] = "create"


class Planning(Body):
    payload: dict[str, Any]
    earlier: list[PlannedCall]
    run: dict[str, Any] = {}


class OfEvent(Body):
    key: str | StrictInt = Field(description="The input event's id.")


class Rescheduling(OfEvent):
    run_at: AwareDatetime


class DecisionRequest(OfEvent):
    name: str = DEFAULT_DECISION
    run: dict[str, Any] | None = None
    effects: list[ChosenEffect]


class Note(Body):
    step: str | None = None
    workflow: str | None = None
    tools_used: list[str] | None = None
    cost: float | None = None
    outcome: str | None = Field(None, description="A label, such as stockout_avoided.")
    value: float | None = Field(None, description="What that outcome is worth.")


class Reasoned(Body):
    reason: str | None = Field(None, max_length=MAX_REASON_CHARACTERS)

    def order(self, actor: str) -> Order:
        return Order(actor, self.reason)


class Ruling(Reasoned):
    revision: StrictInt | None = Field(
        None, description="Refuse unless the payload is still this one."
    )
    attempt: StrictInt | None = Field(
        None, description="Refuse if another attempt has been made since."
    )

    def order(self, actor: str) -> Order:
        return Order(actor, self.reason, self.revision, self.attempt)


class Correction(Ruling):
    changes: dict[str, Any] | None = Field(None, alias="set", description="Fields to correct.")


class Resolving(Ruling):
    resolution: Resolution = Field(alias="as")
    result: dict[str, Any] | None = None


class Deciding(Ruling):
    on_behalf_of: str | None = Field(None, description="For a delegate: the approver who decided.")


class Approving(Correction, Deciding):
    pass


class Settling(Body):
    reference: str | StrictInt | None = None
    provider_key: str | None = None
    outcome: models.ReportedOutcome
    result: Any = None
    reason: str | None = None
    occurred_at: AwareDatetime | None = Field(None, strict=False)


class Claiming(OfEvent):
    payload: dict[str, Any]
    run: dict[str, Any] | None = None
    lease: str = Field(description="A random name for this call, of 16 characters or more.")
    seconds: float = Field(
        claims.LEASE_SECONDS, ge=1, le=3600, description="How long the lease lasts."
    )
    mode: claims.Mode = Field(
        "claim", description="`ask` only records. `observe` will run whatever the answer."
    )
    earlier: str | None = Field(
        None, description="A lease under which this kind has run for this event."
    )


class Renewing(Body):
    leases: list[str] = Field(max_length=10_000)
    seconds: float = Field(claims.LEASE_SECONDS, ge=1, le=3600)


class Ending(Body):
    lease: str
    outcome: claims.CallersOutcome
    reason: str | None = Field(None, max_length=1000)
    result: Any = None
    reply: dict[str, Any] | None = Field(None, description="An error's `body`.")
    call_id: str | None = Field(None, description="After a pause, the call that may go on.")


def _extended(name: str, base: Any, **more: Any) -> type:
    own = {field.name: field.type for field in fields(base) if field.name != "advice"}
    return make_dataclass(name, (own | more).items())


ReceiptAnswer = _extended("Receipt", models.Receipt, created=bool, ok=bool, message=str)
DecisionAnswer = _extended("Decision", models.Decision, effects=list[ReceiptAnswer])  # type: ignore[valid-type]
StoryAnswer = _extended(
    "Story",
    models.Effect,
    waiting_for=str | None,
    history=list[models.HistoryEntry],
    stopped_calls=list[StoppedCall],
    actions=list[Prospect],
)
ToolAnswer = _extended("Tool", models.KindInfo, parameters=dict[str, Any])
ToolsAnswer = create_model("Tools", tools=list[ToolAnswer])  # type: ignore[valid-type]
GuardsAnswer = create_model("Guards", tools=list[models.KindInfo])
ClaimAnswer = _extended("Claim", claims.Claim, receipt=ReceiptAnswer | None)
RenewalAnswer = create_model("Renewal", held=list[str])
EndingAnswer = create_model("Ended", state=str)
AmendmentAnswer = create_model("Amendment", outcome=models.Amendment)
HeardAnswer = create_model(
    "Heard", outcome=Literal[models.Settled, "ignored"], id=int | None, reason=str | None
)
ReportsAnswer = create_model("Reports", reports=list[Unapplied], total=int)
DismissalAnswer = create_model("Dismissal", changed=bool)
PauseAnswer = create_model("Pause", kind=str, paused=bool, changed=bool)
TenantPauseAnswer = create_model("TenantPause", tenant=str, paused=bool, changed=bool)
TenantsAnswer = create_model("Tenants", tenants=list[TenantStatus])


def takes(model: type[BaseModel]) -> dict[str, Any]:
    """`openapi_extra` for a route that reads its own body, as all do, to keep the body's limit."""
    schema = jsonschema_rs.dereference(model.model_json_schema())
    return {"requestBody": {"content": {"application/json": {"schema": schema}}}}
