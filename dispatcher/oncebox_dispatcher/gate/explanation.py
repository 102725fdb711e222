"""What the gate would make of a payload, without recording it."""

from dataclasses import dataclass, field, replace
from typing import Any

from oncebox._jsontext import dumps
from oncebox._payload_schema import describe_faults
from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.kind import Kind, StoredKind
from oncebox_core.operations import budgets, rules
from oncebox_core.operations.concerns import about_twins
from oncebox_core.operations.rules import Tested
from oncebox_core.store.effects import twins
from oncebox_dispatcher.outbound.replies import plain
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources import make_asker, make_connections
from oncebox_dispatcher.sources.base import NoAnswer
from oncebox_dispatcher.sources.facts import gather_facts


@dataclass(frozen=True, slots=True)
class Explanation:
    decision: str
    reason: str | None
    rule: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    tested: list[Tested] = field(default_factory=list)
    budgets: list[dict[str, Any]] = field(default_factory=list)


async def explain(url: str, kind: StoredKind, scope: Scope, secrets: Secrets) -> Explanation:
    """It reads the facts for real, so it needs the variables that a dispatcher has."""
    name = scope.values["kind"]
    if faults := kind.payload.faults(scope.values["payload"]):
        return Explanation("reject", describe_faults(name, faults))
    resources = Resources(url)
    try:
        account = None
        if connections := make_connections(name, kind, resources):
            account = await connections.read(scope.values["tenant"], secrets)
        if isinstance(account, NoAnswer):
            return Explanation("hold", account.reason)
        secrets = secrets.for_tenant(scope.values["tenant"], account)
        scope = secrets.connect(scope, kind.connection_expressions)
        asks = {
            fact: make_asker(name, kind, source, resources).begin()
            for fact, source in kind.facts.items()
        }
        gathered = await gather_facts(asks, scope, secrets)
        if isinstance(gathered, NoAnswer):
            return Explanation("hold", gathered.reason)
        verdict = rules.judge(kind, gathered)
        facts = plain(gathered.values["facts"], secrets.scrub)
        found = Explanation(verdict.decision, verdict.reason, verdict.rule, facts, verdict.tested)
        if verdict.decision in ("allow", "review"):
            database = resources.database(name, 1)
            found = await _with_budgets(found, database, kind, gathered)
            return (
                await database.run_async(_with_twins, found, kind, gathered)
                if kind.similar
                else found
            )
        return found
    finally:
        await resources.close()


async def _with_budgets(
    found: Explanation, database: Database, kind: Kind, scope: Scope
) -> Explanation:
    try:
        shares = budgets.shares(kind, scope)
    except budgets.NoLimit as error:
        return replace(found, decision="hold", reason=str(error))
    except ExpressionError as error:
        return replace(found, decision="review", reason=str(error))
    ledger = await database.run_async(budgets.read_ledger, shares, [], lock=False)
    found = replace(found, budgets=[ledger.standing(share) for share in shares])
    if over := [each["name"] for each in found.budgets if each["amount"] > each["left"]]:
        return replace(found, decision="review", reason=f"It would exceed the budget {over[-1]}.")
    return found


def _with_twins(tx: Transaction, found: Explanation, kind: Kind, scope: Scope) -> Explanation:
    assert kind.similar
    payload = dumps(scope.values["payload"])
    likeness = (
        twins.likeness_of(tx, scope.values["kind"], payload, scope.values["tenant"], kind.similar)
        or ""
    )
    concern = about_twins(kind.similar, twins.counting(tx, {likeness}, kind.similar)[likeness])
    return replace(found, decision=kind.similar.then, reason=concern.sentence) if concern else found
