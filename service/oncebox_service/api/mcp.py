"""MCP over Streamable HTTP. It keeps no sessions, so any server can answer any request."""

from fastapi import Request
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from oncebox._base import DEFAULT_TOOL_WAIT_SECONDS
from oncebox._event_keys import found
from oncebox._payload_schema import Typed
from oncebox_core.store.access.callers import Caller, Role
from oncebox_service.api import requests
from oncebox_service.mcp.tools import Binding, Context, create_server


class McpEndpoint:
    def __init__(self) -> None:
        self.manager = StreamableHTTPSessionManager(
            create_server(_binding),
            json_response=True,
            stateless=True,
            max_request_body_size=requests.MAX_BODY_KIB * 1024,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        request.state.caller = await requests.authenticate(request)
        request.state.caller.require(Role.AGENT)
        await self.manager.handle_request(scope, receive, send)


def _binding(context: Context) -> Binding:
    request: Request = context.request  # type: ignore[assignment]
    caller: Caller = request.state.caller
    query = request.query_params
    in_query = {
        n.removeprefix("bound."): Typed(found(n, v)) for n, v in query.items() if n[:6] == "bound."
    }
    key = requests.idempotency_key(request)
    return Binding(
        requests.backend_of(request).outbox_for(caller.actor),
        sees=caller.sees,
        kinds=query.getlist("kind"),
        keys=query.getlist("key") + ([] if key is None else [key]),
        bound=in_query | requests.json_header(request, "X-Oncebox-Bound"),
        run={"id": query["run"]} if "run" in query else requests.run_claims(request),
        wait=requests.preferred_wait(request, DEFAULT_TOOL_WAIT_SECONDS),
    )
