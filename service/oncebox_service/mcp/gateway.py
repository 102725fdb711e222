"""Reach a server as the catalog says, and serve only the tools of it that the catalog names."""

import json
import os
import re
import ssl
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx2
from mcp import MCPError, types
from msgspec import Struct
from pydantic import ValidationError

from oncebox import Outbox, Receipt, State, ToolResult
from oncebox.errors import CatalogError, Forbidden, InvalidInput, suggest
from oncebox.shared.bindings import BoundKind
from oncebox.shared.jsontext import dumps
from oncebox.shared.models import KindInfo
from oncebox.shared.outcomes import Hold, NotSent
from oncebox.shared.sentences import correctable
from oncebox.shared.transactions import run_bridged
from oncebox.states import ENDED
from oncebox_core.catalog import StoredKind, StoredServer
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.outbound.mcp_calls import UNREAD, Program, Site, address_of
from oncebox_dispatcher.outbound.mcp_sessions import Tools
from oncebox_dispatcher.outbound.oauth import AccessToken
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources import NoAnswer, make_connections
from oncebox_service import host_environment
from oncebox_service.mcp import (
    Binding,
    Offer,
    key_for_call,
    mark_answered,
    record_call,
    relay,
    remark_on,
    tool_of,
)
from oncebox_service.mcp.importing import Unreachable, explained, list_upstream
from oncebox_service.mcp.writes import Front, Served

_PROMPT_SECONDS = 3
_MESSAGE_BYTES = 32 * 2**20


# Only these of a shared gateway's own variables reach a server, since the rest are other kinds' secrets.
_NETWORK = re.compile(
    r"(?i)(https?|all|no)_proxy|NODE_EXTRA_CA_CERTS|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)
_ANY_KEY = "x" * 46  # It is as long as those that the database gives.
_OF_A_MODEL = ("execution", "agent", "call_id", "retry_id", "resumed", "kinds", "bound", "on_doubt")


class Reach:
    """The way to a server of the catalog, with each tenant's own credentials."""

    def __init__(self, front: Front, database_url: str) -> None:
        self.front = front
        self.resources = Resources(database_url, _MESSAGE_BYTES)
        self._served: Served | None = None

    def server(self) -> StoredServer:
        if (served := self.front.require_entry()) != self._served:
            try:
                self._server = StoredServer.model_validate(served.server)
                shared = StoredKind.model_validate(self._server.kind)
            except ValidationError:
                raise CatalogError(
                    f"The server {self.front.name} needs a newer Oncebox. Upgrade this gateway."
                ) from None
            self._served, self.connections = (
                served,
                make_connections(self.front.name, shared, self.resources),
            )
        return self._server

    async def secrets(self, tenant: str | None) -> Secrets:
        if self.server().roots and not tenant:
            raise InvalidInput(
                "This server is each tenant's own. Pass --tenant or X-Oncebox-Tenant."
            )
        account = await self.connections.get(tenant) if self.connections and tenant else None
        if isinstance(account, NoAnswer):
            raise Unreachable(account.reason)
        plain = ("PATH", "HOME", *self._server.kind.get("plain", ()))
        return Secrets(plain=plain).for_tenant(tenant or "", account)

    @asynccontextmanager
    async def connect(
        self, tenant: str | None, *, is_hosts_own: bool = False
    ) -> AsyncIterator[Any]:
        """A gateway that its host has started passes on the host's environment, and the server's log."""
        secrets, server = await self.secrets(tenant), self.server()
        if not (server.url or server.command):
            raise InvalidInput(
                f"The catalog does not say where {self.front.name} is. Give its command after --, or its --url."
            )
        try:
            address = address_of(server, secrets)
            tls = self.resources.tls(address.route) if isinstance(address, Site) else None
        except Hold as hold:
            raise Unreachable(explained(self.front.name, str(hold), secrets)) from None
        async with AsyncExitStack() as stack:
            if isinstance(address, Program):
                given = host_environment()
                env = {
                    n: v for n, v in given.items() if is_hosts_own or _NETWORK.fullmatch(n)
                } | dict(address.env)
                errors = (
                    sys.stderr if is_hosts_own else stack.enter_context(Path(os.devnull).open("w"))  # noqa: SIM115
                )
                way = relay.to_command(address.command, env, address.cwd, errors, secrets.scrub)
            else:
                assert tls
                proxy = (url := address.route.proxy) and httpx2.Proxy(
                    url, ssl_context=tls if url.startswith("https:") else None
                )
                token = address.grant and self.resources.access_token(address.grant)
                auth = token and _Bearer(token, tls, address.route.proxy, secrets)
                way = relay.to_url(
                    address.url,
                    dict(address.headers),
                    secrets.scrub,
                    verify=tls,
                    proxy=proxy,
                    auth=auth,
                )
            yield await stack.enter_async_context(way)


class _Bearer(httpx2.Auth):
    def __init__(
        self, token: AccessToken, tls: ssl.SSLContext, proxy: str | None, secrets: Secrets
    ) -> None:
        self._token, self._tls, self._proxy, self._secrets = token, tls, proxy, secrets

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        if isinstance(token := await self._token.get(30, self._tls, self._proxy), NotSent):
            raise httpx2.ConnectError(token.reason)
        self._secrets.hide(token)
        request.headers["Authorization"] = f"Bearer {token}"
        if (yield request).status_code == 401:
            self._token.discard(token)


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
        return self.server.reads

    def tenant(self, binding: Binding) -> str | None:
        """Each tenant's reads go through a session of its own."""
        if not (binding.tenant or any(kind.per_tenant for kind in self.kinds)):
            return None
        return binding.whose(replace(binding, kinds=(), bound={}).offered(self.kinds).values())

    def writes(self, binding: Binding) -> dict[str, KindInfo]:
        """The kinds, by their tools' names. Where kinds share a tool, all but one go by their own names."""
        kinds, tools = binding.offered(self.kinds, is_list=True), self.server.tools
        named: dict[str, KindInfo] = {}
        for name in sorted(kinds, key=lambda name: tools[name] != name):
            named.setdefault(name if tools[name] in named else tools[name], kinds[name])
        return named


class NamedTools(Offer):
    """The catalog's `reads` pass through. Its kinds are recorded, and dispatchers send them."""

    instructions = (
        "A tool that changes something is carried out once, perhaps after a person has approved it. "
        "If a call was not carried out, its answer says so, and what to do next."
    )

    def __init__(self, reach: Reach, outbox: Outbox) -> None:
        self.name = reach.front.name
        self._reach, self._resources, self._outbox = reach, reach.resources, outbox
        self._applied: _Applied | None = None

    async def load(self) -> _Applied:
        """It asks the database only after the catalog has changed, so that a read does not wait for that."""
        server, served = self._reach.server(), self._reach.front.served
        assert served
        if self._applied is None or self._applied.served != served:
            own = {kind.name for kind in served.kinds}
            kinds = [kind for kind in await run_bridged(self._outbox.kinds) if kind.name in own]
            self._applied = _Applied(served, server, kinds)
        return self._applied

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self._resources.close()

    async def list_tools(self, binding: Binding) -> list[types.Tool]:
        applied = await self.load()
        reads, writes = applied.reads(binding), applied.writes(binding)
        listed = await self._listed(applied, binding) if reads else {}
        tools = [_as_offered(listed[name]) for name in reads if name in listed]
        return tools + [tool_of(BoundKind(kind, binding.bound), n) for n, kind in writes.items()]

    async def call(
        self, binding: Binding, tool: str, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        applied = await self.load()
        if tool in (reads := applied.reads(binding)):
            secrets = await self._reach.secrets(applied.tenant(binding))
            return await self._read(applied.server, secrets, tool, arguments)
        if tool not in (writes := applied.writes(binding)):
            return self.refusal(
                f"There is no tool named {tool}. {suggest(tool, [*reads, *writes])}"
            )
        kind = BoundKind(writes[tool], binding.bound)
        if (key := binding.key()) is None:
            return await run_bridged(self._record_keyless, binding, kind, arguments)
        run = binding.run_of(kind, [each.name for each in writes.values()])
        return _result_of(await run_bridged(record_call, binding, kind, key, arguments, run))

    def _record_keyless(
        self, binding: Binding, kind: BoundKind, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        kind.require_values()
        try:
            payload = kind.payload(arguments, _ANY_KEY)
        except InvalidInput as error:
            return self.refusal(correctable(error))
        began, outbox = time.monotonic(), binding.outbox
        slot = outbox.database.run(
            key_for_call,
            kind.kind.name,
            payload,
            binding.caller,
            binding.repeat_window,
            outbox.actor,
            binding.tenant,
        )
        run = {
            name: value for name, value in (binding.run or {}).items() if name not in _OF_A_MODEL
        }
        run |= {"caller": binding.caller} if binding.caller else {}
        result = record_call(binding, kind, slot.key, arguments, run or None)
        # This server keeps no sessions, so it cannot hear of a cancellation. No host gives up this soon.
        is_prompt = time.monotonic() - began < _PROMPT_SECONDS
        if result.receipt and result.receipt.state in ENDED and is_prompt:
            outbox.database.run(mark_answered, slot.key, True)
        if slot.repeat == "late":
            return self.refusal(remark_on(slot.repeat, str(result)))
        is_repeat = result.receipt and result.receipt.outcome == "duplicate"
        return _result_of(
            result, remark_on((slot.repeat or "unanswered") if is_repeat else None, None)
        )

    async def _listed(self, applied: _Applied, binding: Binding) -> Tools:
        """Listing must not fail, since a client may list after a write, and would report that as failed."""
        try:
            secrets = await self._reach.secrets(applied.tenant(binding))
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


def _as_offered(tool: types.Tool) -> types.Tool:
    """Tasks are not passed through, and an older host refuses a whole list for an output that is no object."""
    is_object = (tool.output_schema or {}).get("type") == "object"
    return tool.model_copy(
        update={"execution": None} | ({} if is_object else {"output_schema": None})
    )


def _result_of(result: ToolResult, remark: str | None = None) -> types.CallToolResult:
    receipt = result.receipt
    own = _servers_own(receipt) if receipt and result.ok and receipt.state == State.DONE else None
    if receipt is None or own is None:
        is_error = not result.ok or (receipt is not None and receipt.state == State.IN_DOUBT)
        return types.CallToolResult(content=_sentences(remark, str(result)), is_error=is_error)
    # The bare result would say that this very call was carried out, and carried out now.
    remarks = _sentences(remark, None if receipt.answers_this_call else result.message)
    return own.model_copy(update={"content": [*own.content, *remarks]})


def _servers_own(receipt: Receipt) -> types.CallToolResult | None:
    """The MCP server's own result, or None if a lookup or a person ended the effect."""
    body = (receipt.reply or {}).get("body")
    if isinstance(body, dict) and not body.get("isError"):
        with suppress(ValidationError):
            return types.CallToolResult.model_validate(json.loads(dumps(body)))
    return None


def _sentences(*texts: str | None) -> list[types.ContentBlock]:
    return [types.TextContent(text=text) for text in texts if text]
