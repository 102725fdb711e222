"""What the gate would make of a payload, without recording it."""

from dataclasses import dataclass, field
from typing import Any

from oncebox._payload_schema import describe_faults
from oncebox._postgres.database import Database
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations import rules
from oncebox_core.operations.budgets import Ledger
from oncebox_core.operations.rules import Tested
from oncebox_dispatcher.gate.judgement import budget_standing
from oncebox_dispatcher.outbound.replies import plain
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders.base import Resources
from oncebox_dispatcher.sources.base import NoAnswer, gather_facts, make_asker


@dataclass(slots=True)
class Explanation:
    decision: str
    reason: str | None
    rule: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    tested: list[Tested] = field(default_factory=list)
    budgets: list[dict[str, Any]] = field(default_factory=list)


async def explain(url: str, kind: Kind, scope: Scope, secrets: Secrets) -> Explanation:
    """It reads the facts for real, so it needs the variables that a dispatcher has."""
    name = scope.values["kind"]
    if faults := kind.payload.faults(scope.values["payload"]):
        return Explanation("reject", describe_faults(name, faults))
    resources = Resources(url, "explain")
    try:
        askers = {fact: make_asker(name, source, resources) for fact, source in kind.facts.items()}
        (gathered,) = await gather_facts(askers, [scope], secrets)
        if isinstance(gathered, NoAnswer):
            return Explanation("hold", gathered.reason)
        tested: list[Tested] = []
        verdict = rules.judge(kind, gathered, tested)
        found = Explanation(
            verdict.decision,
            verdict.reason,
            verdict.rule,
            plain(gathered.values["facts"], secrets.scrub),
            tested,
        )
        if verdict.decision in ("allow", "review"):
            await _add_budgets(found, resources.database(name, 1), kind, gathered)
        return found
    finally:
        await resources.close()


async def _add_budgets(found: Explanation, database: Database, kind: Kind, scope: Scope) -> None:
    try:
        shares = rules.shares(kind, scope)
    except ExpressionError as error:
        found.decision, found.reason = "review", str(error)
        return
    ledger = await database.run_async(Ledger, shares, [], lock=False)
    found.budgets = [budget_standing(share, ledger) for share in shares]
    for standing in found.budgets:
        if standing["amount"] > standing["left"]:
            found.decision, found.reason = (
                "review",
                f"It would exceed the budget {standing['name']}.",
            )
