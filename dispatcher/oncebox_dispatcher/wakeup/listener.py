"""Hear the nudges that callers send after they commit."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import psycopg

from oncebox._postgres import deadlines
from oncebox._postgres.database import connection_arguments, is_direct
from oncebox._postgres.nudge import CHANNEL
from oncebox_dispatcher.telemetry.logs import log

_RECONNECT_SECONDS = 1


async def listen(database_url: str, nudged: Callable[[list[str]], None]) -> None:
    """`nudged` gets the kinds that each nudge names, which may be none."""
    arguments = connection_arguments(database_url)
    while True:
        with suppress(psycopg.Error):  # Polling carries on, and reports the outage.
            async with await deadlines.AsyncConnection.connect(
                **arguments, autocommit=True
            ) as connection:
                if not await is_direct(connection):  # It would hand our nudges to other clients.
                    log.info("behind a connection pooler, so polling only")
                    return
                await connection.execute(f"LISTEN {CHANNEL}")
                # Silence is normal from here on. Should the server freeze, polling reports that.
                connection.patience_seconds = None
                async for nudge in connection.notifies():
                    nudged(nudge.payload.split())
        await asyncio.sleep(_RECONNECT_SECONDS)
