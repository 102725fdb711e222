"""Connections that give up on a server which has gone silent with its socket open.

A frozen server still acknowledges packets, so neither keepalives nor its own timeouts would end
the wait. psycopg does all its waiting in `wait`, so one deadline there covers every statement.
"""

import os
import socket
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeVar

import psycopg

T = TypeVar("T")
_Steps = Generator[Any, Any, T]
CONNECTING_SECONDS = 10


class NoAnswerInTime(psycopg.OperationalError):
    """The connection is closed. A commit that was under way may have gone through."""


class Impatient:
    """`patience_seconds` bounds each statement, and None lifts the bound."""

    patience_seconds: float | None = CONNECTING_SECONDS

    def bounded(self, steps: _Steps[T], descriptor: int) -> _Steps[T]:
        seconds, began, has_hung_up = self.patience_seconds, time.monotonic(), False
        try:
            wanted = next(steps)
            while True:
                ready = yield wanted
                if not ready and seconds is not None and time.monotonic() - began > seconds:
                    _hang_up(descriptor)
                    has_hung_up = True
                wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result
        except psycopg.OperationalError:
            if has_hung_up:
                raise NoAnswerInTime(f"the database did not answer within {seconds:g}s") from None
            raise


def _hang_up(descriptor: int) -> None:
    """libpq then finds the connection closed, and cleans up as it does for any that is lost."""
    with socket.socket(fileno=os.dup(descriptor)) as ours, suppress(OSError):
        ours.shutdown(socket.SHUT_RDWR)


class Connection(Impatient, psycopg.Connection[Any]):
    def wait(self, gen: _Steps[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self.bounded(gen, self.fileno()), *args, **kwargs)


class AsyncConnection(Impatient, psycopg.AsyncConnection[Any]):
    async def wait(self, gen: _Steps[T], *args: Any, **kwargs: Any) -> T:
        return await super().wait(self.bounded(gen, self.fileno()), *args, **kwargs)


def set_patience(driver_connection: object, seconds: float | None) -> None:
    """A connection that the caller made is left as it is."""
    if isinstance(driver_connection, Impatient):
        driver_connection.patience_seconds = seconds
