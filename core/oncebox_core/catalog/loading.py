"""Check a catalog file as a whole."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oncebox.errors import CatalogError, suggest
from oncebox.shared.secrets import CREDENTIAL_NAME
from oncebox_core.catalog import check
from oncebox_core.catalog.check_expressions import unexpanded
from oncebox_core.catalog.check_senders import call_problems, function_problems, server_problems
from oncebox_core.catalog.document import (
    Misplaced,
    Problem,
    problems_of,
    read_document,
    standard_schema,
    under,
)
from oncebox_core.catalog.includes import include_functions, python_document
from oncebox_core.catalog.kind import LANGUAGE, Kind, Outline
from oncebox_core.catalog.sections import Mcp, McpServer, Webhook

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
        if isinstance(content, dict) and (content.get("include") or content.get("mcp_servers")):
            content["kinds"] = content.get("kinds") or {}
        if isinstance(content, dict) and content.get("include"):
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
        yield from under(check.connection_problems(connection), "connections", name)
    for name, server in outline.mcp_servers.items():
        found = [*server_problems(server), *_for_all_tools(name, server, outline, content)]
        yield from under(found, "mcp_servers", name)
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
                *check.review(kind),
                *function_problems(kind, folder),
                *_unknown_limits(kind, outline),
                *call_problems(kind, outline.mcp_servers),
                *check.tenant_problems(kind, outline),
            ]
        except Misplaced as error:
            found = error.problems
        except ValidationError as error:
            found = list(validation_problems(error))
        yield from under(found, "kinds", name)
    for name, webhook in outline.webhooks.items():
        yield from under(check.webhook_problems(webhook, kinds, outline), "webhooks", name)
    together = [*check.catalog_problems(kinds, outline.kinds.keys()), *check.mixed_problems(kinds)]
    yield from under(together, "kinds")


def _for_all_tools(
    name: str, server: McpServer, outline: Outline, top: dict[str, Any]
) -> Iterator[Problem]:
    """A server's policy and connection are checked as those of a kind that calls it."""
    if server.offer != "all":
        for key in server.model_fields_set & {"policy", "observe", "connection"}:
            yield Problem(
                (key,), "This is for a server with `offer: all`. Add that, or give it to a kind."
            )
        return
    keys = {key: top["mcp_servers"][name].get(key) for key in ("policy", "connection")}
    kind = Kind.model_validate(keys | {"per_tenant": bool(server.roots)})
    yield from (each for each in check.review(kind) if each.place[0] == "policy")
    for place in kind.askings:
        yield Problem(
            ("policy", place, "ask"),
            f"Only a kind can ask. Give one, named {name}_TOOL, this rule.",
        )
    calling = kind.model_copy(update={"mcp": Mcp(server=name, tool="any")})
    vars(calling).pop("mcp_calls", None)
    yield from (
        Problem(("connection",), each.message) for each in check.tenant_problems(calling, outline)
    )


def _filled_in(definition: Any, content: dict[str, Any]) -> Any:
    """A kind with its preset, and with its schema in the standard dialect."""
    if definition is None:  # A name alone is an entry for a guard's kind.
        return {}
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
            yield from under(problems_of(detail["ctx"]["error"]), *place)
        elif detail["type"] == "missing":
            advice = _REQUIRED.get(str(place[-1]), "Add it.")
            yield Problem(place, f"This key is required. {advice}")
        else:
            message = detail["msg"].replace("Input should", "This must").replace(" valid ", " ")
            message = message.replace("a integer", "an integer")
            yield Problem(place, f"{message.replace('dictionary', 'mapping')}.")


@cache
def _presets() -> dict[str, dict[str, Any]]:
    presets: dict[str, dict[str, Any]] = read_document(
        Path(__file__).with_name("presets.yaml")
    ).content
    return presets


def with_preset(definition: Any) -> Any:
    if not isinstance(definition, dict) or "preset" not in definition:
        return definition
    name = str(definition["preset"])
    if name not in _presets():
        raise Misplaced([Problem(("preset",), f"Unknown preset. {suggest(name, _presets())}")])
    preset = _for_url(_presets()[name], definition.get("http"), "accepted" in definition)
    merged = preset | definition
    if isinstance(repeat := definition.get("repeat"), dict) and isinstance(preset["repeat"], dict):
        merged["repeat"] = preset["repeat"] | repeat
    if isinstance(accepted := definition.get("accepted"), dict):
        merged["accepted"] = _presets()[name].get("accepted", {}) | accepted
    if isinstance(http := definition.get("http"), dict) and "http" in preset:
        # The preset's body is for a request that has one, and for which the kind gives none of its own.
        has_none = "json" in http or str(http.get("method")).upper() in ("GET", "DELETE")
        usual = {
            key: each for key, each in preset["http"].items() if not (has_none and key == "form")
        }
        merged["http"] = usual | http
        if isinstance(http.get("replies"), list):
            merged["http"]["replies"] = http["replies"] + preset["http"].get("replies", [])
    return merged


def _for_url(preset: dict[str, Any], http: Any, takes_reports: bool) -> dict[str, Any]:
    """Leaves out each rule whose `unless_url` matches, as "canceled" is no failure of a cancel."""
    preset = {key: value for key, value in preset.items() if key != "accepted"}
    if "replies" not in preset.get("http", {}):
        return preset
    url = str(http.get("url", "")) if isinstance(http, dict) else ""
    replies = [
        {"when": rule["when"], "then": rule["then"]}
        for rule in preset["http"]["replies"]
        if not ("unless_url" in rule and re.search(rule["unless_url"], url))
        and (takes_reports or rule["then"] != "accepted")
    ]
    return preset | {"http": preset["http"] | {"replies": replies}}


Definitions = dict[str, dict[str, Any]]
_OF_PREDECESSORS = {
    "after_several": ("several", "each_call"),
    "after_may_correct": ("may_correct",),
}


def kind_definitions(kinds: Definitions, top: dict[str, Any]) -> Definitions:
    """Each kind with all that it takes from the rest of the catalog."""
    kinds = {name: dict(kind) for name, kind in kinds.items()}
    awaited = {earlier for kind in kinds.values() for earlier in kind.get("after", [])}
    sharers: dict[str, list[str]] = defaultdict(list)
    for name, kind in kinds.items():
        kind |= {key: top[key] for key in ("namespace", "plain") if top.get(key)}
        kind["language"] = LANGUAGE
        if name in awaited:
            kind["has_dependants"] = True
        for stored, keys in _OF_PREDECESSORS.items():
            if earlier := [e for e in kind.get("after", []) if any(map(kinds[e].get, keys))]:
                kind[stored] = earlier
        limits = {limit: top["limits"][limit] for limit in kind.get("limits", [])}
        if servers := _servers_of(kind, top):
            kind["mcp_servers"] = servers
        if connection := kind.get("connection"):
            kind["connections"] = {connection: top["connections"][connection]}
        if own := _limit_of_server(kind):
            limits |= own
            kind["limits"] = list(limits)
        for limit, terms in limits.items():
            sharers[limit].append(name)
            kind.setdefault("shared_limits", {})[limit] = terms | {"kinds": sharers[limit]}
    return kinds


def _servers_of(kind: dict[str, Any], top: dict[str, Any]) -> Definitions:
    sections = [kind, kind.get("lookup") or {}, *kind.get("facts", {}).values()]
    names = [section["mcp"]["server"] for section in sections if section.get("mcp")]
    return {name: _way_to(top["mcp_servers"][name]) for name in names}


def _way_to(server: dict[str, Any]) -> dict[str, Any]:
    """What only a gateway reads is left out, so that changing it makes no new version of a kind."""
    gateways = ("reads", "offer", "observe", "policy", "connection")
    return {key: value for key, value in server.items() if key not in gateways}


def _limit_of_server(kind: dict[str, Any]) -> Definitions:
    """A local server often rewrites a whole file at each call, and so loses writes that overlap."""
    if not kind.get("mcp"):
        return {}
    server = kind["mcp_servers"][name := kind["mcp"]["server"]]
    most = server.get("concurrency") or (1 if server.get("command") else None)
    each_tenants = {"per": "tenant"} if McpServer.model_validate(server).roots else {}
    return {f"mcp:{name}": {"concurrency": most} | each_tenants} if most else {}


def named_limits(kind: dict[str, Any]) -> list[str]:
    """The limits that a stored kind asked for, without the one that its MCP server brings."""
    return [name for name in kind.get("limits", []) if name not in _limit_of_server(kind)]


def server_definitions(kinds: Definitions, top: dict[str, Any]) -> Definitions:
    definitions = {}
    for name, server in top.get("mcp_servers", {}).items():
        own = {
            n: kind for n, kind in kinds.items() if (kind.get("mcp") or {}).get("server") == name
        }
        shared = {key: server[key] for key in ("policy", "observe") if key in server}
        shared |= {"plain": top["plain"]} if top.get("plain") else {}
        shared |= {"per_tenant": True} if McpServer.model_validate(server).roots else {}
        connections = (each.get("connection") for each in (server, *own.values()))
        if connection := next(filter(None, connections), None):
            shared |= {
                "connection": connection,
                "connections": {connection: top["connections"][connection]},
            }
        if "url" in server or "command" in server:
            slots = server.get("concurrency") or (1 if "command" in server else 10)
            shared |= {"server": _way_to(server), "slots": slots}
        definitions[name] = server | {
            "tools": {n: kind["mcp"]["tool"] for n, kind in own.items()},
            "kind": shared,
            "entries": [n for n in kinds if n.startswith(f"{name}_")],
        }
    return definitions


def webhook_definitions(top: dict[str, Any]) -> Definitions:
    """Each webhook with its connection, which is that of its kinds unless it names one."""
    found = {}
    for name, webhook in top.get("webhooks", {}).items():
        found[name] = dict(webhook)
        if Webhook.model_validate(webhook).is_tenants_own:
            own = (
                webhook.get("connection") or top["kinds"][webhook["rules"][0]["kind"]]["connection"]
            )
            found[name] |= {"connection": own, "connections": {own: top["connections"][own]}}
    return found
