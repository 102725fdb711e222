"""Check a catalog file as a whole."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oncebox._secrets import CREDENTIAL_NAME
from oncebox.errors import CatalogError, suggest
from oncebox_core.catalog.check.functions import function_problems
from oncebox_core.catalog.check.gate import catalog_problems
from oncebox_core.catalog.check.kind import review
from oncebox_core.catalog.check.later import webhook_problems
from oncebox_core.catalog.check.literals import unexpanded
from oncebox_core.catalog.check.mcp import call_problems, server_problems
from oncebox_core.catalog.check.tenants import connection_problems, mixed_problems, tenant_problems
from oncebox_core.catalog.definitions import kind_definitions, server_definitions
from oncebox_core.catalog.document import read_document
from oncebox_core.catalog.includes import include_functions, python_document
from oncebox_core.catalog.model.kind import Kind, Outline
from oncebox_core.catalog.presets import with_preset
from oncebox_core.catalog.problems import Misplaced, Problem, problems_of
from oncebox_core.catalog.schemas import standard_schema

_REQUIRED = {
    "repeat": "Say what a second call does: at_most_once, upsert, or "
    "{key_header: NAME, remembered_for: 24h} where the provider deduplicates.",
    "schema": "Add it, or `include` the module that has a decorated function of this name.",
    "remembered_for": "Say how long the provider remembers a key, such as 24h.",
}


@dataclass(frozen=True, slots=True)
class Catalog:
    """A catalog that passed its checks. `definitions` is what `apply` stores for each kind."""

    document: dict[str, Any]
    definitions: dict[str, dict[str, Any]]
    servers: dict[str, dict[str, Any]] = field(default_factory=dict)


def load_catalog(path: Path | str) -> Catalog:
    """Raises `CatalogError` with a line for each problem."""
    path = Path(path)
    document = python_document(path) if path.suffix == ".py" else read_document(path)
    if document.content is None:
        raise CatalogError(f"{path} is empty. `oncebox init` writes a starter catalog.")
    if isinstance(document.content, dict):
        # A top-level x- key holds anchors for the rest to share.
        document.content = {k: v for k, v in document.content.items() if not k.startswith("x-")}
    content, problems = document.content, []
    try:
        if isinstance(content, dict) and content.get("include"):
            content["kinds"] = content.get("kinds") or {}
            problems += include_functions(
                document, Outline.model_validate(content).include, path.parent
            )
        problems += _problems(Outline.model_validate(content), content, path.parent)
    except ValidationError as error:
        problems += validation_problems(error)
    problems.sort(key=lambda problem: document.position(problem.place))
    if problems:
        raise CatalogError("\n".join(map(document.describe, problems)))
    kinds = {name: _filled_in(kind, content) for name, kind in content["kinds"].items()}
    servers = server_definitions(kinds, content)
    return Catalog(content, kind_definitions(kinds, content), servers)


def _problems(outline: Outline, content: dict[str, Any], folder: Path) -> Iterator[Problem]:
    kinds = {}
    parsed = {
        "mcp_servers": outline.mcp_servers,
        "connections": outline.connections,
        "webhooks": outline.webhooks,
    }
    yield from unexpanded(content | parsed | {"kinds": None})
    for name, connection in outline.connections.items():
        yield from (
            problem.under("connections", name) for problem in connection_problems(connection)
        )
    for name, server in outline.mcp_servers.items():
        yield from (problem.under("mcp_servers", name) for problem in server_problems(server))
    for place, name in enumerate(outline.plain):
        if CREDENTIAL_NAME.search(name.replace("KEY", "")):  # A project's key is often no secret.
            fault = (
                f"{name} is a secret, and would be stored wherever a provider echoes it. Remove it."
            )
            yield Problem(("plain", place), fault)
    for name, definition in outline.kinds.items():
        try:
            kind = kinds[name] = Kind.model_validate(_filled_in(definition, content))
            found = [
                *review(kind),
                *function_problems(kind, folder),
                *_unknown_limits(kind, outline),
                *call_problems(kind, outline.mcp_servers),
                *tenant_problems(kind, outline),
            ]
        except Misplaced as error:
            found = error.problems
        except ValidationError as error:
            found = list(validation_problems(error))
        yield from (problem.under("kinds", name) for problem in found)
    for name, webhook in outline.webhooks.items():
        yield from (
            each.under("webhooks", name) for each in webhook_problems(webhook, kinds, outline)
        )
    together = [*catalog_problems(kinds, outline.kinds.keys()), *mixed_problems(kinds)]
    yield from (problem.under("kinds") for problem in together)


def _filled_in(definition: Any, content: dict[str, Any]) -> Any:
    """A kind with its preset, and with its schema in the standard dialect."""
    if not isinstance(definition, dict) or "schema" not in definition:
        return with_preset(definition)
    kind = with_preset(definition) | {"schema": standard_schema(definition["schema"])}
    if "fill_defaults" in content:
        kind.setdefault("fill_defaults", content["fill_defaults"])
    return kind


def _unknown_limits(kind: Kind, outline: Outline) -> Iterator[Problem]:
    for place, name in enumerate(kind.limits):
        if name not in outline.limits:
            fault = f"The top-level `limits` has no {name}. {suggest(name, outline.limits)}"
            yield Problem(("limits", place), fault)


def validation_problems(error: ValidationError) -> Iterator[Problem]:
    for detail in error.errors():
        place = tuple(step for step in detail["loc"] if step != "[key]")
        if detail["type"] == "value_error":
            yield from (problem.under(*place) for problem in problems_of(detail["ctx"]["error"]))
        elif detail["type"] == "missing":
            advice = _REQUIRED.get(str(place[-1]), "Add it.")
            yield Problem(place, f"This key is required. {advice}")
        else:
            message = detail["msg"].replace("Input should", "This must").replace(" valid ", " ")
            message = message.replace("a integer", "an integer")
            yield Problem(place, f"{message.replace('dictionary', 'mapping')}.")
