"""Run a catalog's own SQL, read-only."""

from contextlib import nullcontext
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

import psycopg
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb, set_json_loads

from oncebox._jsontext import dumps, fits_exactly, loads
from oncebox._postgres.bridge import await_from_bridge
from oncebox._postgres.drivers import AlchemyTransaction
from oncebox._postgres.transactions import Transaction
from oncebox_core.catalog.check.gate import SQL_PARAMETER
from oncebox_core.catalog.model.gate import Source

MAX_ROWS = 1000


def prepare(tx: Transaction, source: Source) -> str:
    """Make the transaction read-only and bounded, and return the query for `rows`."""
    tx.allow(source.timeout + 1)
    tx.values(
        "SELECT set_config('transaction_read_only', 'on', true), "
        "set_config('statement_timeout', :ms, true)",
        ms=str(max(1, int(min(source.timeout, 86400) * 1000))),
    )
    query = SQL_PARAMETER.sub(
        lambda found: f"%({found[1]})s" if found[1] else found[0],
        (source.sql or "").strip().rstrip(";").replace("%", "%%"),
    )
    # As a subquery it can be one statement only, which cannot end the read-only transaction.
    return f"SELECT * FROM (\n{query}\n) found LIMIT {MAX_ROWS + 1 if source.many else 2}"


def rows(
    tx: Transaction, query: str, questions: list[dict[str, Any]], *, prepared: bool
) -> list[list[Any]]:
    """The rows for each set of parameters, all in one trip.

    This is for async engines. It goes to the driver, since it needs whole rows.
    """
    assert isinstance(tx, AlchemyTransaction)
    bound = [{name: _parameter(value) for name, value in each.items()} for each in questions]
    with tx.preparing() if prepared else nullcontext():
        return await_from_bridge(_fetch(tx.connection.connection.driver_connection, query, bound))


async def _fetch(connection: Any, query: str, bound: list[dict[str, Any]]) -> list[list[Any]]:
    async with psycopg.AsyncCursor(connection, row_factory=dict_row) as cursor:
        set_json_loads(loads, cursor)  # The default would round long numbers in a json column.
        if bound[1:]:
            await cursor.executemany(query, bound, returning=True)
        else:
            await cursor.execute(query, bound[0])
        found = [_for_rules(await cursor.fetchall())]
        while cursor.nextset():
            found.append(_for_rules(await cursor.fetchall()))
        return found


def _parameter(value: Any) -> Any:
    if isinstance(value, list) and {type(item) for item in value} == {int, Decimal}:
        return list(map(Decimal, value))
    return Jsonb(value, dumps) if isinstance(value, dict) else value


def _for_rules(value: Any) -> Any:
    """`numeric` is always a double, whether or not it has a fraction, unless that would round it."""
    if isinstance(value, list):
        return [_for_rules(item) for item in value]
    if isinstance(value, dict):
        return {name: _for_rules(item) for name, item in value.items()}
    if isinstance(value, Decimal):
        return float(value) if not value.is_finite() or fits_exactly(value) else value
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, date | time) else value
