"""Lines of effects that share a `subject`, and pass the gate one at a time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.operations import waits
from oncebox_core.scoping import scoped
from oncebox_core.store.catalogs import UnreadableKind
from oncebox_core.store.effects import ordering
from oncebox_core.store.effects.jobs import BATCH_BYTES, Job
from oncebox_core.store.effects.moves import Held
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.sifting import Candidate, Sifted, sift
from oncebox_dispatcher.gate.stops import held, soon, write_stops
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.telemetry.logs import log_moves
from oncebox_dispatcher.worker import Worker

_NEWCOMERS, _FEWEST_NEWCOMERS = 500, 5
_LONGEST_SUBJECT = 500


@dataclass(frozen=True, slots=True)
class _Joined:
    """`subjects` has the subject of each effect that passed."""

    sifted: Sifted
    subjects: dict[int, str]


def line_everyone_up(
    tx: Transaction, worker: Worker, kind: str, room: int, tenants: list[str]
) -> dict[str, datetime]:
    """Put new effects of every kind in their lines, and hold all but `room` heads of `kind`.

    For each tenant, or for none, whose effects have not all joined, it returns the moment up to which
    all have. A later effect must not get a turn, since an older one of another kind could share its subject.
    """
    joined: dict[str, _Joined] = {}
    until: dict[str, datetime] = {}
    each_tenant = max(_FEWEST_NEWCOMERS, _NEWCOMERS // max(1, len(tenants)))
    for name, version in ordering.lock_lines(tx, per_tenant=bool(tenants)).items():
        try:
            definition = worker.definitions.get(tx, name, version)
        except UnreadableKind:
            continue
        jobs = (
            ordering.lock_tenants_newcomers(tx, name, tenants, each_tenant)
            if tenants
            else ordering.lock_newcomers(tx, name, _NEWCOMERS)
        )
        sifted = sift(tx, definition, jobs, Secrets(definition.kind.plain))
        joined[name] = _join(tx, definition, jobs, sifted)
        for tenant, moment in _unfinished(jobs, tenants or [""], each_tenant):
            until[tenant] = min(moment, until.get(tenant, moment))
    heads = ordering.heads(tx, {s for each in joined.values() for s in each.subjects.values()})
    for name, each in joined.items():
        first, behind = _split(each, heads)
        later = first[room if name == kind else 0 :]
        in_line = [
            soon(held(one.job, "In line for its subject.", waits.SUBJECT), 0) for one in later
        ]
        news = write_stops(tx, name, [*each.sifted.stops, *behind, *in_line], worker.name)
        log_moves(name, [stop for stop in news if stop.to_state != State.WAITING])
    return until


def _unfinished(jobs: list[Job], tenants: list[str], most: int) -> Iterator[tuple[str, datetime]]:
    moments: dict[str, list[datetime]] = defaultdict(list)
    for job in jobs:
        moments[job.tenant].append(job.waiting_since)
    # The bound on a batch's size may have left out the last of these, and all who follow it.
    is_cut = sum(job.size for job in jobs) >= BATCH_BYTES
    unread = set(tenants[tenants.index(jobs[-1].tenant) :] if is_cut else ())
    for tenant in tenants:
        if len(moments[tenant]) == most or tenant in unread:
            yield tenant, max(moments[tenant], default=datetime.min.replace(tzinfo=UTC))


def take_turns(tx: Transaction, definition: Definition, jobs: list[Job], sifted: Sifted) -> Sifted:
    """Only the effect at the head of each line passes."""
    joined = _join(tx, definition, jobs, sifted)
    first, behind = _split(joined, ordering.heads(tx, set(joined.subjects.values())))
    ordering.take_turns(tx, [each.job.id for each in first])
    return Sifted(first, [*joined.sifted.stops, *behind])


def _split(joined: _Joined, heads: dict[str, int]) -> tuple[list[Candidate], list[Held]]:
    """Those that head their lines, and a hold for each of the others."""
    first, behind, watched = [], [], set()
    for each in sorted(joined.sifted.passed, key=lambda each: each.job.id):
        subject = joined.subjects[each.job.id]
        if heads[subject] == each.job.id:
            first.append(each)
            continue
        reason = f"Waiting for effect {heads[subject]}, which has the same subject."
        hold = held(each.job, reason, waits.SUBJECT)
        # Only the foremost can have its turn come before this transaction commits.
        behind.append(hold if subject in watched else soon(hold))
        watched.add(subject)
    return first, behind


def _join(tx: Transaction, definition: Definition, jobs: list[Job], sifted: Sifted) -> _Joined:
    """Store each effect's subject. One that is held here leaves its line, or never joins.

    The effect that it waits for may stand behind it there, and then neither would ever move.
    """
    template = definition.kind.subject
    assert template is not None
    subjects: dict[int, str] = {}
    passed, stops = [], list(sifted.stops)
    for each in sifted.passed:
        try:
            subjects[each.job.id] = scoped(
                each.job.tenant, template.text(each.scope)[:_LONGEST_SUBJECT]
            )
            passed.append(each)
        except ExpressionError as error:
            stops.append(held(each.job, f"{error} Mend the catalog and apply it."))
    moved = [job for job in jobs if subjects.get(job.id) != job.subject]
    ordering.join(tx, {job.id: subjects.get(job.id) for job in moved})
    ordering.wake_heads(tx, {job.subject for job in moved if job.subject})
    return _Joined(Sifted(passed, stops), subjects)
