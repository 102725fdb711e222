"""The tokens by which a held effect says what it waits for, and by which it is woken."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from itertools import combinations

from oncebox._jsontext import encode
from oncebox._tenants import tenants_key
from oncebox.states import State
from oncebox_core.scoping import scoped
from oncebox_core.store.effects.events import Event
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.kinds import KindRow

TURN = "subject"  # The view knows this token too, and names the head of the line as it is now.
_CAUSE = "cause "


def ending_of(effect_id: int) -> str:
    return f"end {effect_id}"


def success_of(effect_id: int) -> str:
    """For an effect that has ended otherwise, and may be revived."""
    return f"done {effect_id}"


def awaited_success(job: Job) -> int | None:
    """The effect that has ended undone, and that this one waits for."""
    found = re.fullmatch("done ([0-9]+)", job.held_by or "") if job.state == State.WAITING else None
    return int(found[1]) if found else None


def arrival_of(event: Event, kind: str, values: Mapping[str, str]) -> str:
    """For an effect that is not recorded yet, and has these among its `one_per` values."""
    return _digest([scoped(event.tenant, event.key), kind, sorted(values.items())])


def cause(job: Job, reason: str) -> str:
    """For a fault of the set-up or of a source, whose end nothing announces."""
    return _CAUSE + _digest([scoped(job.tenant, job.kind), re.sub(r"[0-9]+", "", reason)])


def is_cause(token: str) -> bool:
    return token.startswith(_CAUSE)


def key_values(key: str, event: Event, kind: KindRow) -> dict[str, str]:
    """An effect's `one_per` values, as its key spells them."""
    added = kind.first_key(key)[len(tenants_key(event.tenant, event.key)) + 1 :]
    return dict(zip(kind.one_per, added.split("/"), strict=False))


def released_by(ended: Job, kind: KindRow) -> Iterator[str]:
    yield ending_of(ended.id)
    if ended.state == State.DONE:
        yield success_of(ended.id)
    values = key_values(ended.key, ended.event, kind).items()
    for count in range(len(values) + 1):
        for shared in combinations(values, count):
            yield arrival_of(ended.event, ended.kind, dict(shared))


def _digest(value: object) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:24]
