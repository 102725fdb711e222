"""The part of the gate that needs no facts: common checks, predecessors (`after`) and subjects."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from msgspec import Struct

from oncebox.shared.tenants import scoped, tenants_key
from oncebox.shared.transactions import Transaction
from oncebox.states import ENDED, State
from oncebox_core import catalog
from oncebox_core.catalog import ExpressionError, KindRow, Scope, replaced
from oncebox_core.effects import Event, Job, Move, holds, job_scope
from oncebox_core.effects.holds import KeyRange, Relative
from oncebox_core.effects.jobs import BATCH_BYTES
from oncebox_core.effects.moves import Held
from oncebox_core.effects.scopes import stored_masks
from oncebox_core.failover import taken_as_sent
from oncebox_core.gate import Concern, about_correction, own_concerns
from oncebox_dispatcher.gate.screening import held, obstacle, soon, write_stops
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.telemetry import log_moves
from oncebox_dispatcher.worker import Definition, Worker


class Candidate(Struct, frozen=True):
    """An effect on its way through the gate, with what its expressions see so far."""

    job: Job
    scope: Scope
    concerns: list[Concern]


class ScreenedBatch(Struct, frozen=True):
    passed: list[Candidate]
    stops: list[Move]


def screen_batch(
    tx: Transaction, definition: Definition, jobs: list[Job], secrets: Secrets
) -> ScreenedBatch:
    after = definition.kind.after if jobs else []
    earlier = [Predecessors(tx, definition, name, jobs) for name in after]
    screened = [_screen_one(tx, definition, job, earlier, secrets) for job in jobs]
    passed = [each for each in screened if isinstance(each, Candidate)]
    return ScreenedBatch(passed, [each for each in screened if isinstance(each, Move)])


class Predecessors:
    """The effects of one earlier kind that a batch's effects come `after`.

    Where both kinds are `one_per` a field, only the predecessor with the same value counts.
    """

    def __init__(self, tx: Transaction, definition: Definition, name: str, jobs: list[Job]) -> None:
        self._tx, self._name = tx, name
        rows = catalog.read_kinds(tx, [name, definition.name])
        self._own_kind, self._kind = rows[definition.name], rows[name]
        self._is_several = name in definition.kind.after_several
        self._may_correct = name in definition.kind.after_may_correct
        self._fields = self._kind.one_per
        self._shared = [field for field in self._fields if field in self._own_kind.one_per]
        self._found: dict[holds.HoldKey, list[Relative]] = defaultdict(list)
        for each in holds.relatives(tx, set(map(self._range, jobs))):
            event = Event(each.event_key, each.tenant)
            self._found[self._arrival(each.key, event, self._kind)].append(each)

    def blocker(self, job: Job) -> Held | None:
        found = self._of(job)
        if not found:
            reason = f"Waiting for {self._name}, which is not recorded for this event."
            return soon(held(job, reason, self._arrival(job.key, job.event, self._own_kind)))
        # Of those under way, the newest is likely to end last, so it is the one to wait for.
        unfinished = [each for each in reversed(found) if each.state != State.DONE]
        if not unfinished:
            return None
        moving = (State.PROPOSED, State.READY, State.RUNNING)
        blocker = min(unfinished, key=lambda each: each.state in moving)
        standing = "is not done yet" if blocker.state in moving else f"is {blocker.state}"
        reason = f"Waiting for {self._name} (effect {blocker.id}), which {standing}."
        until = holds.success_of if blocker.state in ENDED else holds.ending_of
        return soon(held(job, reason, until(blocker.id)))

    def with_results(self, job: Job, scope: Scope, secrets: Secrets) -> Scope:
        found = self._of(job)
        if any(each.erased for each in found):
            # A template that needs the erased result then fails, and holds the effect.
            return scope
        results: Any = holds.results_of(self._tx, [each.id for each in found])
        masks = stored_masks(
            self._tx, results, self._name, {each.catalog_version for each in found}
        )
        if values := secrets.unmasked(masks):
            results = replaced(results, values)
        result = results[0] if self._shared == self._fields and not self._is_several else results
        scope = scope.plus(results=scope.values["results"] | {self._name: result})
        return scope.masked(scope.masks | (masks - values.keys()))

    def corrections(self, job: Job) -> list[Concern]:
        """Reasons for review if a predecessor was corrected, since this effect may quote its old values."""
        corrected = [e.id for e in self._of(job) if self._may_correct or e.was_corrected_by_model]
        found = holds.corrected_since(self._tx, corrected, job.id) if corrected else []
        return [concern for each in found if (concern := about_correction(self._name, each))]

    def _of(self, job: Job) -> list[Relative]:
        return self._found.get(self._arrival(job.key, job.event, self._own_kind), [])

    def _arrival(self, key: str, event: Event, kind: KindRow) -> holds.HoldKey:
        values = holds.key_values(key, event, kind)
        return holds.arrival_of(event, self._name, {field: values[field] for field in self._shared})

    def _range(self, job: Job) -> KeyRange:
        """The narrowest range of keys that holds this effect's predecessors. Its event may be large."""
        values = holds.key_values(job.key, job.event, self._own_kind)
        known = [values[field] for field in takewhile(values.__contains__, self._fields)]
        stem = "/".join([tenants_key(job.tenant, job.event_key), *known])
        if len(known) == len(self._fields):
            # A further effect's key goes on with #, and in ASCII $ follows that.
            end = "$" if self._is_several else "\x01"
            return KeyRange(self._name, job.event_key, stem, stem + end)
        return KeyRange(self._name, job.event_key, f"{stem}/", f"{stem}0")  # In ASCII, 0 follows /.


def _screen_one(
    tx: Transaction, definition: Definition, job: Job, earlier: list[Predecessors], secrets: Secrets
) -> Candidate | Move:
    if job.has_unsafe_claim:
        return taken_as_sent(job, definition.kind, definition.version)
    scope = job_scope(job, definition.kind, secrets.reveal)
    if stop := obstacle(tx, job, definition, scope, secrets):
        return stop
    if stop := next(filter(None, (each.blocker(job) for each in earlier)), None):
        return stop
    scope = scope.plus(facts={}, results={}).masked(frozenset())
    for each in earlier:
        scope = each.with_results(job, scope, secrets)
    corrections = [concern for each in earlier for concern in each.corrections(job)]
    return Candidate(job, scope, own_concerns(job, definition.kind) + corrections)


_NEWCOMERS, _FEWEST_NEWCOMERS = 500, 5
_LONGEST_SUBJECT = 500


class _Joined(Struct, frozen=True):
    """`subjects` has the subject of each effect that passed."""

    screened: ScreenedBatch
    subjects: dict[int, str]


def assign_subjects(
    tx: Transaction, worker: Worker, kind: str, room: int, tenants: list[str]
) -> dict[str, datetime]:
    """Put new effects of every kind in their lines, and hold all but `room` heads of `kind`.

    For each tenant, or for none, whose effects have not all joined, it returns the moment up to which
    all have. A later effect must not get a turn, since an older one of another kind could share its subject.
    """
    joined: dict[str, _Joined] = {}
    until: dict[str, datetime] = {}
    each_tenant = max(_FEWEST_NEWCOMERS, _NEWCOMERS // max(1, len(tenants)))
    for name, version in holds.lock_subjects(tx, per_tenant=bool(tenants)).items():
        definition = worker.definitions.get(tx, name, version)
        jobs = (
            holds.lock_tenants_newcomers(tx, name, tenants, each_tenant)
            if tenants
            else holds.lock_newcomers(tx, name, _NEWCOMERS)
        )
        screened = screen_batch(tx, definition, jobs, Secrets(definition.kind.plain))
        joined[name] = _join(tx, definition, jobs, screened)
        for tenant, moment in _unfinished(jobs, tenants or [""], each_tenant):
            until[tenant] = min(moment, until.get(tenant, moment))
    heads = holds.subject_heads(tx, {s for each in joined.values() for s in each.subjects.values()})
    for name, each in joined.items():
        first, behind = _split(each, heads)
        later = first[room if name == kind else 0 :]
        in_line = [
            soon(held(one.job, "In line for its subject.", holds.SUBJECT), 0) for one in later
        ]
        news = write_stops(tx, name, [*each.screened.stops, *behind, *in_line], worker.name)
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


def take_turns(
    tx: Transaction, definition: Definition, jobs: list[Job], screened: ScreenedBatch
) -> ScreenedBatch:
    """Only the effect at the head of each line passes."""
    joined = _join(tx, definition, jobs, screened)
    first, behind = _split(joined, holds.subject_heads(tx, set(joined.subjects.values())))
    holds.give_subject_turns(tx, [each.job.id for each in first])
    return ScreenedBatch(first, [*joined.screened.stops, *behind])


def _split(joined: _Joined, heads: dict[str, int]) -> tuple[list[Candidate], list[Held]]:
    """Those that head their lines, and a hold for each of the others."""
    first, behind, watched = [], [], set()
    for each in sorted(joined.screened.passed, key=lambda each: each.job.id):
        subject = joined.subjects[each.job.id]
        if heads[subject] == each.job.id:
            first.append(each)
            continue
        reason = f"Waiting for effect {heads[subject]}, which has the same subject."
        hold = held(each.job, reason, holds.SUBJECT)
        # Only the first to wait could get its turn before this commits, so only it is rechecked soon.
        behind.append(hold if subject in watched else soon(hold))
        watched.add(subject)
    return first, behind


def _join(
    tx: Transaction, definition: Definition, jobs: list[Job], screened: ScreenedBatch
) -> _Joined:
    """Store each effect's subject. One that is held here leaves its line, or never joins.

    The effect that it waits for may stand behind it there, and then neither would ever move.
    """
    template = definition.kind.subject
    assert template is not None
    subjects: dict[int, str] = {}
    passed, stops = [], list(screened.stops)
    for each in screened.passed:
        try:
            subject = template.text(each.scope)[:_LONGEST_SUBJECT]
            subjects[each.job.id] = scoped(each.job.tenant, subject)
            passed.append(each)
        except ExpressionError as error:
            stops.append(held(each.job, f"{error} Mend the catalog and apply it."))
    moved = [job for job in jobs if subjects.get(job.id) != job.subject]
    holds.join_subjects(tx, {job.id: subjects.get(job.id) for job in moved})
    holds.wake_heads(tx, {job.subject for job in moved if job.subject})
    return _Joined(ScreenedBatch(passed, stops), subjects)
