"""What `check` demands of MCP servers, and of the calls that kinds make to them."""

from collections.abc import Iterator, Mapping

from oncebox._secrets import CREDENTIAL_NAME
from oncebox.errors import suggest
from oncebox_core.catalog.check.senders import endpoint_problems, fields_problems, stored_credential
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.catalog.model.mcp import McpServer
from oncebox_core.catalog.model.walking import walk
from oncebox_core.catalog.problems import Problem

_GOES_WITH = {"url": ("headers", "oauth2", "tls", "proxy"), "command": ("env", "cwd")}


def server_problems(server: McpServer) -> Iterator[Problem]:
    if (server.url is None) == (server.command is None):
        yield Problem((), "A server needs exactly one of: url, command.")
        return
    for way, keys in _GOES_WITH.items():
        for key in server.model_fields_set & {*keys} if getattr(server, way) is None else ():
            yield Problem((key,), f"This goes with {way}. Remove it.")
    if chosen := [
        at
        for at, found in walk(server)
        if isinstance(found, Template)
        and (found.given or (found.expressions and at == ("command", 0)))
    ]:
        yield Problem(
            chosen[0],
            "Calls share a server, so no payload chooses this. Remove the {{ }}.",
        )
    elif server.endpoint:
        yield from endpoint_problems(server.endpoint)
    for name, value in server.env.items():
        if CREDENTIAL_NAME.search(name) and not (value.references or value.expressions):
            yield stored_credential("env", name)


def call_problems(kind: Kind, servers: Mapping[str, McpServer]) -> Iterator[Problem]:
    for place, call in kind.mcp_calls.items():
        yield from (each.under(*place) for each in fields_problems("arguments", call.arguments))
        if call.server not in servers:
            fault = (
                f"The top-level `mcp_servers` has no {call.server}. {suggest(call.server, servers)}"
            )
            yield Problem((*place, "server"), fault)
        elif call is kind.mcp and call.tool in servers[call.server].reads:
            fault = f"The `reads` of {call.server} have this tool too, and skip the gate. Keep one."
            yield Problem((*place, "tool"), fault)
        elif call is not kind.mcp and call.tool not in servers[call.server].reads:
            fault = f"It must only read. If it does, add it to the `reads` of {call.server}."
            yield Problem((*place, "tool"), fault)
    if kind.lookup and kind.lookup.mcp and kind.lookup.found is None:
        fault = (
            'A tool may answer "nothing found" in words. Add `found`, to say what shows the effect.'
        )
        yield Problem(("lookup",), fault)
    if kind.mcp and kind.keyed and (kind.keyed.key_header or not kind.keyed.key_field):
        fault = (
            "MCP has no idempotency key. Write at_most_once, or name the tool's own in key_field."
        )
        yield Problem(("repeat",), fault)
