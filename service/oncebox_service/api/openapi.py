"""The OpenAPI document, with a path for each kind, and its page."""

import copy
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from oncebox import _http_errors
from oncebox._postgres import reading
from oncebox.models import KindInfo
from oncebox_service.api.requests import TENANT_HEADER, authenticate, backend_of
from oncebox_service.api.responses import json_response

router = APIRouter(include_in_schema=False)
STATIC = Path(__file__).with_name("static")
_TEXT = {"type": "string"}
_TENANT = {
    "name": TENANT_HEADER,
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
    """Without a token it holds only what is the same in every outbox."""
    document = copy.deepcopy(request.app.openapi())
    _describe_errors_and_tokens(document)
    if root := request.app.state.settings.root:
        document["servers"] = [{"url": root}]
    if "authorization" in request.headers:
        caller = await authenticate(request)
        for kind in await backend_of(request).run(reading.kinds):
            if caller.sees(kind.name):
                _add_kind(document, kind)
    return json_response(document)


def _describe_errors_and_tokens(document: dict[str, Any]) -> None:
    components = document["components"]
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    for name in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(name, None)
    components["schemas"]["Problem"] = _PROBLEM
    content = {_http_errors.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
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
    """A reference within a schema must now start from the top of the whole document."""
    if isinstance(schema, list):
        return [_rebased(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(value, home) for key, value in schema.items()}
    if isinstance(reference := moved.get("$ref"), str) and reference[:2] in ("#", "#/"):
        moved["$ref"] = home + reference[1:]
    return moved
