"""What `check` demands of senders, MCP servers and functions."""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from oncebox.errors import suggest
from oncebox.shared.secrets import CREDENTIAL_NAME
from oncebox_core.catalog.document import Place, Problem, under
from oncebox_core.catalog.expressions import Expression, Template
from oncebox_core.catalog.kind import SENDERS, Kind
from oncebox_core.catalog.sections import Endpoint, Http, McpServer, Smtp, Source, walk

_CREDENTIAL_HEADER = re.compile(r"authorization|cookie|api-?key|token|secret", re.IGNORECASE)
_MESSAGE_HEADERS = re.compile(
    r"from|to|b?cc|reply-to|subject|date|message-id|mime-version|content-.*", re.IGNORECASE
)


def sender_problems(kind: Kind) -> Iterator[Problem]:
    given = [name for name in SENDERS if getattr(kind, name) is not None]
    if not given:
        yield from _in_place(kind)
    elif kind.observe:
        yield Problem(
            ("observe",), "Only a kind with no sender, which a guard runs, can be observed."
        )
    if len(given) > 1:
        fault = "A kind has at most one of: http, smtp, sql, mcp, python."
        if kind.function:
            fault, given = "Its function is what sends this kind. Remove this.", given[::-1]
        yield Problem(tuple(given[1:2]), fault)
    if kind.http:
        yield from under(_http(kind.http), "http")
    if kind.smtp:
        yield from under(_smtp(kind.smtp), "smtp")
    if kind.sql and kind.sql.key_column in kind.sql.columns:
        yield Problem(
            ("sql", "columns", kind.sql.key_column), "key_column gets the key. Remove it here."
        )


# These say how a dispatcher makes a call, or what it hides from the model.
_ONLY_FOR_SENDERS = """bound may_correct connection replies result accepted timeout retry slots limits
    breaker""".split()  # noqa: SIM905


def _in_place(kind: Kind) -> Iterator[Problem]:
    written = {type(kind).model_fields[name].alias or name for name in kind.model_fields_set}
    keyed = kind.keyed.model_fields_set - {"remembered_for"} if kind.keyed else set()
    for place in (
        *((key,) for key in _ONLY_FOR_SENDERS if key in written),
        *(("repeat", key) for key in keyed),
    ):
        fault = (
            "A kind with no sender is run by its guard, which has no use for this. Remove it, or add one "
            "of: http, smtp, sql, mcp, python."
        )
        yield Problem(place, fault)


def _http(http: Http) -> Iterator[Problem]:
    yield from endpoint_problems(http)
    if http.json_body is not None and http.form is not None:
        yield Problem(("form",), "A request has one body. Keep json or form.")
    yield from fields_problems("form", http.form)


def endpoint_problems(http: Endpoint) -> Iterator[Problem]:
    yield from _url(http.url, ("http", "https"))
    yield from host_problems(("url",), http.url, has_path=True)
    yield from fields_problems("query", http.query)
    yield from _connection(http)
    if http.basic and http.oauth2:
        yield Problem(("oauth2",), "Keep one of basic and oauth2.")
    for name, value in http.headers.items():
        if name.lower() == "host" and value.expressions:
            yield Problem(("headers", name), "A payload never chooses a host. Remove the {{ }}.")
        if _CREDENTIAL_HEADER.search(name) and not (value.references or value.expressions):
            yield stored_credential("headers", name)


def host_problems(place: Place, url: Template, *, has_path: bool = False) -> Iterator[Problem]:
    """With `has_path`, an effect's own values may stand after the host."""
    if any(each.roots != {"connection"} for each in choosers_of_host(url)):
        advice = "Put a / before the first {{." if has_path else "Remove the {{ }}."
        yield Problem(place, f"A payload never chooses a host, and only a connection may. {advice}")
    elif url.given and not has_path:
        yield Problem(place, "A payload never chooses a host. Remove the {{ }}.")


def choosers_of_host(url: Template) -> Iterator[Expression]:
    """The expressions that stand before the URL's path."""
    before = ""
    for part in url.parts:
        if re.match(r"([\w+]+://[^/?#]+|\$(?!://)[^/?#]*)[/?]", before):
            return
        if isinstance(part, Expression):
            yield part
        before += part if isinstance(part, str) else "$"


def _connection(section: Endpoint | Smtp) -> Iterator[Problem]:
    for place, found in walk(section):
        if place[0] in ("basic", "oauth2", "tls", "proxy", "sign") and isinstance(found, Template):
            is_secret = place[0] == "sign" or place[-1] in (
                "password",
                "client_secret",
                "refresh_token",
            )
            if place[-1] == "token_url":
                yield from host_problems(place, found)
            elif found.given or (found.expressions and place[0] in ("tls", "proxy")):
                yield Problem(
                    place, "A payload never chooses a credential or a route. Remove the {{ }}."
                )
            elif is_secret and not (found.references or found.expressions):
                yield stored_credential(*place)
    if section.tls and section.tls.key and not section.tls.cert:
        yield Problem(("tls", "key"), "A key needs its certificate. Add cert.")


def fields_problems(key: str, tree: Any) -> Iterator[Problem]:
    if not (tree is None or isinstance(tree, dict) or getattr(tree, "only", None)):
        yield Problem((key,), 'This must be a mapping, or one expression such as "{{ payload }}".')


def _smtp(smtp: Smtp) -> Iterator[Problem]:
    yield from _url(smtp.url, ("smtp", "smtp+starttls", "smtps", "smtp+insecure"))
    yield from _connection(smtp)
    yield from host_problems(("url",), smtp.url)
    if smtp.ehlo and smtp.ehlo.expressions:
        yield Problem(("ehlo",), "A payload never chooses this. Remove the {{ }}.")
    if smtp.text is None and smtp.html is None:
        yield Problem((), "A message needs text, html or both.")
    if not smtp.to:
        yield Problem(("to",), "Give an address or a list of them.")
    for name in filter(_MESSAGE_HEADERS.fullmatch, smtp.headers):
        yield Problem(("headers", name), "The sender writes this header. Remove it.")


def _url(url: Template, schemes: tuple[str, ...]) -> Iterator[Problem]:
    starts = tuple(f"{scheme}://" for scheme in schemes)
    if not url.source.startswith((*starts, "${", "{{")):
        yield Problem(("url",), f"Start with {' or '.join(starts)}, or with ${{NAME}}.")
    if re.match(r"[\w+]+://[^/@]*:[^/@${]+@", url.source):
        yield stored_credential("url")


def stored_credential(*place: str | int) -> Problem:
    message = "This looks like a credential, and `apply` stores the catalog. Write ${NAME}."
    return Problem(place, message)


_GOES_WITH = {"url": ("headers", "oauth2", "tls", "proxy"), "command": ("env", "cwd")}


def server_problems(server: McpServer) -> Iterator[Problem]:
    ways = sum(each is not None for each in (server.url, server.command))
    if ways > 1 or not (ways or server.offer == "all"):
        yield Problem(
            (),
            "A server needs exactly one of: url, command. With `offer: all`, it may have neither.",
        )
        return
    for way, keys in _GOES_WITH.items():
        for key in server.model_fields_set & {*keys} if getattr(server, way) is None else ():
            yield Problem((key,), f"This goes with {way}. Remove it.")
    if chosen := [
        at
        for at, found in walk(server)
        if isinstance(found, Template)
        and at[0] != "policy"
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
        yield from under(fields_problems("arguments", call.arguments), *place)
        if call.server not in servers:
            fault = (
                f"The top-level `mcp_servers` has no {call.server}. {suggest(call.server, servers)}"
            )
            yield Problem((*place, "server"), fault)
        elif not (servers[call.server].url or servers[call.server].command):
            yield Problem(
                (*place, "server"),
                f"Give {call.server} its url or command, so that dispatchers reach it.",
            )
        elif call is kind.mcp and servers[call.server].offer == "all":
            fault = (
                f"The gateway of {call.server} offers all its tools, and would skip this kind. Put its rules "
                f"under {call.server}_TOOL with no `mcp`, or list the server again under another name."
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


# Refuse a `python:` function that expects the payload's fields, as an existing tool would. Its source is read
# and not imported, since `check` must run without the function's secrets.
def function_problems(kind: Kind, folder: Path) -> Iterator[Problem]:
    fields = set(kind.payload.shape.fields)
    if kind.python:
        given = ("payload", "provider_key")
        yield from _mistaken(("python",), kind.python, given, fields, folder)
    sources: dict[Place, Source | None] = {("facts", n): each for n, each in kind.facts.items()}
    for place, source in (sources | {("lookup",): kind.lookup}).items():
        if source and source.python:
            names = fields if source.params is None else set(source.params)
            yield from _mistaken((*place, "python"), source.python, ("params",), names, folder)


def _mistaken(
    place: Place, target: str, given: tuple[str, ...], fields: set[str], folder: Path
) -> Iterator[Problem]:
    taken = [name for name in _parameters(target, folder) if name in fields - {*given}]
    if taken:
        message = (
            f"{target} takes {', '.join(taken)}, but it is called with ({', '.join(given)}), where "
            f"{given[0]} is a dict of the fields. Wrap it in a function that takes those."
        )
        yield Problem(place, message)


def _parameters(target: str, folder: Path) -> list[str]:
    """Returns none if the function's source cannot be found."""
    module, _, name = target.partition(":")
    stem = module.replace(".", "/")
    for root in (*map(Path, sys.path), Path.cwd(), folder):
        for path in (root / f"{stem}.py", root / stem / "__init__.py"):
            try:
                nodes = ast.walk(ast.parse(path.read_bytes()))
            except (OSError, SyntaxError, ValueError):
                continue
            for node in nodes:
                if (
                    isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                    and node.name == name.rpartition(".")[2]
                ):
                    return [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
            return []
    return []
