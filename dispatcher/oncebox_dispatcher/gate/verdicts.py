"""From a verdict, the budgets and the approvals so far, to an effect's next state."""

import hashlib
import re
from dataclasses import dataclass, replace
from datetime import timedelta
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct, field, structs

from oncebox.shared.jsontext import brief, shortest
from oncebox.shared.limits import storable
from oncebox.shared.replies import MAX_REASON_CHARACTERS
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import gate
from oncebox_core.catalog import ExpressionError, Fact, Kind, Scope, Similar, person, render
from oncebox_core.effects import Job, holds, queue
from oncebox_core.effects.moves import Held, Judged
from oncebox_core.effects.scopes import request_digest, without_secrets
from oncebox_dispatcher.gate.screening import held, soon


class Case(Struct, frozen=True):
    job: Job
    scope: Scope
    verdict: gate.Verdict
    shares: list[gate.Share] = field(default_factory=list)
    share_error: str | None = None
    concerns: list[gate.Concern] = field(default_factory=list)
    account: str | None = None
    turns: list[str] = field(default_factory=list)


def conclude(case: Case, kind: Kind, version: int, ledger: gate.Ledger) -> Judged:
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
    changed = _budget_rise(asked, stored) or (approvals and _changed_fact(case, kind))
    counting = (
        each for each in approvals if still_stands and not changed and _counts(each, stored)
    )
    valid = list({person(each["by"]): each for each in counting}.values())
    if len(valid) >= stored["approvals"]:
        reason = f"Approved by {' and '.join(each['by'] for each in valid)}, and checked again."
        return _move(case, version, stored, State.READY, "allowed", reason)
    if stored["approvals"] > 1:
        why += f" It needs {stored['approvals']} different approvers."
    if len(valid) < len(approvals):
        change = "its terms have changed" if is_same_request else "the request would now differ"
        why = f"The approval has lapsed, because {changed or change}. {why}"
    move = _move(case, version, stored, State.AWAITING_APPROVAL, "sent_to_review", why)
    # A correction that still lacks approvals has raised the revision already.
    is_as_shown = len(valid) == len(approvals) < asked.get("approvals", 1)
    return structs.replace(
        move, approvals=valid, is_new_request=bool(approvals) and not is_as_shown
    )


def _counts(approval: dict[str, Any], verdict: dict[str, Any]) -> bool:
    is_direct = "through" not in approval
    return gate.may_approve(approval["by"], verdict["approvers"]) and (
        is_direct or gate.may_delegate(approval["through"], verdict)
    )


def _budget_rise(asked: dict[str, Any], now: dict[str, Any]) -> str | None:
    """A phrase on the rise, if the effect would take more of a budget than its approvers were shown."""
    shown = {each["name"]: Decimal(str(each["amount"])) for each in asked.get("budgets", [])}
    for each in now.get("budgets", []):
        if each["amount"] > (before := shown.get(each["name"], each["amount"])):
            rise = f"from {shortest(before)} to {shortest(each['amount'])}"
            return f"its share of {each['name']} has risen {rise}"
    return None


def _changed_fact(case: Case, kind: Kind) -> str | None:
    """A phrase on the change, if a rule has read a fact that differs from what its approvers were shown."""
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
    return Judged.of(
        case.job,
        state,
        event,
        reason and storable(reason)[:MAX_REASON_CHARACTERS],
        catalog_version=version,
        facts=values["facts"],
        results=values["results"],
        verdict=stored,
        detail={"verdict": stored, "facts": values["facts"], "catalog_version": version},
    )


@dataclass(frozen=True, slots=True)
class SimilarEffects:
    """The effects that count as twins, by their likeness. It holds until its transaction ends."""

    similar: Similar | None
    likenesses: dict[int, list[str]]
    counting: dict[str, list[gate.Twin]]

    @classmethod
    def read(cls, tx: Transaction, similar: Similar | None, cases: list[Case]) -> "SimilarEffects":
        if similar is None or not cases:
            return cls(None, {}, {})
        likenesses = gate.lock_likenesses(tx, [case.job.id for case in cases], similar)
        digests = {digest for each in likenesses.values() for digest in each}
        return cls(similar, likenesses, gate.counted_twins(tx, digests, similar))

    def weigh(self, case: Case) -> Case:
        if self.similar is None or case.verdict.decision in ("reject", "deny"):
            return case
        alike = gate.with_any_likeness(self.counting, self.likenesses[case.job.id])
        if (concern := gate.about_twins(self.similar, gate.twins_of(case.job, alike))) is None:
            return case
        if self.similar.then == "deny":
            return structs.replace(case, verdict=gate.Verdict("deny", concern.sentence))
        return structs.replace(case, concerns=[*case.concerns, concern])

    def after(self, verdict: Judged) -> "SimilarEffects":
        """A copy that includes this verdict, for judging the rest of the batch."""
        if verdict.id not in self.likenesses:
            return self
        counting = dict(self.counting)
        for likeness in self.likenesses[verdict.id]:
            alike = [twin for twin in counting.get(likeness, []) if twin.id != verdict.id]
            if verdict.to_state != State.REJECTED:
                named = (verdict.verdict or {}).get("named")
                alike.append(gate.Twin(verdict.id, verdict.to_state, likeness, named))
            counting[likeness] = alike
        return replace(self, counting=counting)


# Effects whose checks read the same fact pass the gate one at a time. Three refunds may each find enough
# money left. So facts are read with no lock, and a verdict counts only if no effect on the same facts was
# under way meanwhile. All of an effect's turns are taken at once.
_encode_sorted = msgspec.json.Encoder(order="sorted", decimal_format="number").encode
_AMOUNT = re.compile(r"(amount|cents|price|total|sum|quantity|qty)$", re.IGNORECASE)
_UNDER_WAY = (State.READY, State.RUNNING, State.ACCEPTED, State.IN_DOUBT)
# A `sql` effect's row becomes visible a moment after the time at which it counts as done.
_COMMITTING = timedelta(seconds=0.2)


def turns_of(kind: Kind, scope: Scope) -> list[str]:
    """A digest of each fact's question, with its parameters. A fact that has none takes no turn."""
    if not kind.facts_in_turn:
        return []
    scope = without_secrets(kind, scope)
    questions = (_question(fact, scope) for fact in kind.facts_in_turn.values())
    asked = (_encode_sorted([scope.values["tenant"], each]) for each in questions if each)
    return sorted({hashlib.blake2b(each, digest_size=12).hexdigest() for each in asked})


def _question(fact: Fact, scope: Scope) -> Any:
    if fact.python and fact.params is None:
        # It is given the whole payload, whose amounts and prose do not say what it is about.
        fields = scope.values["payload"].items()
        return fact.python, {n: v for n, v in fields if n.lower().endswith("id") or _is_a_word(v)}
    if not fact.has_parameters:
        return None
    tool = fact.mcp and [fact.mcp.server, fact.mcp.tool, fact.mcp.arguments]
    request = fact.http and [fact.http.url, fact.http.query]
    source = " ".join((fact.sql or fact.python or "").split())
    try:
        parts = filter(None, (fact.database, fact.params, request, tool))
        return source, [_without_amounts(render(part, scope)) for part in parts]
    except (
        ExpressionError
    ):  # It depends on a connection's fields, so the turn is the whole tenant's.
        return source, None


def _without_amounts(asked: Any) -> Any:
    """Drop amounts from a fact's parameters. "Is 80 left?" and "Is 70 left?" read the same balance."""
    if isinstance(asked, dict):
        return {n: _without_amounts(v) for n, v in asked.items() if not _AMOUNT.search(n)}
    return list(map(_without_amounts, asked)) if isinstance(asked, list) else asked


def _is_a_word(value: Any) -> bool:
    return isinstance(value, str) and " " not in value


class FactTurns:
    """The turns that one batch asks for. They stay locked until its transaction ends."""

    def __init__(self, tx: Transaction, kind: Kind, cases: list[Case]) -> None:
        self._margin = _COMMITTING if kind.sql else timedelta()
        self._stored = {turn: case.job.id for case in reversed(cases) for turn in case.turns}
        holders = holds.lock_fact_turns(tx, self._stored) if self._stored else []
        self._holders = {each.digest: each for each in holders}
        self._stored |= {each.digest: each.id for each in holders}
        self._last = {each.digest: each.id for each in holders if each.state in _UNDER_WAY}
        self._taken: dict[str, int] = {}
        self._stale: list[int] = []
        self.holds: list[Held] = []

    def admits(self, case: Case) -> bool:
        """Whether the effect may pass now. If not, it waits for the one before it, or rereads its facts."""
        job = case.job
        if busy := [turn for turn in case.turns if turn in self._last]:
            self.holds.append(self._hold(job, busy[0]))
            self._last |= dict.fromkeys(busy, job.id)
            return False
        holders = (self._holders[turn] for turn in case.turns if turn in self._holders)
        if any(each.attempt and each.state_since + self._margin > job.now for each in holders):
            self._stale.append(job.id)
            return False
        return True

    def take(self, case: Case) -> None:
        self._taken |= dict.fromkeys(case.turns, case.job.id)
        self._last |= dict.fromkeys(case.turns, case.job.id)

    def store(self, tx: Transaction) -> None:
        changed = {turn: own for turn, own in self._taken.items() if self._stored[turn] != own}
        holds.give_fact_turns(tx, changed)
        queue.postpone(tx, self._stale, 0)

    def _hold(self, job: Job, turn: str) -> Held:
        which = "another effect"
        if (holder := self._holders.get(turn)) and holder.state in (State.ACCEPTED, State.IN_DOUBT):
            which = f"effect {holder.id}, which is {holder.state.replace('_', ' ')}"
        reason = f"Its checks read the same fact as those of {which}, so it waits for that to end."
        return soon(held(job, reason, holds.ending_of(self._last[turn])), 1)
