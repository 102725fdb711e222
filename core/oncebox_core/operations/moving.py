"""Change the state of effects. Every part of Oncebox does so through `move`."""

from collections import defaultdict
from collections.abc import Iterable

from oncebox._postgres.transactions import Transaction
from oncebox_core.operations.follow_ups import follow_up
from oncebox_core.store.effects import transitions
from oncebox_core.store.effects.moves import Move


def move(tx: Transaction, moves: Iterable[Move], actor: str) -> set[int]:
    """Write the moves and whatever they set off, and return the ids of the effects that moved.

    An effect stays where it is if it has changed since it was judged, or if its row is locked.
    """
    by_class: dict[type[Move], list[Move]] = defaultdict(list)
    for each in moves:
        by_class[type(each)].append(each)
    moved: set[int] = set()
    for alike in by_class.values():
        written = transitions.write(tx, alike, actor)
        moved |= written.moved
        if written.followed:
            follow_up(tx, written.followed)
        alike[0].after_writing(tx, [each for each in alike if each.id in written.moved])
    return moved
