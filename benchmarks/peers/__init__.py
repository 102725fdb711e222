"""Each peer can `fill` a database and `work` on it. All use uvloop, and this one aiohttp call."""

import json
from contextlib import asynccontextmanager
from functools import partial

import aiohttp


def payload(number):
    return {"customer_id": f"CUST-{number}", "amount": 1780, "currency": "MXN"}


async def send(session, target, key, body):
    headers = {"Idempotency-Key": str(key), "Content-Type": "application/json"}
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    async with session.post(target, data=data, headers=headers) as reply:
        reply.raise_for_status()
        return await reply.json()


@asynccontextmanager
async def provider(target):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield partial(send, session, target)
