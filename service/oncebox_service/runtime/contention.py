"""Record on a shared pool, without letting one key's wait take the connections of the others."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TypeVar

from sqlalchemy import Engine

from oncebox._postgres.bridge import await_from_bridge
from oncebox._postgres.database import DATABASE_ERRORS, sqlstate
from oncebox._postgres.transactions import Transaction
from oncebox.async_outbox import BridgedOutbox
from oncebox.errors import Conflict, Unavailable
from oncebox.models import Receipt
from oncebox_core.store.audit.history import is_own
from oncebox_core.store.guards import limit_lock_waits

T = TypeVar("T")
KEY_PATIENCE_SECONDS = 20
_LOCK_MILLISECONDS = 50
_PAUSE_SECONDS = 0.2
_LOCK_NOT_AVAILABLE = "55P03"
_UNSEEN = dict.fromkeys(("payload", "result", "reason"))


class SharedOutbox(BridgedOutbox):
    """A record waits for any open transaction that has recorded its key. It does so off the pool.

    `has_gone` tells whether the request that it serves has hung up.
    """

    has_gone: Callable[[], Awaitable[bool]] | None = None
    only_actor: str | None = None

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._second_tries = asyncio.Semaphore(2)

    def _committed(self, record: Callable[[Transaction], T]) -> T:
        def impatiently(tx: Transaction) -> T:
            limit_lock_waits(tx, _LOCK_MILLISECONDS)
            try:
                return record(tx)
            except Conflict as conflict:
                raise Conflict(self._without_anothers(tx, conflict.receipt)) from None

        deadline = time.monotonic() + KEY_PATIENCE_SECONDS
        turn: AbstractContextManager[None] = nullcontext()
        while time.monotonic() < deadline:
            try:
                with turn:
                    return super()._committed(impatiently)
            except DATABASE_ERRORS as error:
                if sqlstate(error) != _LOCK_NOT_AVAILABLE:
                    raise
            self._sleep(_PAUSE_SECONDS)
            if self.has_gone and await_from_bridge(self.has_gone()):
                break
            turn = self._turn()
        raise Unavailable(
            "Another transaction has recorded this key and is still open, so nothing was recorded. "
            "Repeat the call later, under the same key."
        )

    def _without_anothers(self, tx: Transaction, receipt: Receipt) -> Receipt:
        """An agent learns that another agent's effect is in its way, and nothing of that effect."""
        twins = receipt.twins and [
            each if is_own(tx, self.only_actor, each["id"]) else each | _UNSEEN
            for each in receipt.twins
        ]
        if is_own(tx, self.only_actor, receipt.id):
            return replace(receipt, twins=twins)
        return replace(receipt, twins=twins, result=None, reply=None, reason=None, stands=None)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        await_from_bridge(self._second_tries.acquire())
        try:
            yield
        finally:
            self._second_tries.release()
