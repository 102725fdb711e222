"""Lines of effects that share a `subject`, and pass the gate one at a time."""

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.catalog.expressions.language import ExpressionError
from oncebox_core.store.effects import ordering
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.predecessors import Sifted, screen
from oncebox_dispatcher.gate.stops import held, write_stops
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.worker import Worker

_NEWCOMERS = 500
_LONGEST_SUBJECT = 500


def line_everyone_up(tx: Transaction, worker: Worker, secrets: Secrets) -> bool:
    """Put new effects of every kind in their lines. Returns False if some have yet to join.

    No effect may get a turn before that, since an older one of another kind could share its subject.
    """
    is_done = True
    for name, version in ordering.lock_lines(tx).items():
        try:
            definition = worker.definitions.get(tx, name, version)
        except Hold:
            continue
        jobs = ordering.lock_newcomers(tx, name, _NEWCOMERS)
        joined, _ = _join(tx, definition, screen(tx, definition, jobs, secrets))
        in_line = [held(each.job, "In line for its subject.", delay=0) for each in joined.passed]
        news = write_stops(tx, [*joined.stops, *in_line], worker.name)
        log_moves(name, [stop for stop in news if stop.to_state != State.WAITING])
        is_done = is_done and len(jobs) < _NEWCOMERS
    return is_done


def take_turns(tx: Transaction, definition: Definition, sifted: Sifted) -> Sifted:
    """Only the effect at the head of each line passes."""
    joined, subjects = _join(tx, definition, sifted)
    heads = ordering.heads(tx, set(subjects.values()))
    passed, stops = [], list(joined.stops)
    for each in joined.passed:
        if (head := heads[subjects[each.job.id]]) == each.job.id:
            passed.append(each)
        else:
            stops.append(held(each.job, f"Waiting for effect {head}, which has the same subject."))
    ordering.take_turns(tx, [each.job.id for each in passed])
    return Sifted(passed, stops)


def _join(tx: Transaction, definition: Definition, sifted: Sifted) -> tuple[Sifted, dict[int, str]]:
    """Store each effect's subject. Returns those that have one, and the subjects by effect."""
    template = definition.kind.subject
    assert template is not None
    subjects, passed, stops = {}, [], list(sifted.stops)
    for each in sifted.passed:
        try:
            subjects[each.job.id] = template.text(each.scope)[:_LONGEST_SUBJECT]
            passed.append(each)
        except ExpressionError as error:
            stops.append(held(each.job, f"{error} Mend the catalog and apply it."))
    jobs = (each.job for each in passed)
    ordering.join(tx, {job.id: subjects[job.id] for job in jobs if subjects[job.id] != job.subject})
    return Sifted(passed, stops), subjects
