"""Checks and policy: what the rules make of a payload and its facts. Nothing here does I/O."""

import hashlib
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.catalog.expressions.templates import as_text
from oncebox_core.catalog.model.gate import Budget, Rule
from oncebox_core.catalog.model.kind import Kind

Decision = Literal["allow", "review", "deny", "reject", "hold"]


@dataclass(frozen=True, slots=True)
class Tested:
    """One expression, and what it gave: true, false or an error."""

    stage: Literal["check", "rule"]
    label: str
    gave: bool | str


@dataclass(frozen=True, slots=True)
class Verdict:
    """`reject` is a failed check, which a corrected payload may pass. `deny` stands."""

    decision: Decision
    reason: str | None = None
    rule: str | None = None
    approvals: int = 1
    approvers: list[str] = field(default_factory=list)


def judge(kind: Kind, scope: Scope, tested: list[Tested] | None = None) -> Verdict:
    """An error never falls through to the next check or rule. `tested` collects each step."""
    steps = [] if tested is None else tested
    for check in kind.checks:
        try:
            passed = check.that.holds(scope)
            steps.append(Tested("check", check.that.source, passed))
            if not passed:
                return Verdict("reject", check.otherwise.text(scope))
        except ExpressionError as error:
            steps.append(Tested("check", check.that.source, str(error)))
            return Verdict("hold", f"A check could not be made: {error}")
    if kind.policy is None:
        return Verdict("allow")
    for place, rule in enumerate(kind.policy):
        try:
            matches = rule.when is None or rule.when.holds(scope)
        except ExpressionError as error:
            steps.append(Tested("rule", rule.name, str(error)))
            return _unapplied(kind.policy[place:], error)
        steps.append(Tested("rule", rule.name, matches))
        if matches:
            return _ruling(rule)
    return Verdict("review", "No rule allows it, so a person must review it.")


def _unapplied(remaining: list[Rule], error: ExpressionError) -> Verdict:
    """Any rule from the broken one on might have matched, so the review must satisfy them all."""
    reason = f"The rule {remaining[0].name} could not be applied: {error}"
    approvals = max(rule.approvals for rule in remaining)
    lists = [set(rule.approvers) for rule in remaining if rule.approvers]
    approvers = sorted(set.intersection(*lists)) if lists else []
    if lists and len(approvers) < approvals:
        return Verdict("hold", f"{reason} No one review would satisfy every rule that might match.")
    return Verdict("review", reason, remaining[0].name, approvals, approvers)


def _ruling(rule: Rule) -> Verdict:
    said = {"allow": "allows it", "review": "asks for review", "deny": "denies it"}[rule.then]
    why = f": {rule.reason.rstrip('.')}" if rule.reason else ""
    reason = f"The rule {rule.name} {said}{why}."
    return Verdict(rule.then, reason, rule.name, rule.approvals, rule.approvers)


@dataclass(frozen=True, slots=True)
class Share:
    """What an effect would take of a budget. `scope` stands for the value of `per`."""

    budget: Budget
    scope: str
    amount: Decimal


def shares(kind: Kind, scope: Scope) -> list[Share]:
    """Raises `ExpressionError` where a share cannot be worked out."""
    found = []
    for budget in kind.budgets:
        amount = budget.amount.value(scope) if budget.amount else 1
        # A negative amount would make room for others.
        if isinstance(amount, bool) or not isinstance(amount, int | Decimal) or amount < 0:
            raise ExpressionError(f"The amount for {budget.name} is not a number of 0 or more.")
        per = as_text(budget.per.value(scope)) if budget.per else ""
        found.append(Share(budget, hashlib.sha256(per.encode()).hexdigest()[:32], Decimal(amount)))
    return found


def may_approve(actor: str, approvers: list[str]) -> bool:
    """A rule names an approver in full, as token:ops, or by the name alone. No names admit anyone."""
    return not approvers or actor in approvers or actor.partition(":")[2] in approvers
