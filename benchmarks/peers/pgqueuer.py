"""PgQueuer on asyncpg."""

import json
from datetime import timedelta

import asyncpg
from pgqueuer import AsyncpgPoolDriver, Queries, QueueManager

from benchmarks.peers import payload, provider


async def fill(url, count):
    async with asyncpg.create_pool(url, min_size=1) as pool:
        queries = Queries(AsyncpgPoolDriver(pool))
        await queries.install()
        if count:
            bodies = [json.dumps(payload(number)).encode() for number in range(count)]
            await queries.enqueue(["charge"] * count, bodies, [0] * count)


async def work(url, target, in_flight, lease):
    async with asyncpg.create_pool(url, min_size=4, max_size=4) as pool, provider(target) as call:
        manager = QueueManager(Queries(AsyncpgPoolDriver(pool)))

        @manager.entrypoint("charge")
        async def charge(job):
            await call(job.id, job.payload)

        patience = timedelta(seconds=lease)
        await manager.run(
            batch_size=in_flight // 2,
            max_concurrent_tasks=in_flight,
            heartbeat_timeout=patience,
            dequeue_timeout=patience,
        )
