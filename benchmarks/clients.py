"""The CPU that each HTTP client spends on one request. It is why requests do not go through httpx."""

import asyncio
import time

import httpx
import uvloop

from benchmarks.rig import spread
from oncebox_dispatcher.outbound import http
from oncebox_dispatcher.outbound.requests import Request

AT_ONCE, EACH = 100, 10
BODY = b'{"customer_id": "CUST-1", "amount": 1780, "currency": "MXN"}'


async def microseconds(send):
    async def caller():
        for _ in range(EACH):
            assert await send() == 200

    began = time.process_time()
    await asyncio.gather(*(caller() for _ in range(AT_ONCE)))
    return (time.process_time() - began) / (AT_ONCE * EACH) * 1e6


async def one_round(url):
    """httpx is tried with and without its pool, since the pool's cost grows with the calls in flight."""
    client = http.open_client(30, http.Route(has_tls=False), fresh=False)

    async def ours():
        return (await http.exchange(Request("POST", url, {}, BODY), 30, client)).status

    found = {"pyreqwest": await microseconds(ours)}
    for name, kept in (("httpx, pooled", AT_ONCE), ("httpx, a connection each", 0)):
        limits = httpx.Limits(max_connections=AT_ONCE, max_keepalive_connections=kept)
        async with httpx.AsyncClient(limits=limits, trust_env=False, timeout=60) as other:

            async def theirs(other=other):
                return (await other.post(url, content=BODY)).status_code

            found[name] = await microseconds(theirs)
    await client.close()
    return found


def run(rig, repeats, count):
    rounds = [uvloop.run(one_round(f"{rig.provider_url}/instant")) for _ in range(repeats)]
    print(f"CPU for one request, {AT_ONCE} at a time")
    for name in rounds[0]:
        print(f"  {name}: {spread([each[name] for each in rounds])} µs")
