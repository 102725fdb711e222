"""The stored MCP servers, and what a gateway asks of the database."""

from dataclasses import dataclass
from typing import Any

from oncebox._jsontext import dumps, loads
from oncebox._postgres.transactions import Transaction, decode


def read_all(tx: Transaction) -> dict[str, dict[str, Any]]:
    sql = "SELECT coalesce(json_object_agg(name, definition), '{}')::text FROM oncebox.mcp_server"
    return dict(loads(tx.value(sql)))


def replace_all(tx: Transaction, servers: dict[str, dict[str, Any]]) -> None:
    tx.values("DELETE FROM oncebox.mcp_server")
    sql = "INSERT INTO oncebox.mcp_server SELECT * FROM json_each(CAST(:servers AS json))"
    tx.values(sql, servers=dumps(servers))


@dataclass(frozen=True, slots=True)
class ServedKind:
    name: str
    version: int
    tool: str


@dataclass(frozen=True, slots=True)
class Served:
    server: dict[str, Any]
    kinds: list[ServedKind]


def served(tx: Transaction, name: str) -> Served | None:
    """A server, with those of its kinds that the connection's role may record."""
    found = tx.value("SELECT oncebox.gateway_for(:name)", name=name)
    return decode(Served, found) if found else None


def window_key(
    tx: Transaction,
    kind: str,
    payload: Any,
    caller: str,
    seconds: float,
    actor: str | None,
    tenant: str | None,
) -> str:
    key: str = tx.value(
        "SELECT oncebox.window_key(:kind, CAST(:payload AS jsonb), :caller, :seconds, :actor, :tenant)",
        tenant=tenant,
        kind=kind,
        payload=dumps(payload),
        caller=caller,
        seconds=seconds,
        actor=actor,
    )
    return key
