"""From a verdict, the budgets and the approvals so far, to an effect's next state."""

from decimal import Decimal
from typing import Any

from msgspec import Struct, field, structs

from oncebox._jsontext import brief, shortest
from oncebox._limits import storable
from oncebox.states import State
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations.budgets import Ledger, Share
from oncebox_core.operations.concerns import Concern
from oncebox_core.operations.rules import Verdict, may_approve, may_delegate
from oncebox_core.operations.scopes import request_digest
from oncebox_core.people import person
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Judged
from oncebox_dispatcher.outbound.replies import MAX_REASON_CHARACTERS


class Case(Struct, frozen=True):
    job: Job
    scope: Scope
    verdict: Verdict
    shares: list[Share] = field(default_factory=list)
    share_error: str | None = None
    concerns: list[Concern] = field(default_factory=list)
    account: str | None = None
    turns: list[str] = field(default_factory=list)


def conclude(case: Case, kind: Kind, version: int, ledger: Ledger) -> Judged:
    verdict = case.verdict
    stored: dict[str, Any] = {"decision": verdict.decision, "rule": verdict.rule}
    if case.account:
        stored["account"] = case.account
    if case.scope.masks:
        stored["masks"] = sorted(case.scope.masks)
    if verdict.decision in ("reject", "deny"):
        move = _move(case, version, stored, State.REJECTED, "rejected", verdict.reason)
        return structs.replace(move, correctable=verdict.decision == "reject")
    standings = [ledger.standing(share) for share in case.shares]
    over = [each["name"] for each in standings if each["amount"] > each["left"]]
    concerns = [verdict.reason] if verdict.decision == "review" else []
    concerns += [f"It would exceed the budget {name}." for name in over]
    concerns += [each.sentence for each in case.concerns]
    if case.concerns:
        stored["named"] = [name for each in case.concerns for name in each.names]
    if case.share_error:
        over.append("")
        concerns.append(f"Its share of a budget could not be worked out: {case.share_error}")
    if standings:
        stored["budgets"] = standings
    if concerns:
        stored |= {"approvals": verdict.approvals, "approvers": verdict.approvers, "over": over}
        stored |= {"delegates": verdict.delegates} if verdict.delegates else {}
        stored["request"] = request_digest(kind, case.scope)
        return _review(case, kind, version, stored, " ".join(filter(None, concerns)))
    return _move(case, version, stored, State.READY, "allowed", verdict.reason)


def _review(case: Case, kind: Kind, version: int, stored: dict[str, Any], why: str) -> Judged:
    asked, approvals = case.job.verdict or {}, case.job.approvals or []
    # An approval covers one request, and only the concerns that its approver was told of.
    is_same_request = all(asked.get(key) == stored.get(key) for key in ("request", "account"))
    still_stands = is_same_request and all(
        set(stored.get(key, [])) <= set(asked.get(key, [])) for key in ("over", "named")
    )
    dearer = _dearer(asked, stored) or (approvals and _changed_fact(case, kind))
    counting = (each for each in approvals if still_stands and not dearer and _counts(each, stored))
    valid = list({person(each["by"]): each for each in counting}.values())
    if len(valid) >= stored["approvals"]:
        reason = f"Approved by {' and '.join(each['by'] for each in valid)}, and checked again."
        return _move(case, version, stored, State.READY, "allowed", reason)
    if stored["approvals"] > 1:
        why += f" It needs {stored['approvals']} different approvers."
    if len(valid) < len(approvals):
        change = "its terms have changed" if is_same_request else "the request would now differ"
        why = f"The approval has lapsed, because {dearer or change}. {why}"
    move = _move(case, version, stored, State.AWAITING_APPROVAL, "sent_to_review", why)
    # A correction that still lacks approvals has raised the revision already.
    is_as_shown = len(valid) == len(approvals) < asked.get("approvals", 1)
    return structs.replace(
        move, approvals=valid, is_new_request=bool(approvals) and not is_as_shown
    )


def _counts(approval: dict[str, Any], verdict: dict[str, Any]) -> bool:
    is_direct = "through" not in approval
    return may_approve(approval["by"], verdict["approvers"]) and (
        is_direct or may_delegate(approval["through"], verdict)
    )


def _dearer(asked: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Says so if it would take more of a budget than its approvers were shown."""
    shown = {each["name"]: Decimal(str(each["amount"])) for each in asked.get("budgets", [])}
    for each in now.get("budgets", []):
        if each["amount"] > (before := shown.get(each["name"], each["amount"])):
            rise = f"from {shortest(before)} to {shortest(each['amount'])}"
            return f"its share of {each['name']} has risen {rise}"
    return None


def _changed_fact(case: Case, kind: Kind) -> str | None:
    """Says so if a rule has read a fact that is no longer what its approvers were shown."""
    applied = {each.label for each in case.verdict.tested if each.stage == "rule"}
    conditions = (rule.when for rule in kind.policy or [] if rule.name in applied and rule.when)
    for path in sorted({path for each in conditions for path in each.fact_paths}):
        before, now = (_part(facts, path) for facts in (case.job.facts, case.scope.values["facts"]))
        if before != now:
            name = ".".join(("facts", *path))
            return f"{name} has changed from {brief(before, 60)} to {brief(now, 60)}"
    return None


def _part(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else value
    return value


def _move(
    case: Case, version: int, stored: dict[str, Any], state: State, event: str, reason: str | None
) -> Judged:
    values = case.scope.values
    return Judged(
        **case.job.standing(),
        to_state=state,
        event=event,
        reason=reason and storable(reason)[:MAX_REASON_CHARACTERS],
        catalog_version=version,
        facts=values["facts"],
        results=values["results"],
        verdict=stored,
        detail={"verdict": stored, "facts": values["facts"], "catalog_version": version},
    )
