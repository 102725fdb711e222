"""Stand in for someone else's MCP server: its reads pass through, and its writes are recorded."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from mcp import MCPError, types
from msgspec import Struct
from pydantic import ValidationError

from oncebox import Outbox
from oncebox.errors import CatalogError, Forbidden, InvalidInput, NotFound, OnceboxError, suggest
from oncebox.shared.bindings import BoundKind
from oncebox.shared.database import DATABASE_ERRORS, url_of
from oncebox.shared.models import KindInfo
from oncebox.shared.outcomes import Hold
from oncebox.shared.transactions import Transaction, decode, run_bridged
from oncebox_core.catalog import StoredServer
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.outbound.mcp_calls import UNREAD
from oncebox_dispatcher.outbound.mcp_sessions import Tools
from oncebox_dispatcher.secrets import Secrets
from oncebox_service.mcp import Binding, Offer, record_call, result_of, tool_of
from oncebox_service.mcp.importing import Unreachable, explained, list_upstream

_FOLLOW_SECONDS = 1
_MESSAGE_BYTES = 32 * 2**20


class ServedKind(Struct, frozen=True):
    name: str
    version: int
    tool: str


class Served(Struct, frozen=True):
    server: dict[str, Any]
    kinds: list[ServedKind]


class _Applied(Struct, frozen=True):
    """The server and its kinds, as the newest catalog has them."""

    served: Served
    server: StoredServer
    kinds: list[KindInfo]

    def reads(self, binding: Binding) -> list[str]:
        """A token that is limited to other kinds gets nothing of this server."""
        is_limited = (binding.token_kinds, binding.token_tenants) != (None, None)
        if is_limited and not self.writes(replace(binding, kinds=(), bound={})):
            raise Forbidden("This token has none of this server's kinds. Make one that has.")
        # Only dispatchers read connections, so a gateway has no tenant's credentials to read with.
        return [] if "connection" in self.server.roots else self.server.reads

    def secrets(self, binding: Binding) -> Secrets:
        """Each tenant's reads go through a session of its own."""
        tenant = None
        if binding.tenant or any(kind.per_tenant for kind in self.kinds):
            everything = replace(binding, kinds=(), bound={})
            tenant = binding.whose(everything.offered(self.kinds).values())
        if self.server.roots and not tenant:
            raise InvalidInput(
                "This server is each tenant's own. Pass --tenant or X-Oncebox-Tenant."
            )
        return Secrets(plain=("PATH", "HOME")).for_tenant(tenant or "", None)

    def writes(self, binding: Binding) -> dict[str, KindInfo]:
        """The kinds, by their tools' names. Where kinds share a tool, all but one go by their own names."""
        kinds, tools = binding.offered(self.kinds, is_list=True), self.server.tools
        named: dict[str, KindInfo] = {}
        for name in sorted(kinds, key=lambda name: tools[name] != name):
            named.setdefault(name if tools[name] in named else tools[name], kinds[name])
        return named


class Gateway(Offer):
    """It follows the catalog in the background, so that a read does not wait for the database."""

    instructions = (
        "A tool that changes something is carried out once, perhaps after a person has approved it. "
        "If a call was not carried out, its answer says so, and what to do next."
    )

    def __init__(self, name: str, outbox: Outbox) -> None:
        self.name = name
        self._outbox = outbox
        self._resources = Resources(url_of(outbox.engine), _MESSAGE_BYTES)
        self._applied: _Applied | None = None

    async def load(self) -> _Applied:
        self._applied = await run_bridged(self._read_catalog)
        return self._applied

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        following = asyncio.create_task(self._follow_catalog())
        try:
            yield
        finally:
            following.cancel()
            await self._resources.close()

    async def list_tools(self, binding: Binding) -> list[types.Tool]:
        applied = self._applied or await self.load()
        reads, writes = applied.reads(binding), applied.writes(binding)
        listed = await self._listed(applied, binding) if reads else {}
        # Tasks are not passed through, so no tool may be offered as one.
        tools = [listed[n].model_copy(update={"execution": None}) for n in reads if n in listed]
        return tools + [tool_of(BoundKind(kind, binding.bound), n) for n, kind in writes.items()]

    async def call(
        self, binding: Binding, tool: str, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        applied = self._applied or await self.load()
        if tool in (reads := applied.reads(binding)):
            return await self._read(applied.server, applied.secrets(binding), tool, arguments)
        if tool not in (writes := applied.writes(binding)):
            return self.refusal(
                f"There is no tool named {tool}. {suggest(tool, [*reads, *writes])}"
            )
        kind = BoundKind(writes[tool], binding.bound)
        offered = [each.name for each in writes.values()]
        return result_of(await run_bridged(record_call, binding, kind, arguments, offered))

    async def _listed(self, applied: _Applied, binding: Binding) -> Tools:
        """Listing must not fail, since a client may list after a write, and would report that as failed."""
        try:
            secrets = applied.secrets(binding)
            return await list_upstream(
                self.name, applied.server, self._resources, secrets, or_last=True
            )
        except (Unreachable, InvalidInput) as error:
            return {
                name: types.Tool(name=name, description=str(error), input_schema={"type": "object"})
                for name in applied.server.reads
            }

    async def _read(
        self, server: StoredServer, secrets: Secrets, tool: str, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        try:
            upstream = self._resources.upstream(server, secrets)
        except Hold as hold:
            return self.refusal(explained(self.name, str(hold), secrets))
        answer = await upstream.read(tool, arguments, server.timeout)
        if isinstance(answer, types.ErrorData):
            raise MCPError(answer.code, answer.message, answer.data)
        if not isinstance(answer, types.CallToolResult):
            return self.refusal(explained(self.name, answer.reason, secrets))
        return (
            answer.model_copy(update={"is_error": True})
            if UNREAD in (answer.meta or {})
            else answer
        )

    async def _follow_catalog(self) -> None:
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            with suppress(*DATABASE_ERRORS):  # Reads go on while the database is away.
                try:
                    await self.load()
                except OnceboxError:
                    self._applied = None

    def _read_catalog(self) -> _Applied:
        with self._outbox.transaction() as tx:
            self._outbox.recorder.require_schema(tx)
            if (served := served_by(tx, self.name)) is None:
                raise NotFound(
                    f"The applied catalog has no MCP server {self.name} that this role may use. Write one "
                    "with `oncebox import mcp`, apply it, and grant the role one of its kinds."
                )
            if self._applied and self._applied.served == served:
                return self._applied
            own = {kind.name for kind in served.kinds}
            kinds = [kind for kind in self._outbox.recorder.kinds(tx) if kind.name in own]
        try:
            return _Applied(served, StoredServer.model_validate(served.server), kinds)
        except ValidationError:
            raise CatalogError(
                f"The server {self.name} needs a newer Oncebox. Upgrade this gateway."
            ) from None


def served_by(tx: Transaction, name: str) -> Served | None:
    """A server, with those of its kinds that the connection's role may record."""
    found = tx.value("SELECT oncebox.gateway_for(:name)", name=name)
    return decode(Served, found) if found else None
