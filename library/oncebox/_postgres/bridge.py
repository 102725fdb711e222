"""Run synchronous query code from a coroutine, and await from within that code.

Queries are written once, without `async`. SQLAlchemy's greenlet bridge, on which its own asyncio
support rests, lets them run on async connections. This is the only module that imports it.
"""

from sqlalchemy.util import await_only, greenlet_spawn

run_bridged = greenlet_spawn
await_from_bridge = await_only
