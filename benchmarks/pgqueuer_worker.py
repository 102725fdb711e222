"""PgQueuer at its best: asyncpg, aiohttp, uvloop and 500 calls in flight."""

import sys

import aiohttp
import asyncpg
import uvloop
from pgqueuer import AsyncpgPoolDriver, Queries, QueueManager


async def install(url):
    async with asyncpg.create_pool(url, min_size=1) as pool:
        await Queries(AsyncpgPoolDriver(pool)).install()


async def work(url, target, in_flight):
    async with (
        asyncpg.create_pool(url, min_size=4, max_size=4) as pool,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        manager = QueueManager(Queries(AsyncpgPoolDriver(pool)))

        @manager.entrypoint("charge")
        async def charge(job):
            headers = {"Idempotency-Key": str(job.id), "Content-Type": "application/json"}
            async with session.post(target, data=job.payload, headers=headers) as reply:
                reply.raise_for_status()
                await reply.json()

        await manager.run(batch_size=in_flight // 2, max_concurrent_tasks=in_flight)


if __name__ == "__main__":
    uvloop.run(work(sys.argv[1], sys.argv[2], int(sys.argv[3])))
