"""What a held effect waits for, and the key by which it is woken."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

from oncebox._jsontext import encode
from oncebox._tenants import tenants_key
from oncebox_core.scoping import scoped
from oncebox_core.store.effects.events import Event
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import HoldType
from oncebox_core.store.kinds import KindRow


class Wait(NamedTuple):
    type: HoldType
    key: str


SUBJECT = Wait("subject", "subject")


def ending_of(effect_id: int) -> Wait:
    return Wait("ending", str(effect_id))


def success_of(effect_id: int) -> Wait:
    """For an effect that has ended without success, and may be retried."""
    return Wait("success", str(effect_id))


def arrival_of(event: Event, kind: str, values: Mapping[str, str]) -> Wait:
    """For an effect that is not recorded yet, and has these among its `one_per` values."""
    return Wait("arrival", _digest([scoped(event.tenant, event.key), kind, sorted(values.items())]))


def fault(job: Job, reason: str) -> Wait:
    """For a fault of the set-up or of a source, whose end nothing announces."""
    return Wait("fault", _digest([scoped(job.tenant, job.kind), re.sub(r"[0-9]+", "", reason)]))


def key_values(key: str, event: Event, kind: KindRow) -> dict[str, str]:
    """An effect's `one_per` values, as its key spells them."""
    added = kind.first_key(key)[len(tenants_key(event.tenant, event.key)) + 1 :]
    return dict(zip(kind.one_per, added.split("/"), strict=False))


def released_by(ended: Job, kind: KindRow) -> Iterator[str]:
    """The hold keys of the effects that may have waited for this one."""
    yield str(ended.id)
    values = key_values(ended.key, ended.event, kind).items()
    for count in range(len(values) + 1):
        for shared in combinations(values, count):
            yield arrival_of(ended.event, ended.kind, dict(shared)).key


def _digest(value: object) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:24]
