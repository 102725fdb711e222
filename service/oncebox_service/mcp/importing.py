"""Write a server's entry for a catalog, and compare a catalog with the server's own list of tools."""

import io
import json
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema_rs
from msgspec import Struct
from ruamel.yaml import YAML

from oncebox.errors import InvalidInput, OnceboxError
from oncebox.shared.jsontext import dumps
from oncebox.shared.limits import storable
from oncebox.shared.outcomes import Hold, NotSent
from oncebox.shared.replies import plain
from oncebox.shared.schemas import PayloadSchema, Shape, target_of
from oncebox.shared.secrets import HOLDS_A_SECRET, exists, is_secret, values_in
from oncebox_core.catalog import McpServer, StoredServer, is_keyword, standard_schema, subschemas
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.outbound.mcp_sessions import Tools
from oncebox_dispatcher.secrets import Secrets


class ServerSection:
    """`variables` has the values that were left out, under the names that stand for them."""

    def __init__(self, name: str) -> None:
        self._prefix = re.sub(r"\W", "_", name).upper()
        self.keys: dict[str, Any] = {}
        self.variables: dict[str, str] = {}

    def reach_by_url(self, url: str, headers: list[tuple[str, str]]) -> None:
        if not url.startswith(("http://", "https://", "${")):
            raise InvalidInput(
                "--url must start with http:// or https://. For a program, write -- COMMAND."
            )
        self.keys["url"] = self._written(url, "MCP_URL", is_secret(url))
        for name, value in headers:
            scheme = re.match(r"(?i)(bearer|basic|token) +|", value)[0]  # type: ignore[index]
            written = self._written(value.removeprefix(scheme), "TOKEN" if scheme else name, True)
            self.keys.setdefault("headers", {})[name] = scheme + written

    def reach_by_command(self, command: list[str], variables: list[str]) -> None:
        self.keys["command"] = [
            lead + self._written(value, label, is_hidden)
            for lead, value, label, is_hidden in values_in(command)
        ]
        env = {name: f"${{{name}}}" for name in INHERITED if os.environ.get(name)}
        for variable in variables:
            name, equals, value = variable.partition("=")
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise InvalidInput("--env takes NAME or NAME=VALUE.")
            is_plain = value.startswith(("/", "./")) or _PLAIN_SETTING.fullmatch(value)
            if equals and (_REFERENCE.search(value) or (is_plain and not is_secret(value, name))):
                env[name] = self._written(value, name, is_secret(value))
            else:
                env[name] = f"${{{name}}}"
                self.variables |= {name: value} if equals else {}
        self.keys["env"] = env
        # Dispatchers and gateways may run in other folders than this.
        given = [each.rpartition("=")[2] for each in (*command, *variables)]
        if any(each.startswith(".") or (each[:1] != "/" and exists(each)) for each in given):
            self.keys["cwd"] = str(Path.cwd())

    def _written(self, value: str, label: str, is_hidden: bool) -> str:
        """A value that already has a ${NAME} is left as its user wrote it."""
        if _REFERENCE.search(value):
            rest = _REFERENCE.sub("$", value)
            if HOLDS_A_SECRET.search(re.sub(r"(?i)(bearer|basic|token) +\$", "$", rest)):
                raise InvalidInput(
                    f"The value for {label} has a ${{VARIABLE}}, and also what looks like a "
                    "credential. Make that a variable too."
                )
            return value
        if not (is_hidden or "${" in value or "{{" in value):
            return value
        name = first = f"{self._prefix}_{re.sub(r'[^A-Za-z0-9]+', '_', label).strip('_').upper()}"
        while self.variables.setdefault(name, value) != value:
            name = f"{first}_{len(self.variables)}"
        return f"${{{name}}}"


def write_catalog(name: str, section: ServerSection, errors: str) -> str:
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
    keys = section.keys | {"offer": "all"} | ({} if errors == "unknown" else {"errors": errors})
    parts.append(_yaml({"mcp_servers": {name: keys}}))
    return "".join(parts)


def _yaml(value: dict[str, Any]) -> str:
    writer, text = YAML(), io.StringIO()
    writer.width = 10**6
    writer.indent(mapping=2, sequence=4, offset=2)
    writer.dump(json.loads(dumps(value)), text)  # A copy shares no parts, and so gets no anchors.
    return text.getvalue()


def _comment(text: str) -> str:
    return textwrap.fill(text, 110, initial_indent="# ", subsequent_indent="# ") + "\n"


INHERITED = ("PATH", "HOME")
_REFERENCE = re.compile(r"\$\{[A-Za-z_]\w*\}|\$\{file:[^{}]+\}")
_PLAIN_SETTING = re.compile(r"[0-9]{1,5}|[a-z]{1,20}|[A-Z]{1,20}|True|False")


Schema = dict[str, Any]
_COMPOSED = {"allOf", "anyOf", "oneOf", "$ref", "if", "patternProperties", "unevaluatedProperties"}
_PARTS = {"allOf", "not", "if", "then", "else", "dependentSchemas"}


def catalog_schema(given: Schema) -> Schema:
    root: Schema = standard_schema(plain(given, storable)) | {"type": "object"}
    for _, schema in subschemas(root):
        _modernise(schema)
        for keyword, value in list(schema.items()):
            if not _is_usable(keyword, value, root):
                del schema[keyword]
    # A part of an `allOf` stays open, or it would refuse the fields that the other parts name.
    parts = {
        id(t)
        for at, each in subschemas(root)
        if _is_a_part(at, each, root) and (t := target_of(each, root))
    }
    for place, schema in subschemas(root):
        if not (_is_a_part(place, schema, root) or id(schema) in parts):
            _close(schema, is_root=not place)
    return root


def _modernise(schema: Schema) -> None:
    """Older drafts list a tuple's items under `items`, and mark a field as required on the field."""
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    fields = schema.get("properties")
    for name, field in fields.items() if isinstance(fields, dict) else ():
        if isinstance(field, dict) and field.get("required") is True:
            listed = schema.get("required")
            schema["required"] = list({*(listed if isinstance(listed, list) else ()), name})
            schema["required"].sort()


def _is_usable(keyword: str, value: Any, root: Schema) -> bool:
    if keyword == "$ref":
        return isinstance(value, str) and target_of({keyword: value}, root) is not None
    if keyword in ("$schema", "$id") or not is_keyword(keyword):
        return False
    inner = [place for place, _ in subschemas({keyword: value}) if place]
    if inner:  # Each schema within it is mended in its own turn.
        _blank_what_is_no_schema(value, is_many=len(inner[0]) > 1)
        return True
    try:
        PayloadSchema({keyword: value})
    except (jsonschema_rs.ValidationError, ValueError):
        return False
    return True


def _blank_what_is_no_schema(value: Any, *, is_many: bool) -> None:
    for step, each in (
        () if not is_many else value.items() if isinstance(value, dict) else enumerate(value)
    ):
        if not isinstance(each, dict | bool):
            value[step] = {}


def _is_a_part(place: tuple[Any, ...], schema: Schema, root: Schema) -> bool:
    if "$ref" in schema and "properties" in schema:
        return True
    if len(place) >= 2 and place[-2] in ("anyOf", "oneOf"):
        whole = dict(subschemas(root))[place[:-2]]
        return "properties" in whole or "allOf" in whole
    return bool(_PARTS & {*place[-2:]}) and place[-2:-1] != ("properties",)


def _close(schema: Schema, *, is_root: bool) -> None:
    """Refuse undeclared fields. A nested object that declares none is left open, since it takes any."""
    if schema.keys() & _COMPOSED or not (is_root or schema.get("properties")):
        return
    if schema.setdefault("additionalProperties", False) is False:
        for name in schema.get("required", []):
            schema.setdefault("properties", {}).setdefault(name, {})


_LONGEST_REASON = 800


class Unreachable(OnceboxError):
    """The server did not list its tools."""


class NotSetUp(Unreachable):
    """This process lacks a variable or a file that reaching the server needs."""


def explained(name: str, reason: str, secrets: Secrets) -> str:
    return f"The MCP server {name} cannot be used. {secrets.scrub(reason)[:_LONGEST_REASON]}"


async def list_upstream(
    name: str,
    server: McpServer,
    resources: Resources,
    secrets: Secrets | None = None,
    *,
    or_last: bool = False,
) -> Tools:
    """With `or_last`, a server that cannot be reached is taken to have the tools that it last had."""
    secrets = secrets or Secrets(plain=("PATH", "HOME"))
    try:
        upstream = resources.upstream(server, secrets)
    except Hold as hold:
        raise NotSetUp(explained(name, str(hold), secrets)) from None
    # This waits a little longer than the start may take, since a failed start says more.
    tools = await upstream.list_tools(server.timeout + 5)
    if not isinstance(tools, NotSent):
        return tools
    if or_last and upstream.tools is not None:
        return upstream.tools
    raise Unreachable(explained(name, tools.reason, secrets))


async def list_once(
    name: str, server: McpServer, secrets: Secrets | None = None, database_url: str = ""
) -> Tools:
    resources = Resources(database_url)
    try:
        return await list_upstream(name, server, resources, secrets)
    finally:
        await resources.close()


class Drift(Struct, frozen=True):
    """With `breaks_calls`, effects will be held or refused for it."""

    detail: str
    fix: str
    breaks_calls: bool = False


def drifts(name: str, server: StoredServer, kinds: dict[str, Any], tools: Tools) -> Iterator[Drift]:
    """`kinds` has the stored definitions."""
    again = "Mend the catalog, and apply it."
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
    if server.offer != "all" and (
        new := sorted(tools.keys() - {*server.reads, *server.tools.values()})
    ):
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
    """The schema without its titles and descriptions, which users are free to change."""
    if isinstance(schema, dict):
        return {
            key: _bare(value)
            for key, value in schema.items()
            if key not in ("description", "title") or not isinstance(value, str)
        }
    return list(map(_bare, schema)) if isinstance(schema, list) else schema
