"""What the API, MCP and the console share: the database, and who is calling."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Engine

from oncebox import Effect, Intent, Outbox
from oncebox.async_outbox import BridgedOutbox
from oncebox.errors import Conflict, Unauthenticated, Unavailable
from oncebox.shared import reading, transactions
from oncebox.shared.claims import Claim, ClaimTerms
from oncebox.shared.database import DATABASE_ERRORS, Database, connect_async, sqlstate
from oncebox.shared.models import Receipt
from oncebox.shared.reading import is_own
from oncebox.shared.tenants import scoped_to
from oncebox.shared.transactions import Transaction
from oncebox_core import access
from oncebox_core.access import Caller
from oncebox_service.webhooks import Receivers

P = ParamSpec("P")
T = TypeVar("T")
_CONNECTIONS = 10
_PATIENCE_SECONDS = 15


class Backend:
    def __init__(self, database_url: str) -> None:
        self._outbox = SharedOutbox(connect_async(database_url, _CONNECTIONS).sync_engine)
        self._outbox.database = Database(self._outbox.engine, _PATIENCE_SECONDS)
        self.webhooks = Receivers(database_url)
        self._lookups: dict[str, asyncio.Task[Caller | None]] = {}

    def scoped_to(self, tenants: tuple[str, ...] | None) -> "Backend":
        """A copy of this backend that can reach only these tenants' effects."""
        if tenants is None:
            return self
        backend, outbox = copy.copy(self), copy.copy(self._outbox)
        outbox.database = scoped_to(outbox.database, tenants)
        backend._outbox = outbox  # noqa: SLF001
        return backend

    async def run(
        self, work: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def checked(tx: Transaction) -> T:
            self._outbox.recorder.require_schema(tx)
            return work(tx, *args, **kwargs)

        return await self._outbox.database.run_async(checked)

    async def with_database(
        self, work: Callable[Concatenate[Database, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run work that takes several transactions."""
        return await transactions.run_bridged(lambda: work(self._outbox.database, *args, **kwargs))

    def outbox_for(
        self, caller: Caller | None, has_gone: Callable[[], Awaitable[bool]] | None = None
    ) -> Outbox:
        """An outbox that records as this caller. Call its methods through `run_bridged`."""
        outbox = copy.copy(self._outbox)
        outbox.has_gone = has_gone
        if caller:
            outbox.actor, outbox.only_actor = caller.actor, caller.only_actor
        return outbox

    async def authenticate(self, token_digest: str) -> Caller:
        """Nothing is cached, so a revocation holds at once. Simultaneous requests share a query."""
        lookup = self._lookups.get(token_digest)
        if lookup is None:
            lookup = asyncio.create_task(self.run(access.caller_of_token, token_digest))
            self._lookups[token_digest] = lookup
            lookup.add_done_callback(lambda _: self._lookups.pop(token_digest))
        caller = await asyncio.shield(lookup)
        if caller is None:
            raise Unauthenticated(
                "The token is unknown, expired or revoked. Make one with `oncebox token create`."
            )
        return caller

    async def close(self) -> None:
        await self.webhooks.close()
        await self._outbox.database.close_async()


def visible_effect(tx: Transaction, caller: Caller, effect_id: int) -> Effect:
    """An effect of another kind, or another agent's, looks like none at all."""
    effect = reading.get_effect(tx, effect_id)
    if not caller.sees(effect.kind) or not is_own(tx, caller.only_actor, effect.id):
        raise reading.no_such_effect(effect_id)
    return as_seen_by(caller, effect)


def as_seen_by(caller: Caller, effect: Effect) -> Effect:
    return replace(effect, facts=None) if caller.only_actor else effect


KEY_PATIENCE_SECONDS = 20
_LOCK_MILLISECONDS = 50
_PAUSE_SECONDS = 0.2
_LOCK_NOT_AVAILABLE = "55P03"
_UNSEEN = dict.fromkeys(("payload", "result", "reason"))


class SharedOutbox(BridgedOutbox):
    """The server's outbox. A call whose key is locked retries, and holds no connection while it waits.

    `has_gone` tells whether the request that it serves has hung up.
    """

    has_gone: Callable[[], Awaitable[bool]] | None = None
    only_actor: str | None = None

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._second_tries = asyncio.Semaphore(2)

    def _committed(self, record: Callable[[Transaction], T]) -> T:
        def impatiently(tx: Transaction) -> T:
            transactions.limit_lock_waits(tx, _LOCK_MILLISECONDS)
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
            if self.has_gone and transactions.await_from_bridge(self.has_gone()):
                break
            turn = self._turn()
        raise Unavailable(
            "Another transaction has recorded this key and is still open, so nothing was recorded. "
            "Repeat the call later, under the same key."
        )

    def claim(self, intent: Intent, terms: ClaimTerms) -> Claim:
        claim = super().claim(intent, terms)
        if (receipt := claim.receipt) and receipt.outcome == "conflict":
            return replace(claim, receipt=self._run(lambda tx: self._without_anothers(tx, receipt)))
        return claim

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
        transactions.await_from_bridge(self._second_tries.acquire())
        try:
            yield
        finally:
            self._second_tries.release()
