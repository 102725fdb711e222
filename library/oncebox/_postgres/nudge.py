"""Tell dispatchers of new work once the caller's transaction is over.

NOTIFY inside that transaction would make commits queue up across the whole cluster.
A lost nudge costs one poll.
"""

import time

CHANNEL = "oncebox"
STATEMENT = f"NOTIFY {CHANNEL}"
# A nudged dispatcher looks again after this long, so nudges in between add nothing.
QUIET_SECONDS = 0.02
_last_sent = 0.0


def is_due() -> bool:
    """Whether a nudge is worth sending now. A caller who gets True must send one."""
    global _last_sent
    if time.monotonic() - _last_sent < QUIET_SECONDS:
        return False
    _last_sent = time.monotonic()
    return True
