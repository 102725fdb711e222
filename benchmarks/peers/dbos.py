"""DBOS: a queued async workflow whose one step makes the call. A restart recovers its workflows."""

import asyncio
import subprocess
import sys
from pathlib import Path

from dbos import DBOS, DBOSClient
from sqlalchemy import create_engine

from benchmarks.peers import payload, provider


async def fill(url, count):
    subprocess.run(
        [Path(sys.executable).with_name("dbos"), "migrate", "-s", url],
        check=True,
        capture_output=True,
    )
    await asyncio.to_thread(_enqueue, url, count)


def _enqueue(url, count):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    client = DBOSClient(system_database_url=url)
    with engine.begin() as connection:
        for number in range(count):
            options = {
                "queue_name": "charges",
                "workflow_name": "charge",
                "workflow_id": f"ORD-{number}",
            }
            client.enqueue_in_transaction(connection, options, number, payload(number))
    client.destroy()
    engine.dispose()


async def work(url, target, in_flight, lease):
    config = {"name": "bench", "system_database_url": url, "application_version": "1"}
    DBOS(config=config | {"log_level": "ERROR", "sys_db_pool_size": 20})
    async with provider(target) as call:

        @DBOS.step()
        async def send(key, body):
            return await call(key, body)

        @DBOS.workflow(name="charge")
        async def charge(key, body):
            return await send(key, body)

        DBOS.launch()
        await DBOS.register_queue_async(
            "charges", worker_concurrency=in_flight, polling_interval_sec=0.05
        )
        await asyncio.Event().wait()
