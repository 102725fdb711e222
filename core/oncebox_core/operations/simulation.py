"""Replay a changed catalog over stored effects and the facts that they were judged on."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from oncebox._postgres.transactions import Transaction
from oncebox_core.catalog.loading import Catalog
from oncebox_core.catalog.model.kind import StoredKind
from oncebox_core.operations.rules import judge
from oncebox_core.operations.scopes import make_scope
from oncebox_core.store.effects.past_verdicts import past_verdicts
from oncebox_core.store.effects.search import Filter


@dataclass(frozen=True, slots=True)
class Change:
    """`person` is what a person made of it, where one was asked."""

    id: int
    kind: str
    key: str
    was: str
    would_be: str
    rule: str | None
    person: str | None


@dataclass(slots=True)
class Simulation:
    before: Counter[str] = field(default_factory=Counter)
    after: Counter[str] = field(default_factory=Counter)
    changes: list[Change] = field(default_factory=list)
    # Effects that lack a fact which the new catalog asks for.
    lacking_facts: int = 0

    def as_json(self) -> dict[str, Any]:
        total = self.before.total()
        rates = {
            when: counts["review"] / total if total else None
            for when, counts in (("before", self.before), ("after", self.after))
        }
        return {
            "effects": total,
            "lacking_facts": self.lacking_facts,
            "before": dict(self.before),
            "after": dict(self.after),
            "human_intervention_rate": rates,
            "changes": self.changes,
        }


def simulate(tx: Transaction, catalog: Catalog, wanted: Filter) -> Simulation:
    kinds = {name: StoredKind.model_validate(each) for name, each in catalog.definitions.items()}
    simulation = Simulation()
    for case in past_verdicts(tx, wanted):
        if (kind := kinds.get(case.kind)) is None:
            continue
        if kind.facts.keys() - (case.facts or {}).keys():
            simulation.lacking_facts += 1
            continue
        known: dict[str, Any] = {
            "event_key": case.event_key,
            "tenant": case.tenant,
            "facts": case.facts or {},
            "results": case.results or {},
        }
        verdict = judge(
            kind, make_scope(kind, case.kind, case.key, case.payload, case.run, **known)
        )
        would_be = "reject" if kind.payload.faults(case.payload) else verdict.decision
        simulation.before[case.was] += 1
        simulation.after[would_be] += 1
        if would_be != case.was:
            change = Change(
                case.id, case.kind, case.key, case.was, would_be, verdict.rule, case.person
            )
            simulation.changes.append(change)
    return simulation
