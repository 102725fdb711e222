"""The moves that keep an effect from being sent now."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from oncebox._limits import storable
from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.operations import waits
from oncebox_core.operations.asking import ask_approvers
from oncebox_core.operations.corrections import sent_back
from oncebox_core.operations.moving import move
from oncebox_core.store.effects import holds
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Held, Move, Rejected

_SOONEST_RECHECK_SECONDS, _LATEST_RECHECK_SECONDS = 2, 256
_LOOKS, _LOOKS_SECONDS = 100, 5


def rejected(job: Job, reason: str, catalog_version: int) -> Rejected:
    return Rejected(
        **job.standing(),
        to_state=State.REJECTED,
        event="rejected",
        reason=storable(reason),
        catalog_version=catalog_version,
    )


def held(job: Job, reason: str, until: waits.Wait | None = None) -> Held:
    """`until` is what will wake it. Without that, only a later look can tell.

    An effect that may have been sent stays `ready`, where the gate cannot change its request.
    """
    state, reason = State.READY if job.frozen else State.WAITING, storable(reason)
    # The view names the head of a line as it is now, so a new head is no news.
    is_same = reason == job.reason or (until == waits.SUBJECT and job.hold_type == "subject")
    until = until or waits.fault(job, reason)
    return Held(
        **job.standing(),
        to_state=state,
        event="held",
        reason=reason,
        delay=_recheck_delay(job) if job.state == state else _SOONEST_RECHECK_SECONDS,
        hold_type=until.type,
        hold_key=until.key,
        is_news=state != job.state or not is_same,
    )


def soon(hold: Held, seconds: float = _SOONEST_RECHECK_SECONDS) -> Held:
    """It is looked at again then, however many are held.

    What it waits for may be ending just now, in a transaction that cannot see this hold yet.
    """
    return replace(hold, delay=seconds, is_paced=False) if hold.is_news else hold


def _recheck_delay(job: Job) -> float:
    """The longer an effect has stood still, the less often it is looked at."""
    waited = (job.now - job.state_since).total_seconds()
    delay = _SOONEST_RECHECK_SECONDS
    while delay < min(waited / 4, _LATEST_RECHECK_SECONDS):
        delay *= 2
    return delay


def write_stops(tx: Transaction, kind: str, stops: list[Move], actor: str) -> list[Move]:
    """Returns those that were news. An effect that is held as before only gets its next look."""
    paced = _paced(tx, kind, [stop for stop in stops if isinstance(stop, Held)])
    news = sent_back(tx, (stop for stop in stops if not isinstance(stop, Held)))
    news += [hold for hold in paced if hold.is_news]
    holds.prolong(tx, [hold for hold in paced if not hold.is_news])
    move(tx, news, actor)
    ask_approvers(tx, news)
    return news


def _paced(tx: Transaction, kind: str, stops: list[Held]) -> list[Held]:
    """Put off looks so that they cost the same however many effects are held.

    Those with one cause queue up together, and so do all of a kind that will be woken anyway.
    """
    paced = [stop for stop in stops if not stop.is_paced]
    queues: dict[str | None, list[Held]] = defaultdict(list)
    for stop in stops:
        if stop.is_paced:
            queues[stop.hold_key if stop.hold_type == "fault" else None].append(stop)
    lasts = holds.nth_last_looks(tx, kind, list(queues), _LOOKS)
    for last, queue in zip(lasts, queues.values(), strict=True):
        start = 0 if last is None else max(0, last + _LOOKS_SECONDS)
        for place, stop in enumerate(queue):
            delay = max(stop.delay, start + place // _LOOKS * _LOOKS_SECONDS)
            paced.append(replace(stop, delay=delay))
    return paced


def hasten_fellows(tx: Transaction, passed: Iterable[Job]) -> None:
    """Once a held effect gets through, the cause has likely passed for the others that it held."""
    held = (job for job in passed if job.state == State.WAITING and job.hold_type == "fault")
    for key, count in Counter(job.hold_key or "" for job in held).items():
        holds.hasten(tx, key, min(count * 2 + _LOOKS, holds.MOST_WOKEN))
