"""Logs and metrics. They name effects by id, and never hold a payload or a reply."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import structlog
from prometheus_client import Counter, Histogram

from oncebox.shared.database import describe
from oncebox.states import State
from oncebox_core.effects import Job, Move

log: structlog.typing.FilteringBoundLogger = structlog.get_logger("oncebox")
_OUTAGE_REMINDER_SECONDS = 5
_outage_logged_at: dict[str, float] = {}


class _Stderr:
    """A closed pipe or terminal must not keep a dispatcher from settling its calls."""

    def write(self, line: str) -> None:
        with suppress(OSError):
            os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="replace"))

    debug = info = warning = error = critical = write


class _FromTheLibrary(logging.Handler):
    """The library logs through the standard module, since agents need not have structlog."""

    def emit(self, record: logging.LogRecord) -> None:
        log.log(record.levelno, record.getMessage())


_LIBRARY_HANDLER = _FromTheLibrary()


def configure_logs(level: str) -> None:
    """JSON lines on standard error, or plain lines where that is a terminal."""
    logging.getLogger("oncebox").addHandler(_LIBRARY_HANDLER)
    renderer: structlog.typing.Processor = (
        structlog.dev.ConsoleRenderer(repr_native_str=True)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.getLevelNamesMapping()[level.upper()]
        ),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )


def log_to_standard_logging() -> None:
    """For a dispatcher inside an application, whose own settings then say what is shown, and where."""
    structlog.configure(
        processors=[structlog.processors.KeyValueRenderer(key_order=["event"])],
        logger_factory=lambda *_: logging.getLogger("oncebox_dispatcher"),
    )


def log_moves(kind: str, moves: Sequence[Move]) -> None:
    usual = (State.DONE, State.ACCEPTED)
    for state in usual:
        if ids := [move.id for move in moves if move.to_state == state]:
            log.info(str(state), kind=kind, effects=ids)
    for move in moves:
        if move.to_state not in usual:
            # The gate's reasons may quote the payload.
            is_from_the_gate = move.event in ("rejected", "sent_back", "sent_to_review", "held")
            (log.error if move.to_state == State.IN_DOUBT else log.warning)(
                move.event,
                kind=kind,
                effect=move.id,
                attempt=move.attempt,
                state=str(move.to_state),
                reason=None if is_from_the_gate else move.reason,
            )


def log_late_report(kind: str, report: Move, may_be_duplicate: bool) -> None:
    (log.error if may_be_duplicate else log.warning)(
        "late report",
        kind=kind,
        effect=report.id,
        attempt=report.attempt,
        outcome=report.event,
        possible_duplicate=may_be_duplicate,
    )


def log_forgotten(claimed: Job, report: Move) -> None:
    """This is the only trace of the call, so it names the effect by its key."""
    log.error(
        "the database has gone back in time, and no longer has this effect",
        kind=claimed.kind,
        key=claimed.key,
        outcome=report.event,
    )


def log_outage(step: str, error: BaseException, what: str = "database") -> None:
    if time.monotonic() - _outage_logged_at.get(step, -1e9) > _OUTAGE_REMINDER_SECONDS:
        _outage_logged_at[step] = time.monotonic()
        log.warning(f"{what} error; trying again", step=step, error=describe(error))


def where_raised(error: BaseException) -> str:
    """An exception's type and place. Its message is left out, since it may quote a credential."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place


_QUICK = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_ATTEMPTS = Counter("oncebox_attempts", "Attempts that were settled.", ["kind", "outcome"])
_LEASES_LOST = Counter("oncebox_leases_lost", "Effects taken from a silent dispatcher.", ["kind"])
_CLAIM = Histogram("oncebox_claim_seconds", "Time to claim one batch.", ["kind"], buckets=_QUICK)
_CALL = Histogram(
    "oncebox_call_seconds", "Time of one call.", ["kind"], buckets=(*_QUICK, 10, 30, 60, 300)
)
_TO_DONE = Histogram(
    "oncebox_commit_to_done_seconds",
    "Time from recording, run_at or a person's retry until an attempt is confirmed.",
    ["kind"],
    buckets=(*_QUICK, 15, 60, 300, 1800, 7200, 86400),
)
MESSAGES_SENT = Counter("oncebox_tickets_sent", "Messages that a relay sent.", ["kind"])
MESSAGES_TAKEN = Counter("oncebox_tickets_taken", "Messages that a dispatcher took.", ["kind"])


class Meter:
    """One kind's series. They start at zero, so that Prometheus sees their first increase."""

    def __init__(self, kind: str) -> None:
        outcomes = ("confirmed", "accepted", "not_sent", "refused", "unknown")
        self._attempts = {outcome: _ATTEMPTS.labels(kind, outcome) for outcome in outcomes}
        self._to_done = _TO_DONE.labels(kind)
        self.leases_lost = _LEASES_LOST.labels(kind)
        self.claim = _CLAIM.labels(kind)
        self.call = _CALL.labels(kind)

    def settled(self, settlement: Move, due_since: float) -> None:
        self._attempts[settlement.event].inc()
        if settlement.to_state == State.DONE:
            self._to_done.observe(time.monotonic() - due_since)


meter = cache(Meter)
