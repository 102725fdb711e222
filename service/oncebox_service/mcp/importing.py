"""Write a catalog from a server's own list of tools."""

import io
import json
import re
import textwrap
from collections.abc import Callable
from itertools import chain, count
from typing import Any

from mcp import types
from ruamel.yaml import YAML

from oncebox._jsontext import dumps
from oncebox_dispatcher.outbound.mcp.upstream import Tools
from oncebox_dispatcher.outbound.replies import plain
from oncebox_service.mcp.foreign_schemas import catalog_schema
from oncebox_service.mcp.server_sections import INHERITED, ServerSection

_ERRORS = {
    "unknown": "A tool's error does not say whether it wrote first, so each one leaves its effect in doubt, "
    "for a lookup or a person. If this server's errors are all plain refusals, write `refused`. The "
    "model may then correct its call, but a tool that fails after writing would write twice. A kind's "
    "`mcp.replies` can tell the two apart.",
    "refused": "Each error of a tool is taken to mean that nothing was written, so the model may correct "
    "its call. A tool that fails after writing would then write twice. With `unknown`, such effects "
    "are left in doubt instead. A kind's `mcp.replies` can tell the two apart.",
}
_READS = "The server marks these as read-only. They pass through with no gate, so check that it is right."
_IDEMPOTENT = (
    "The server claims that a repeat changes nothing. If you have checked that, write `upsert`."
)


def write_catalog(
    name: str, section: ServerSection, errors: str, tools: Tools, scrub: Callable[[str], str]
) -> str:
    reads = [n for n, tool in tools.items() if tool.annotations and tool.annotations.read_only_hint]
    parts = []
    if section.variables:
        names = ", ".join(section.variables)
        parts.append(
            _comment(
                f"What looked like credentials was left out. Where dispatchers and gateways run, set {names}."
            )
        )
    if inherited := [each for each in INHERITED if each in section.keys.get("env", {})]:
        parts.append(_yaml({"plain": inherited}))
    parts += [
        _comment("The server fills in its own defaults."),
        _yaml({"fill_defaults": False}),
        _yaml({"mcp_servers": {name: section.keys}}),
        _comment(_ERRORS[errors], 4),
        _yaml({"errors": errors}, 4),
        _comment(_READS, 4) if reads else "",
        _yaml({"reads": reads}, 4),
    ]
    writes = [tool for each, tool in tools.items() if each not in reads]
    parts.append("kinds:\n" if writes else "kinds: {}\n")
    for kind, tool in _kind_names(writes).items():
        parts.append(_yaml({kind: _kind(name, tool, scrub)}, 2))
        if tool.annotations and tool.annotations.idempotent_hint:
            parts.append(_comment(_IDEMPOTENT, 4))
        parts.append(_yaml({"repeat": "at_most_once", "several": 10, "may_correct": True}, 4))
    return "".join(parts)


def _kind(server: str, tool: types.Tool, scrub: Callable[[str], str]) -> dict[str, Any]:
    """A server may quote its credential in what it says of a tool."""
    described = {"description": scrub(tool.description)} if tool.description else {}
    call = {"server": server, "tool": tool.name}
    return described | {"mcp": call, "schema": catalog_schema(plain(tool.input_schema, scrub))}


def _kind_names(tools: list[types.Tool]) -> dict[str, types.Tool]:
    """A tool whose name is legal keeps it, so those are named first."""
    named: dict[str, types.Tool] = {}
    for tool in sorted(tools, key=lambda tool: _legal(tool.name) != tool.name):
        first = _legal(tool.name)
        names = chain([first], (f"{first[:58]}_{number}" for number in count(2)))
        named[next(name for name in names if name not in named)] = tool
    return named


def _legal(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    is_fit = re.match(r"(?!oncebox_)[A-Za-z]", name)
    return (name if is_fit else f"tool_{name}")[:64]


def _yaml(value: dict[str, Any], indent: int = 0) -> str:
    writer, text = YAML(), io.StringIO()
    writer.width = 10**6
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(json.loads(dumps(value)), text)  # A copy shares no parts, and so gets no anchors.
    return "".join(" " * indent + line + "\n" for line in text.getvalue().rstrip("\n").split("\n"))


def _comment(text: str, indent: int = 0) -> str:
    opening = " " * indent + "# "
    return textwrap.fill(text, 110, initial_indent=opening, subsequent_indent=opening) + "\n"
