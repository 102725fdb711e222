"""Tell dispatchers of new work once the caller's transaction is over.

NOTIFY inside that transaction would make commits queue up across the whole cluster.
A lost nudge costs one poll.
"""

import re
import time
from collections.abc import Collection
from contextlib import closing
from typing import Any

CHANNEL = "oncebox"
# NOTIFY takes no parameters, so kinds are named only if that needs no quoting.
_NAMES = re.compile(r"[A-Za-z0-9_. -]{1,1000}")
# A nudged dispatcher looks again after this long, so nudges in between add nothing.
QUIET_SECONDS = 0.02
_last_sent = 0.0


def statement(kinds: Collection[str]) -> str:
    """A dispatcher claims the kinds that it names at once, without first looking for what is due."""
    names = " ".join(kinds)
    return f"NOTIFY {CHANNEL}, '{names if _NAMES.fullmatch(names) else ''}'"


def send(connection: Any, kinds: Collection[str]) -> None:
    """`connection` is any DB-API connection with no transaction open. Autocommit saves two round trips."""
    global _last_sent
    if time.monotonic() - _last_sent < QUIET_SECONDS:
        return
    _last_sent = time.monotonic()
    was_autocommit, connection.autocommit = connection.autocommit, True
    try:
        with closing(connection.cursor()) as cursor:
            cursor.execute(statement(kinds))
    finally:
        connection.autocommit = was_autocommit
