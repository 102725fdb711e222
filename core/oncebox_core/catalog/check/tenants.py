"""What `check` demands of connections, and of kinds that have tenants."""

from collections.abc import Iterator, Mapping

from oncebox.errors import suggest
from oncebox_core.catalog.check.gate import source_problems
from oncebox_core.catalog.check.senders import choosers_of_host
from oncebox_core.catalog.check.typecheck import expression_faults
from oncebox_core.catalog.expressions.language import Expression
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.gate import Connection
from oncebox_core.catalog.model.kind import Kind, Outline
from oncebox_core.catalog.model.walking import walk
from oncebox_core.catalog.problems import Place, Problem

_URLS = ("url", "token_url", "database")


def connection_problems(connection: Connection) -> Iterator[Problem]:
    for key in connection.model_fields_set & {"mcp", "many"}:
        yield Problem((key,), "A connection is one row, read by sql, http or python. Remove this.")
    for field in sorted({*connection.plain} & {*connection.secret}):
        yield Problem(("plain",), f"{field} is in `secret` too. Keep one.")
    yield from source_problems(connection)
    for place, found in walk(connection):
        assert isinstance(found, Template)
        available = frozenset({"tenant", "answer"} if place[0] == "result" else {"tenant"})
        for each in found.expressions:
            faults = expression_faults(each, {}, available, condition=False)
            yield from (Problem(place, fault) for fault in faults)
    asked = (
        e
        for at, found in walk(connection)
        if at[0] != "result"
        for e in getattr(found, "expressions", ())
    )
    is_told = connection.python and connection.params is None
    if not (is_told or any("tenant" in each.roots for each in asked)):
        yield Problem((), "Every tenant would get the same account. Ask by {{ tenant }}.")


def tenant_problems(kind: Kind, outline: Outline) -> Iterator[Problem]:
    servers = {
        (*at, "server"): outline.mcp_servers[call.server]
        for at, call in kind.mcp_calls.items()
        if call.server in outline.mcp_servers
    }
    for place, server in servers.items():
        if "connection" in server.roots and not kind.connection:
            yield Problem(place, "This server reads a connection. Give the kind one.")
        elif server.roots and not kind.per_tenant:
            yield Problem(place, "This server reads the tenant. Write `per_tenant: true`.")
    if kind.connection is None:
        return
    if not kind.per_tenant:
        yield Problem(("connection",), "A connection is a tenant's. Write `per_tenant: true`.")
    if kind.connection not in outline.connections:
        advice = suggest(kind.connection, outline.connections)
        yield Problem(
            ("connection",), f"The top-level `connections` has no {kind.connection}. {advice}"
        )
        return
    urls = [(at, found) for at, found in walk(kind) if _is_a_url(at)]
    urls += [
        (at, found) for at, each in servers.items() for own, found in walk(each) if _is_a_url(own)
    ]
    yield from _use_problems(kind.connection, outline.connections[kind.connection], urls)


def _is_a_url(place: Place) -> bool:
    users_own = {"json", "form", "query", "params", "arguments", "columns", "headers", "env"}
    return place[-1] in _URLS and not users_own & {*place}


def _use_problems(
    name: str,
    connection: Connection,
    urls: list[tuple[Place, Template | Expression]],
) -> Iterator[Problem]:
    for place, url in urls:
        if isinstance(url, Template) and any(choosers_of_host(url)) and not connection.hosts:
            yield Problem(
                place, f"{name} chooses this host. List those that it may choose, in its `hosts`."
            )


def mixed_problems(kinds: Mapping[str, Kind]) -> Iterator[Problem]:
    """An effect hands its tenant on to what follows from it, so both must have one, or neither."""
    for name, kind in kinds.items():
        for place, other in kind.linked_kinds.items():
            if other in kinds and kinds[other].per_tenant != kind.per_tenant:
                has, lacks = (name, other) if kind.per_tenant else (other, name)
                fault = f"{has} is per_tenant, and {lacks} is not. Make both so, or neither."
                yield Problem((name, *place), fault)
