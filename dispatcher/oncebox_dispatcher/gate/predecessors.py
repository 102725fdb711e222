"""Find what became of the effects that an effect comes `after`."""

from collections import defaultdict
from itertools import takewhile
from typing import Any

from oncebox._postgres.transactions import Transaction
from oncebox._tenants import tenants_key
from oncebox.states import ENDED, State
from oncebox_core.catalog.expressions.scope import Scope, replaced
from oncebox_core.operations import waits
from oncebox_core.operations.concerns import Concern, about_correction
from oncebox_core.operations.masks import stored_masks
from oncebox_core.store import kinds
from oncebox_core.store.effects import ordering
from oncebox_core.store.effects.events import Event
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Held
from oncebox_core.store.effects.ordering import KeyRange, Relative
from oncebox_core.store.kinds import KindRow
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.stops import held, soon
from oncebox_dispatcher.secrets import Secrets


class Predecessors:
    """Those of one batch, of one earlier kind.

    Where both kinds are `one_per` a field, only the predecessor with the same value counts.
    """

    def __init__(self, tx: Transaction, definition: Definition, name: str, jobs: list[Job]) -> None:
        self._tx, self._name = tx, name
        rows = kinds.read(tx, [name, definition.name])
        self._own_kind, self._kind = rows[definition.name], rows[name]
        self._is_several = name in definition.kind.after_several
        self._may_correct = name in definition.kind.after_may_correct
        self._fields = self._kind.one_per
        self._shared = [field for field in self._fields if field in self._own_kind.one_per]
        self._found: dict[waits.Wait, list[Relative]] = defaultdict(list)
        for each in ordering.relatives(tx, set(map(self._range, jobs))):
            self._found[
                self._arrival(each.key, Event(each.event_key, each.tenant), self._kind)
            ].append(each)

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
        until = waits.success_of if blocker.state in ENDED else waits.ending_of
        return soon(held(job, reason, until(blocker.id)))

    def with_results(self, job: Job, scope: Scope, secrets: Secrets) -> Scope:
        found = self._of(job)
        if any(each.erased for each in found):
            # A template that needs the erased result then fails, and holds the effect.
            return scope
        results: Any = ordering.results(self._tx, [each.id for each in found])
        masks = stored_masks(
            self._tx, results, self._name, {each.catalog_version for each in found}
        )
        if values := secrets.unmasked(masks):
            results = replaced(results, values)
        result = results[0] if self._shared == self._fields and not self._is_several else results
        scope = scope.plus(results=scope.values["results"] | {self._name: result})
        return scope.masked(scope.masks | (masks - values.keys()))

    def corrections(self, job: Job) -> list[Concern]:
        """It may repeat what its predecessor said before, as a mail repeats a refund's amount."""
        corrected = [e.id for e in self._of(job) if self._may_correct or e.was_corrected_by_model]
        found = ordering.corrected_since(self._tx, corrected, job.id) if corrected else []
        return [concern for each in found if (concern := about_correction(self._name, each))]

    def _of(self, job: Job) -> list[Relative]:
        return self._found.get(self._arrival(job.key, job.event, self._own_kind), [])

    def _arrival(self, key: str, event: Event, kind: KindRow) -> waits.Wait:
        values = waits.key_values(key, event, kind)
        return waits.arrival_of(event, self._name, {field: values[field] for field in self._shared})

    def _range(self, job: Job) -> KeyRange:
        """As much of its predecessors' keys as it knows, which spares reading its whole event."""
        values = waits.key_values(job.key, job.event, self._own_kind)
        known = [values[field] for field in takewhile(values.__contains__, self._fields)]
        stem = "/".join([tenants_key(job.tenant, job.event_key), *known])
        if len(known) == len(self._fields):
            # A $ follows the # of a further effect's key.
            end = "$" if self._is_several else "\x01"
            return KeyRange(self._name, job.event_key, stem, stem + end)
        return KeyRange(self._name, job.event_key, f"{stem}/", f"{stem}0")  # A 0 follows the /.
