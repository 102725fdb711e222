"""Replay a changed catalog over stored effects and the facts that they were judged on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from oncebox.shared.transactions import Transaction
from oncebox_core.catalog import Catalog, parse_kind, with_declared
from oncebox_core.effects.scopes import make_scope
from oncebox_core.effects.search import Filter
from oncebox_core.gate.rules import judge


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
    kinds = {
        name: parse_kind(each)
        for name, each in with_declared(tx, catalog.definitions, catalog.servers).items()
    }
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
        would_be = "reject" if kind.faults_in(case.payload) else verdict.decision
        simulation.before[case.was] += 1
        simulation.after[would_be] += 1
        if would_be != case.was:
            change = Change(
                case.id, case.kind, case.key, case.was, would_be, verdict.rule, case.person
            )
            simulation.changes.append(change)
    return simulation


class PastVerdict(Struct, frozen=True):
    id: int
    kind: str
    key: str
    event_key: str
    tenant: str
    payload: Any
    run: dict[str, Any] | None
    results: dict[str, Any] | None
    facts: dict[str, Any] | None
    was: str
    person: str | None


def past_verdicts(tx: Transaction, wanted: Filter) -> Iterator[PastVerdict]:
    """Each effect as its agent proposed it, with the last verdict before any person touched it."""
    where, params = wanted.where(tx)
    above = 0
    while cases := tx.objects(
        PastVerdict,
        f"""SELECT e.id, e.kind, i.idempotency_key AS key, i.event_key, i.payload, i.run, e.results,
                   e.tenant, judged.detail -> 'facts' AS facts,
                   coalesce(judged.detail -> 'verdict' ->> 'decision', 'allow') AS was,
                   CASE WHEN person.event = 'declined' THEN 'rejected'
                        WHEN person.detail ? 'set' THEN 'corrected'
                        WHEN person.event = 'approved' THEN 'approved' END AS person
            FROM oncebox.effect e JOIN oncebox.intent i ON i.id = e.id
            LEFT JOIN LATERAL (
                SELECT * FROM oncebox.history
                WHERE effect_id = e.id AND event IN ('approved', 'declined', 'retried')
                ORDER BY id LIMIT 1) person ON true
            LEFT JOIN LATERAL (
                SELECT detail FROM oncebox.history
                WHERE effect_id = e.id AND detail ? 'verdict' AND (id < person.id) IS NOT FALSE
                ORDER BY id DESC LIMIT 1) judged ON true
            WHERE e.id > :above AND i.payload IS NOT NULL AND {where}
              AND (judged.detail IS NOT NULL OR e.attempt > 0)
            ORDER BY e.id LIMIT 50""",
        **params,
        above=above,
    ):
        yield from cases
        above = cases[-1].id
