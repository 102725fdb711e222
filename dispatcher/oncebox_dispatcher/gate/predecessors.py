"""Screen a batch, and hold each effect until those that it comes `after` are done."""

from dataclasses import dataclass
from typing import Any

from oncebox._jsontext import dumps, loads
from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.catalog.expressions.language import Scope
from oncebox_core.operations.scopes import job_scope
from oncebox_core.store.effects import ordering
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Move
from oncebox_core.store.effects.ordering import Relative
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.screening import obstacle
from oncebox_dispatcher.gate.stops import held
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets


@dataclass(frozen=True, slots=True)
class Candidate:
    """An effect on its way through the gate, with what its expressions see so far."""

    job: Job
    scope: Scope


@dataclass(frozen=True, slots=True)
class Sifted:
    passed: list[Candidate]
    stops: list[Move]


def screen(tx: Transaction, definition: Definition, jobs: list[Job], secrets: Secrets) -> Sifted:
    kind, passed, stops = definition.kind, [], []
    events = {job.event_key for job in jobs}
    relatives = ordering.relatives(tx, events, kind.after) if kind.after and jobs else {}
    for job in jobs:
        scope = job_scope(job, kind, secrets.reveal)
        if stop := obstacle(tx, job, definition, scope):
            stops.append(stop)
            continue
        results: dict[str, Any] = {}
        try:
            for name in kind.after:
                found = relatives.get((job.event_key, name), [])
                results |= _result(name, found, scope.values["payload"], kind.one_per)
        except Hold as hold:
            if job.subject:  # It leaves its line, since its predecessor may stand behind it there.
                ordering.join(tx, {job.id: None})
            stops.append(held(job, str(hold)))
        else:
            passed.append(Candidate(job, scope.plus(facts={}, results=results)))
    return Sifted(passed, stops)


def _result(name: str, found: list[Relative], payload: Any, one_per: list[str]) -> dict[str, Any]:
    """Where both kinds are `one_per` a field, only the predecessor with the same value counts."""
    mine = loads(dumps({field: payload.get(field) for field in one_per}))
    found = [r for r in found if all(mine.get(f, value) == value for f, value in r.one_per.items())]
    if not found:
        raise Hold(f"Waiting for {name}, which is not recorded for this event.")
    for blocker in found:
        if blocker.state != State.DONE:
            is_moving = blocker.state in (State.PROPOSED, State.READY, State.RUNNING)
            standing = "is not done yet" if is_moving else f"is {blocker.state}"
            raise Hold(f"Waiting for {name} (effect {blocker.id}), which {standing}.")
    if any(relative.erased for relative in found):
        return {}  # A template that needs the erased result then fails, and holds the effect.
    is_one = found[0].one_per.keys() <= mine.keys()
    return {name: found[0].result if is_one else [relative.result for relative in found]}
