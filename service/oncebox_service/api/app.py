"""The web application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from oncebox._version import VERSION
from oncebox_service.api import deciding, effects, openapi, recording, runs
from oncebox_service.api.mcp import McpEndpoint
from oncebox_service.api.responses import answer_errors_with_problems
from oncebox_service.runtime.backend import Backend
from oncebox_service.runtime.settings import Settings


def create_app(backend: Backend, settings: Settings) -> FastAPI:
    mcp = McpEndpoint(settings.allowed_origins())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with mcp.manager.run():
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
    for module in (recording, effects, deciding, runs, openapi):
        app.include_router(module.router)
    app.add_route("/mcp", mcp)  # type: ignore[arg-type]
    app.mount("/docs/static", StaticFiles(directory=openapi.STATIC))
    app.mount("/docs/swagger", StaticFiles(packages=[("fastapi_offline", "static")]))
    return app
