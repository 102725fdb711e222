"""What the processes of test_faults.py run."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx

import oncebox
from oncebox.shared import claims


def deliver(url, provider_url, keys, die=None):
    """`die` is the moment at which this process is killed: before, during or after its call to the provider."""
    claims.LEASE_SECONDS = 1.5

    @oncebox.guard
    def pay(order_id: str):
        if die == "before":
            os.kill(os.getpid(), signal.SIGKILL)
        result = httpx.post(
            provider_url, json={"order_id": order_id}, verify=False, timeout=90
        ).json()
        if die == "after":
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    def handle(key):
        with outbox.tools(key):
            return pay(key)

    outbox = oncebox.Outbox(url)
    with ThreadPoolExecutor(len(keys)) as threads:
        return list(threads.map(handle, keys))
