"""The gate's first steps, which need only the outbox: schema, predecessors and subject."""

from dataclasses import dataclass, field
from typing import Any

from oncebox._jsontext import dumps, loads
from oncebox._postgres.transactions import Db
from oncebox.states import State
from oncebox_core.catalog.expressions.language import ExpressionError, Scope
from oncebox_core.operations.scopes import job_scope
from oncebox_core.store.effects import ordering, queue
from oncebox_core.store.effects.ordering import Relative
from oncebox_core.store.effects.queue import Job, Stop
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.delivery.claim import held, obstacle, write_stops
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.worker import Worker

_STATES = (State.WAITING, State.PROPOSED)
_NEWCOMERS = 500
_LONGEST_SUBJECT = 500


@dataclass(slots=True)
class Admission:
    name: str
    definition: Definition
    worker: Worker
    secrets: Secrets
    admitted: list[tuple[Job, Scope]] = field(default_factory=list)
    _stops: list[tuple[Job, Stop]] = field(default_factory=list)

    def take(self, db: Db, limit: int) -> bool:
        """Fill `admitted`. True if more may be due."""
        kind = self.definition.kind
        queue.guard_transaction(db, self.worker.lease_seconds)
        if kind.subject and not self._line_everyone_up(db):
            return True
        jobs = queue.lock_due(db, self.name, self.definition.version, _STATES, limit)
        self._screen(db, jobs)
        if kind.subject:
            self._keep_those_whose_turn_it_is(db)
        self._write_stops(db)
        # Other gates leave these alone for a while. Should this one die, they fall due again.
        reading = sum(source.timeout for source in kind.facts.values())
        queue.postpone(
            db, [job.id for job, _ in self.admitted], reading + self.worker.lease_seconds
        )
        return len(jobs) == limit

    def _screen(self, db: Db, jobs: list[Job]) -> None:
        kind = self.definition.kind
        events = {job.event_key for job in jobs}
        relatives = ordering.relatives(db, events, kind.after) if kind.after and jobs else {}
        for job in jobs:
            scope = job_scope(job, kind, self.secrets.reveal)
            stop = obstacle(db, job, kind, scope)
            results: dict[str, Any] = {}
            for name in kind.after if stop is None else ():
                try:
                    found = relatives.get((job.event_key, name), [])
                    results |= _result(name, found, scope.values["payload"], kind.one_per)
                except Hold as hold:
                    if job.subject:  # Its predecessor may be behind it in the same line.
                        ordering.join(db, {job.id: None})
                    stop = held(job, str(hold))
                    break
            if stop:
                self._stops.append((job, stop))
            else:
                self.admitted.append((job, scope.plus(facts={}, results=results)))

    def _line_everyone_up(self, db: Db) -> bool:
        """No effect gets a turn while an older one, of any kind, has yet to find its line."""
        is_done = True
        for name, version in ordering.lock_lines(db).items():
            try:
                definition = self.worker.definitions.get(db, name, version)
            except Hold:
                continue
            other = Admission(name, definition, self.worker, self.secrets)
            jobs = ordering.lock_newcomers(db, name, _NEWCOMERS)
            other._screen(db, jobs)
            other._join(db)
            for job, _ in other.admitted:
                stop = held(job, "In line for its subject.")
                stop.delay = 0
                other._stops.append((job, stop))
            other._write_stops(db)
            is_done = is_done and len(jobs) < _NEWCOMERS
        return is_done

    def _join(self, db: Db) -> dict[int, str]:
        template = self.definition.kind.subject
        assert template is not None
        subjects = {}
        for job, scope in self.admitted:
            try:
                subjects[job.id] = template.text(scope)[:_LONGEST_SUBJECT]
            except ExpressionError as error:
                self._stops.append((job, held(job, f"{error} Mend the catalog and apply it.")))
        self.admitted = [(job, scope) for job, scope in self.admitted if job.id in subjects]
        ordering.join(
            db, {j.id: subjects[j.id] for j, _ in self.admitted if subjects[j.id] != j.subject}
        )
        return subjects

    def _keep_those_whose_turn_it_is(self, db: Db) -> None:
        subjects = self._join(db)
        heads = ordering.heads(db, set(subjects.values()))
        for job, _ in self.admitted:
            if heads[subjects[job.id]] != job.id:
                reason = (
                    f"Waiting for effect {heads[subjects[job.id]]}, which has the same subject."
                )
                self._stops.append((job, held(job, reason)))
        self.admitted = [(j, scope) for j, scope in self.admitted if heads[subjects[j.id]] == j.id]
        ordering.take_turns(db, [job.id for job, _ in self.admitted])

    def _write_stops(self, db: Db) -> None:
        news = write_stops(db, self._stops, self.worker.name, self.definition.version)
        log_moves(self.name, [stop for stop in news if stop.to_state != State.WAITING])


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
    is_one = found[0].one_per.keys() <= mine.keys()
    if any(relative.erased for relative in found):
        return {}  # So that a template which needs the result holds the effect.
    return {name: found[0].result if is_one else [relative.result for relative in found]}
