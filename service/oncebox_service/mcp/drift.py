"""Say where a server's tools no longer match what the catalog has of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from oncebox._shapes import Shape
from oncebox_core.catalog.model.mcp import StoredServer
from oncebox_dispatcher.outbound.mcp.upstream import Tools
from oncebox_service.mcp.foreign_schemas import catalog_schema


@dataclass(frozen=True, slots=True)
class Drift:
    """With `breaks_calls`, effects will be held or refused for it."""

    detail: str
    fix: str
    breaks_calls: bool = False


def drifts(name: str, server: StoredServer, kinds: dict[str, Any], tools: Tools) -> Iterator[Drift]:
    """`kinds` has the stored definitions."""
    again = f"Compare with `oncebox import mcp {name}`, then mend the catalog and apply it."
    for kind, tool in server.tools.items():
        if tool not in tools:
            yield Drift(
                f"{name} no longer lists {tool}, so effects of {kind} are held.", again, True
            )
        elif kind in kinds and kinds[kind]["mcp"].get("arguments") is None:
            theirs = catalog_schema(tools[tool].input_schema)
            for change, breaks_calls in _changes(kinds[kind], theirs):
                yield Drift(f"{tool} of {name} {change}.", again, breaks_calls)
    for tool in server.reads:
        if tool not in tools:
            yield Drift(f"{name} no longer lists {tool}, which is under `reads`.", again)
        elif (hints := tools[tool].annotations) and hints.read_only_hint is False:
            fix = "Make it a kind, since `reads` skip the gate."
            yield Drift(f"{tool} of {name} is under `reads`, but says that it writes.", fix)
    if new := sorted(tools.keys() - {*server.reads, *server.tools.values()}):
        yield Drift(
            f"{name} has tools that the catalog does not offer: {', '.join(new[:20])}.", again
        )


def _changes(kind: dict[str, Any], theirs: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    ours, now = Shape(kind["schema"], [kind["schema"]]), Shape(theirs, [theirs])
    added = {kind["repeat"].get("key_field")} if isinstance(kind["repeat"], dict) else set()
    for field in sorted(now.required - ours.required - added):
        yield f"now requires {field}", True
    for field in sorted(now.fields.keys() - ours.fields.keys() - now.required - added):
        yield f"has a new argument, {field}", False
    for field, shape in ours.fields.items():
        if field not in now.fields:
            if now.names_every_field and now.fields:
                yield f"no longer takes {field}", True
        elif (taken := now.fields[field].types) and not shape.types <= taken | _also(taken):
            yield f"now takes {field} as {' or '.join(sorted(taken))}", True
        elif _bare(shape.schemas) != _bare(now.fields[field].schemas):
            yield f"has another schema for {field} than the catalog", False


def _also(types: set[str] | frozenset[str]) -> set[str]:
    return {"integer"} if "number" in types else set()


def _bare(schema: Any) -> Any:
    """Without its wording, which users are free to change."""
    if isinstance(schema, dict):
        return {
            key: _bare(value)
            for key, value in schema.items()
            if key not in ("description", "title") or not isinstance(value, str)
        }
    return list(map(_bare, schema)) if isinstance(schema, list) else schema
