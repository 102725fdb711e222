"""What `apply` stores of a catalog: each kind and each MCP server, so that it stands alone."""

from collections import defaultdict
from typing import Any

from oncebox_core.catalog.model.kind import LANGUAGE
from oncebox_core.catalog.model.later import Webhook
from oncebox_core.catalog.model.mcp import McpServer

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
    """`reads` is left out, so that changing it makes no new version of the kind."""
    sections = [kind, kind.get("lookup") or {}, *kind.get("facts", {}).values()]
    names = [section["mcp"]["server"] for section in sections if section.get("mcp")]
    return {
        name: {key: value for key, value in top["mcp_servers"][name].items() if key != "reads"}
        for name in names
    }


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
    calls = {name: kind["mcp"] for name, kind in kinds.items() if kind.get("mcp")}
    return {
        name: server
        | {"tools": {k: call["tool"] for k, call in calls.items() if call["server"] == name}}
        for name, server in top.get("mcp_servers", {}).items()
    }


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
