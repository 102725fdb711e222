"""What the API, MCP and the console share: the database, and who is calling."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from oncebox import Effect, Outbox
from oncebox._postgres import reading
from oncebox._postgres.bridge import run_bridged
from oncebox._postgres.database import Database, connect_async
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Unauthenticated
from oncebox_core.store.access import tokens
from oncebox_core.store.access.callers import Caller
from oncebox_core.store.access.confinement import scoped_to
from oncebox_core.store.audit.history import is_own
from oncebox_service.runtime.contention import SharedOutbox
from oncebox_service.webhooks.receivers import Receivers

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
        """Whatever is done through it reaches these tenants alone."""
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
        return await run_bridged(lambda: work(self._outbox.database, *args, **kwargs))

    def outbox_for(
        self, caller: Caller | None, has_gone: Callable[[], Awaitable[bool]] | None = None
    ) -> Outbox:
        """Call its methods through `run_bridged`."""
        outbox = copy.copy(self._outbox)
        outbox.has_gone = has_gone
        if caller:
            outbox.actor, outbox.only_actor = caller.actor, caller.only_actor
        return outbox

    async def authenticate(self, token_digest: str) -> Caller:
        """Nothing is cached, so a revocation holds at once. Simultaneous requests share a query."""
        lookup = self._lookups.get(token_digest)
        if lookup is None:
            lookup = asyncio.create_task(self.run(tokens.find_caller, token_digest))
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
