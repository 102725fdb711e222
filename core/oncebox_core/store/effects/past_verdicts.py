"""What the gate made of stored effects, for `simulate` to compare with."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from oncebox._postgres.transactions import Transaction
from oncebox_core.store.effects.search import Filter


@dataclass(frozen=True, slots=True)
class PastVerdict:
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
