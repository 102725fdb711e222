"""Ask systems of record, for facts and lookups."""

from functools import partial

from oncebox_core.catalog.model.gate import Source
from oncebox_core.catalog.model.kind import StoredKind
from oncebox_dispatcher.outbound.resources import Resources
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources.base import Asker
from oncebox_dispatcher.sources.connections import Connections
from oncebox_dispatcher.sources.http import HttpAsker
from oncebox_dispatcher.sources.mcp import McpAsker
from oncebox_dispatcher.sources.python import PythonAsker
from oncebox_dispatcher.sources.sql import SqlAsker


def make_asker(name: str, kind: StoredKind, source: Source, resources: Resources) -> Asker:
    asker = (
        McpAsker(name, source, kind.mcp_servers[source.mcp.server], resources)
        if source.mcp
        else plain_asker(name, source, resources)
    )
    asker.fields_read = kind.fields_read_of(source)
    return asker


def plain_asker(name: str, source: Source, resources: Resources) -> Asker:
    """The asker for any source but an MCP server."""
    way = SqlAsker if source.sql else HttpAsker if source.http else PythonAsker
    return way(name, source, resources)


def make_connections(name: str, kind: StoredKind, resources: Resources) -> Connections | None:
    if kind.connection is None:
        return None
    # It gets a pool and threads of its own, so that slow facts cannot hold it up.
    asker = make_asker(f"{name} connection", kind, kind.connections[kind.connection], resources)
    return Connections(
        kind.connection, kind.connections[kind.connection], asker, partial(Secrets.of, kind)
    )
