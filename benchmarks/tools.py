"""The functions that `call`, `function` and `tenants` measure."""

import os
import time
from functools import cache

import aiohttp

import oncebox
from benchmarks.peers import send


@oncebox.effect(repeat="at_most_once")
def charge(amount: int) -> dict:
    return {"amount": amount}


@oncebox.effect(repeat="at_most_once")
async def charge_async(amount: int) -> dict:
    return {"amount": amount}


@cache
def _session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


@oncebox.effect(repeat="at_most_once", slots=500)
async def pay(call: oncebox.Call, customer_id: str, amount: int, currency: str) -> dict:
    body = {"customer_id": customer_id, "amount": amount, "currency": currency}
    return await send(_session(), os.environ["PROVIDER_URL"], call.provider_key, body)


def hang_for_others(payload, key, tenant):
    time.sleep(0 if tenant == "quiet" else 3600)
    return {}
