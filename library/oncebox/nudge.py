"""Tell dispatchers of new work once the caller's transaction is over.

NOTIFY inside that transaction would make commits queue up across the whole cluster. So the
connection is marked, and sends it on its way back to the pool. A lost nudge costs one poll.
"""

import time
from contextlib import suppress
from typing import Any

from sqlalchemy import event
from sqlalchemy.pool import ConnectionPoolEntry

from oncebox.store.db import AlchemyDb, Db, is_idle

CHANNEL = "oncebox"
# A nudged dispatcher polls quickly for longer than this, so nudges in between add nothing.
QUIET_SECONDS = 0.02
_MARK = "oncebox.nudge"
_last_sent = 0.0


def nudge_after(db: Db) -> None:
    if not isinstance(db, AlchemyDb):
        return
    pool = db.connection.engine.pool
    if not event.contains(pool, "checkin", _send):
        event.listen(pool, "checkin", _send)
    db.connection.info[_MARK] = True


def _send(connection: Any, entry: ConnectionPoolEntry) -> None:
    global _last_sent
    if not entry.info.pop(_MARK, False) or connection is None:
        return
    if time.monotonic() - _last_sent < QUIET_SECONDS or not is_idle(entry.driver_connection):
        return
    _last_sent = time.monotonic()
    # The caller's work is committed. Nothing that goes wrong here may look as if it were not.
    try:
        cursor = connection.cursor()
        cursor.execute(f"NOTIFY {CHANNEL}")
        cursor.close()
        connection.commit()
    except Exception as error:
        with suppress(Exception):
            entry.invalidate(error, soft=True)
