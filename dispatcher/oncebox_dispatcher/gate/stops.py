"""The moves that keep an effect from being sent now."""

from collections import defaultdict
from collections.abc import Iterable

from oncebox._limits import storable
from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.operations.moving import move
from oncebox_core.store.effects import queue
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Held, Move, Rejected

_SOONEST_RECHECK_SECONDS, _LATEST_RECHECK_SECONDS = 2, 256


def rejected(job: Job, reason: str, catalog_version: int) -> Rejected:
    return Rejected(
        **job.standing(),
        to_state=State.REJECTED,
        event="rejected",
        reason=storable(reason),
        catalog_version=catalog_version,
    )


def held(job: Job, reason: str, delay: float | None = None) -> Held:
    """An effect that may have been sent stays `ready`, where the gate cannot change its request."""
    state, reason = State.READY if job.frozen else State.WAITING, storable(reason)
    if delay is None:
        delay = _recheck_delay(job) if job.state == state else _SOONEST_RECHECK_SECONDS
    is_news = (state, reason) != (job.state, job.reason)
    return Held(
        **job.standing(), to_state=state, event="held", reason=reason, delay=delay, is_news=is_news
    )


def _recheck_delay(job: Job) -> float:
    """The longer an effect has stood still, the less often it is looked at."""
    waited = (job.now - job.state_since).total_seconds()
    delay = _SOONEST_RECHECK_SECONDS
    while delay < min(waited / 4, _LATEST_RECHECK_SECONDS):
        delay *= 2
    return delay


def write_stops(tx: Transaction, stops: Iterable[Move], actor: str) -> list[Move]:
    """Returns those that were news. An effect that is held as before only gets its next look."""
    news = []
    unchanged: dict[float, list[int]] = defaultdict(list)
    for stop in stops:
        if isinstance(stop, Held) and not stop.is_news:
            unchanged[stop.delay].append(stop.id)
        else:
            news.append(stop)
    for delay, ids in unchanged.items():
        queue.postpone(tx, ids, delay)
    move(tx, news, actor)
    return news
