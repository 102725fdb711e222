"""MCP over Streamable HTTP. It keeps no sessions, so any server can answer any request."""

import re
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Request
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from oncebox.errors import Forbidden, UnknownKind, suggest
from oncebox.shared.limits import found
from oncebox.shared.schemas import Typed
from oncebox_core.access import Caller, Role
from oncebox_service.api import requests
from oncebox_service.mcp import Binding, Context, Fixed, Offer, create_server

_LOOPBACK = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?")


class McpEndpoint:
    """An MCP endpoint. `origins` are the web pages that may call it, besides its own on loopback."""

    def __init__(self, offer: Offer, origins: Collection[str], fixed: Fixed | None = None) -> None:
        self._offer = offer
        self._tenants = [fixed.tenant] if fixed and fixed.tenant else []
        self._origins = {origin.rstrip("/").lower() for origin in origins}
        self._manager = StreamableHTTPSessionManager(
            create_server(offer, partial(_binding, fixed or Fixed())),
            json_response=True,
            stateless=True,
            max_request_body_size=requests.MAX_BODY_KIB * 1024,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._offer.running(), self._manager.run():
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        self._require_own_origin(request)
        caller = await self._signed_in(request)
        caller.require(Role.AGENT)
        requests.admit(request, caller, requests.named_tenant(request, *self._tenants))
        await self._serve(scope, receive, send)

    async def _signed_in(self, request: Request) -> Caller:
        return await requests.bearer(request)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._manager.handle_request(scope, receive, send)

    def _require_own_origin(self, request: Request) -> None:
        """Refuse other sites' pages. Matching the Host header would not stop DNS rebinding."""
        origin = request.headers.get("origin", "").lower()
        is_own = _LOOPBACK.fullmatch(origin) and origin.endswith(f"//{request.headers.get('host')}")
        if origin and not is_own and origin not in self._origins:
            raise Forbidden(
                "This Origin may not call /mcp. To allow it, list it in ONCEBOX_MCP_ORIGINS."
            )


def _binding(fixed: Fixed, context: Context) -> Binding:
    request: Request = context.request  # type: ignore[assignment]
    caller: Caller = request.state.caller
    outbox = requests.backend_of(request).outbox_for(caller)
    return fixed_by(fixed, request).on(outbox, caller.kinds, caller.tenants, caller.only_actor)


def fixed_by(fixed: Fixed, request: Request) -> Fixed:
    """A request adds to what the command's flags have fixed, and cannot loosen it."""
    query = request.query_params
    in_query = {
        n.removeprefix("bound."): Typed(found(n, v)) for n, v in query.items() if n[:6] == "bound."
    }
    key = requests.idempotency_key(request)
    kinds = query.getlist("kind")
    for kind in {*kinds} - {*(fixed.kinds or kinds)}:
        raise UnknownKind(f"There is no kind {kind}. {suggest(kind, fixed.kinds)}")
    return replace(
        fixed,
        kinds=kinds or fixed.kinds,
        keys=[*fixed.keys, *query.getlist("key"), *([] if key is None else [key])],
        bound={**in_query, **requests.json_header(request, "X-Oncebox-Bound"), **fixed.bound},
        run={**(_run(request) or {}), **(fixed.run or {})} or None,
        wait=requests.preferred_wait(request, fixed.wait),
        tenant=request.state.tenant,
    )


def _run(request: Request) -> dict[str, Any] | None:
    query, run = request.query_params, requests.run_claims(request) or {}
    run |= {
        name: found(name, query[name]) for name in ("conversation", "execution") if name in query
    }
    return run | ({"id": query["run"]} if "run" in query else {}) or None
