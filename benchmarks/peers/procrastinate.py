"""Procrastinate on its async psycopg pool. It retries stalled jobs only if told to, as here."""

import asyncio

import procrastinate

from benchmarks.peers import payload, provider


def _app(url):
    return procrastinate.App(
        connector=procrastinate.PsycopgConnector(conninfo=url, min_size=8, max_size=8)
    )


async def fill(url, count):
    async with _app(url).open_async() as app:
        await app.schema_manager.apply_schema_async()
        jobs = [{"key": number, "body": payload(number)} for number in range(count)]
        await app.configure_task("charge").batch_defer_async(*jobs)


async def work(url, target, in_flight, lease):
    async with _app(url).open_async() as app, provider(target) as call:

        @app.task(name="charge")
        async def charge(key, body):
            await call(key, body)

        async def retry_stalled():
            while True:
                for job in await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=lease):
                    await app.job_manager.retry_job(job)
                await asyncio.sleep(lease / 3)

        retrying = asyncio.create_task(retry_stalled())
        await app.run_worker_async(
            concurrency=in_flight, update_heartbeat_interval=lease / 3, fetch_job_polling_interval=1
        )
        retrying.cancel()
