"""The web application."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from oncebox._version import VERSION
from oncebox.errors import NotFound
from oncebox_service.api import deciding, effects, openapi, recording, reporting, runs, tenants
from oncebox_service.api.mcp import McpEndpoint
from oncebox_service.api.responses import answer_errors_with_problems
from oncebox_service.mcp.tools import OwnTools
from oncebox_service.runtime.backend import Backend
from oncebox_service.runtime.settings import Settings


def create_app(
    backend: Backend, settings: Settings, gateways: Mapping[str, McpEndpoint] = {}
) -> FastAPI:
    own = McpEndpoint(OwnTools(), settings.allowed_origins())
    app = mcp_app(
        backend, {"/mcp": own, **{f"/mcp/{name}": each for name, each in gateways.items()}}
    )
    routers = recording.router, effects.router, deciding.router, reporting.router, runs.router
    for each in (*routers, tenants.router, openapi.router):
        app.include_router(each)
    app.add_route("/mcp/{name}", _no_gateway, methods=["GET", "POST"], include_in_schema=False)
    app.mount("/docs/static", StaticFiles(directory=openapi.STATIC))
    app.mount("/docs/swagger", StaticFiles(packages=[("fastapi_offline", "static")]))
    return app


async def _no_gateway(request: Request) -> Response:
    raise NotFound(
        "No gateway runs at this path. Check the server's name. `oncebox up` runs those that its "
        "catalog had when it started, and elsewhere `oncebox gateway NAME --port PORT` runs one."
    )


def mcp_app(backend: Backend, endpoints: Mapping[str, McpEndpoint]) -> FastAPI:
    """An application with only these routes, by their paths."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for endpoint in endpoints.values():
                await stack.enter_async_context(endpoint.running())
            yield

    app = FastAPI(
        title="Oncebox",
        version=VERSION,
        description="Authorize with a token to see its kinds, each with its own schema.",
        lifespan=lifespan,
        openapi_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.backend = backend
    answer_errors_with_problems(app)
    for path, endpoint in endpoints.items():
        app.add_route(path, endpoint)  # type: ignore[arg-type]
    return app
