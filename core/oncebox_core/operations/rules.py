"""Checks and policy: what the rules make of a payload and its facts. Nothing here does I/O."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.gate import Rule
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.people import person

Decision = Literal["allow", "review", "deny", "reject", "hold"]


class Tested(Struct, frozen=True):
    """One expression, and what it gave: true, false or an error."""

    stage: Literal["check", "rule"]
    label: str
    gave: bool | str


class Verdict(Struct, frozen=True):
    """`reject` is a failed check, which a corrected payload may pass. `deny` stands."""

    decision: Decision
    reason: str | None = None
    rule: str | None = None
    approvals: int = 1
    approvers: list[str] = []
    delegates: list[str] = []
    tested: list[Tested] = []


def judge(kind: Kind, scope: Scope) -> Verdict:
    """An error never falls through to the next check or rule."""
    tested = []
    for check in kind.checks:
        try:
            passed = check.that.holds(scope)
            tested.append(Tested("check", check.that.source, passed))
            if not passed:
                return Verdict("reject", check.otherwise.text(scope), tested=tested)
        except ExpressionError as error:
            tested.append(Tested("check", check.that.source, str(error)))
            return Verdict("hold", f"A check could not be made: {error}", tested=tested)
    try:
        return _by_policy(kind, scope, tested)
    except _NoApprovers as error:
        return Verdict("hold", str(error), tested=tested)


class _NoApprovers(Exception):
    """An empty list of approvers would admit anyone, so the effect must wait instead."""


def _approvers(rule: Rule, scope: Scope) -> list[str]:
    if rule.approvers_from is None:
        return rule.approvers
    opening = f"The rule {rule.name} cannot name its approvers:"
    try:
        names = rule.approvers_from.value(scope, needed=True)
    except ExpressionError as error:
        raise _NoApprovers(f"{opening} {error}") from None
    if not isinstance(names, list) or not all(isinstance(n, str) and n.strip() for n in names):
        raise _NoApprovers(f"{opening} `{rule.approvers_from.source}` gave no list of names.")
    names = list(dict.fromkeys(names))
    if (count := len(set(map(person, names)))) < rule.approvals:
        raise _NoApprovers(
            f"{opening} it needs {rule.approvals}, and `{rule.approvers_from.source}` gave {count}."
        )
    return names


def _by_policy(kind: Kind, scope: Scope, tested: list[Tested]) -> Verdict:
    if kind.policy is None:
        return Verdict("allow", tested=tested)
    for place, rule in enumerate(kind.policy):
        try:
            matches = rule.when is None or rule.when.holds(scope)
        except ExpressionError as error:
            tested.append(Tested("rule", rule.name, str(error)))
            return replace(_unapplied(kind.policy[place:], scope, error), tested=tested)
        tested.append(Tested("rule", rule.name, matches))
        if matches:
            return _ruling(rule, scope, tested)
    return Verdict("review", "No rule allows it, so a person must review it.", tested=tested)


def _unapplied(remaining: list[Rule], scope: Scope, error: ExpressionError) -> Verdict:
    """Any rule from the broken one on might have matched, so the review must satisfy them all."""
    reason = f"The rule {remaining[0].name} could not be applied: {error}"
    approvals = max(rule.approvals for rule in remaining)
    lists = [set(names) for rule in remaining if (names := _approvers(rule, scope))]
    approvers = sorted(set.intersection(*lists)) if lists else []
    if lists and len(approvers) < approvals:
        return Verdict("hold", f"{reason} No one review would satisfy every rule that might match.")
    return Verdict("review", reason, remaining[0].name, approvals, approvers)


def _ruling(rule: Rule, scope: Scope, tested: list[Tested]) -> Verdict:
    said = {"allow": "allows it", "review": "asks for review", "deny": "denies it"}[rule.then]
    why = f": {rule.reason.rstrip('.')}" if rule.reason else ""
    reason = f"The rule {rule.name} {said}{why}."
    return Verdict(
        rule.then,
        reason,
        rule.name,
        rule.approvals,
        _approvers(rule, scope),
        rule.delegates,
        tested,
    )


def may_approve(actor: str, approvers: list[str]) -> bool:
    """A rule names an approver in full, as token:ops, or by the name alone. No names admit anyone."""
    return not approvers or actor in approvers or actor.partition(":")[2] in approvers


def may_delegate(token: str, verdict: Mapping[str, Any]) -> bool:
    """A delegate speaks only for approvers whom the rule names, and only if it is named too."""
    return bool(verdict.get("approvers") and verdict.get("delegates")) and may_approve(
        token, verdict["delegates"]
    )
