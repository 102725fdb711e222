"""Write what a provider said when asked whether an effect happened."""

from typing import Any

from oncebox._postgres.transactions import Db
from oncebox_core.store.effects.transitions import Move, Transition


class Finding(Move, kw_only=True):
    """To `in_doubt` again, it settles nothing, and the provider is asked after `delay`."""

    delay: float = 0
    waited: float = 0  # Counts towards give_up_after.
    result: Any = None


_FIND = Transition(
    fields="delay float8, waited float8, result jsonb",
    changes="""due_at = clock_timestamp() + make_interval(secs => coalesce(m.delay, 0)),
               doubt_since = CASE WHEN m.to_state = 'in_doubt' THEN e.doubt_since END,
               retried_for = e.retried_for + coalesce(m.waited, 0),
               result = m.result""",
)


def write(db: Db, findings: list[Finding], actor: str) -> None:
    _FIND.apply(db, findings, actor)


def was_cancelled(db: Db, effect_id: int, attempt: int) -> bool:
    return bool(
        db.value(
            """SELECT EXISTS (SELECT FROM oncebox.history
               WHERE effect_id = :id AND attempt = :attempt AND event = 'cancelled')""",
            id=effect_id,
            attempt=attempt,
        )
    )
