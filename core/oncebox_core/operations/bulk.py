"""Apply one operation to every effect that matches a filter."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from oncebox._limits import MAX_ID
from oncebox._postgres.database import Database
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Forbidden, InvalidInput, WrongState
from oncebox.states import CANCELLABLE, State
from oncebox_core.store.effects import search
from oncebox_core.store.effects.search import Filter
from oncebox_core.store.kinds import require_kind

ELIGIBLE: dict[str, Iterable[State]] = {
    "approve": [State.AWAITING_APPROVAL],
    "reject": [State.AWAITING_APPROVAL],
    "retry": [State.FAILED],
    "dismiss": [State.FAILED],
    "cancel": sorted(CANCELLABLE),
    "resolve": [State.IN_DOUBT],
}
_PER_TRANSACTION = 100


@dataclass(slots=True)
class BulkResult:
    changed: list[int] = field(default_factory=list)
    skipped: dict[int, str] = field(default_factory=dict)


def select(tx: Transaction, operation: str, wanted: Filter, limit: int = MAX_ID) -> list[int]:
    """The ids that match and are in a state that the operation takes."""
    if wanted == Filter() and tx.tenants is None:
        raise InvalidInput(f"Say which effects to {operation}: give an id, or at least one filter.")
    for kind in wanted.kinds or ():
        require_kind(tx, kind)
    eligible = tuple(ELIGIBLE[operation])
    if unfit := [state for state in wanted.states or () if state not in eligible]:
        raise InvalidInput(
            f"{operation} takes effects that are {', '.join(eligible)}, not {unfit[0]}."
        )
    wanted = replace(wanted, states=wanted.states or eligible)
    if operation == "retry":
        wanted = replace(wanted, is_spared=False)
    if operation == "dismiss":
        wanted = replace(wanted, is_dismissed=False)
    return search.matching_ids(tx, wanted, limit)


def count_spared(tx: Transaction, wanted: Filter) -> int:
    """How many failures a retry by this filter leaves out. The agent may have redone a refused one."""
    return search.count(tx, replace(wanted, states=(State.FAILED,), is_spared=True), MAX_ID)


def apply(
    database: Database, ids: list[int], act: Callable[[Transaction, int], object]
) -> BulkResult:
    """An effect that has moved on since it was selected is skipped."""
    result = BulkResult()
    for start in range(0, len(ids), _PER_TRANSACTION):
        with database.transaction() as tx:
            for effect_id in ids[start : start + _PER_TRANSACTION]:
                try:
                    act(tx, effect_id)
                    result.changed.append(effect_id)
                except (WrongState, InvalidInput, Forbidden) as refusal:
                    result.skipped[effect_id] = str(refusal)
    return result
