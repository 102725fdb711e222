"""Hear the nudges that callers send after they commit."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import psycopg

from oncebox._postgres import deadlines
from oncebox._postgres.database import connection_arguments
from oncebox._postgres.nudge import CHANNEL
from oncebox_dispatcher.telemetry.logs import log

_RECONNECT_SECONDS = 1


async def listen(database_url: str, nudged: Callable[[], None]) -> None:
    arguments = connection_arguments(database_url)
    while True:
        with suppress(psycopg.Error):  # Polling carries on, and reports the outage.
            async with await deadlines.AsyncConnection.connect(
                **arguments, autocommit=True
            ) as connection:
                backend = await (await connection.execute("SELECT pg_backend_pid()")).fetchone()
                # A pooler makes up the process id, and would hand our nudges to its other clients.
                if backend != (connection.info.backend_pid,):
                    log.info("behind a connection pooler, so polling only")
                    return
                await connection.execute(f"LISTEN {CHANNEL}")
                # Silence is normal from here on. Should the server freeze, polling reports that.
                connection.patience_seconds = None
                async for _ in connection.notifies():
                    nudged()
        await asyncio.sleep(_RECONNECT_SECONDS)
