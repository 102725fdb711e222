"""Hear the nudges that callers send after they commit."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import psycopg

from oncebox._postgres.database import parse_url
from oncebox._postgres.nudge import CHANNEL
from oncebox_dispatcher.telemetry.logs import log

_RECONNECT_SECONDS = 1


async def listen(database_url: str, nudged: Callable[[], None]) -> None:
    conninfo = parse_url(database_url).set(drivername="postgresql")
    while True:
        with suppress(psycopg.Error):  # Polling carries on, and reports the outage.
            async with await psycopg.AsyncConnection.connect(
                conninfo.render_as_string(hide_password=False), autocommit=True
            ) as connection:
                backend = await (await connection.execute("SELECT pg_backend_pid()")).fetchone()
                # A pooler makes up the process id, and would hand our nudges to its other clients.
                if backend != (connection.info.backend_pid,):
                    log.info("behind a connection pooler, so polling only")
                    return
                await connection.execute(f"LISTEN {CHANNEL}")
                async for _ in connection.notifies():
                    nudged()
        await asyncio.sleep(_RECONNECT_SECONDS)
