"""The HTTP API, and the page that describes it."""

import copy
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from oncebox.errors import NotFound
from oncebox.shared import VERSION, problems, reading
from oncebox.shared.models import KindInfo
from oncebox_service.api import effects, recording, requests
from oncebox_service.api.mcp import McpEndpoint
from oncebox_service.backend import Backend
from oncebox_service.mcp import OwnTools
from oncebox_service.settings import Settings


def create_app(
    backend: Backend, settings: Settings, gateways: Mapping[str, McpEndpoint] = {}
) -> FastAPI:
    own = McpEndpoint(OwnTools(), settings.allowed_origins())
    app = mcp_app(
        backend, {"/mcp": own, **{f"/mcp/{name}": each for name, each in gateways.items()}}
    )
    for each in (recording.router, recording.guard_router, *effects.ROUTERS, router):
        app.include_router(each)
    app.add_route("/mcp/{name}", _no_gateway, methods=["GET", "POST"], include_in_schema=False)
    app.mount("/docs/static", StaticFiles(directory=STATIC))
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
    requests.answer_errors_with_problems(app)
    for path, endpoint in endpoints.items():
        app.add_route(path, endpoint)  # type: ignore[arg-type]
    return app


router = APIRouter(include_in_schema=False)
STATIC = Path(__file__).with_name("static")
_TEXT = {"type": "string"}
_TENANT = {
    "name": requests.TENANT_HEADER,
    "in": "header",
    "description": "The customer that a per_tenant kind's effect is for. A token for one tenant fixes it.",
    "schema": _TEXT,
}
_PROBLEM = {
    "type": "object",
    "properties": {
        "type": _TEXT,
        "title": _TEXT,
        "status": {"type": "integer"},
        "detail": _TEXT,
        "errors": {
            "type": "array",
            "items": {"type": "object", "properties": {"field": _TEXT, "detail": _TEXT}},
        },
    },
    "required": ["type", "title", "status", "detail"],
}


@router.get("/docs")
async def docs_page() -> Response:
    return FileResponse(STATIC / "docs.html")


@router.get("/openapi.json")
async def openapi_document(request: Request) -> Response:
    """The OpenAPI document. It describes the caller's own kinds only if the request has a token."""
    document = copy.deepcopy(request.app.openapi())
    _describe_errors_and_tokens(document)
    if root := request.app.state.settings.root:
        document["servers"] = [{"url": root}]
    if "authorization" in request.headers:
        caller = await requests.authenticate(request)
        for kind in await requests.backend_of(request).run(reading.kinds):
            if caller.sees(kind.name):
                _add_kind(document, kind)
    return requests.json_response(document)


def _describe_errors_and_tokens(document: dict[str, Any]) -> None:
    components = document["components"]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    for name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(name, None)
    components["schemas"]["Problem"] = _PROBLEM
    content = {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    for path in document["paths"].values():
        for operation in path.values():
            operation["parameters"] = [*operation.get("parameters", []), _TENANT]
            operation["responses"].pop("422", None)
            operation["responses"]["4XX"] = {"description": "A refusal", "content": content}
            operation["responses"]["503"] = {"description": "Repeat it later", "content": content}


def _add_kind(document: dict[str, Any], kind: KindInfo) -> None:
    home = f"#/components/schemas/payload.{kind.name}"
    document["components"]["schemas"][f"payload.{kind.name}"] = _rebased(kind.schema, home)
    operation = copy.deepcopy(document["paths"]["/v1/tools/{kind}"]["post"])
    operation |= {"operationId": f"record.{kind.name}", "summary": kind.name, "tags": ["Kinds"]}
    operation["description"] = kind.description or ""
    operation["parameters"] = [each for each in operation["parameters"] if each["in"] != "path"]
    operation["requestBody"]["content"]["application/json"]["schema"] = {"$ref": home}
    document["paths"][f"/v1/tools/{kind.name}"] = {"post": operation}


def _rebased(schema: Any, home: str) -> Any:
    """The schema with each local `$ref` rewritten to start from `home`, its place in the whole document."""
    if isinstance(schema, list):
        return [_rebased(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(value, home) for key, value in schema.items()}
    if isinstance(reference := moved.get("$ref"), str) and reference[:2] in ("#", "#/"):
        moved["$ref"] = home + reference[1:]
    return moved
