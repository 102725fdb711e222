"""The parts of a working agent that were not written for Oncebox. They call the test's provider."""

import asyncio
import os

import httpx

PROVIDER = os.environ["PROVIDER_URL"]


def post(path, **fields):
    httpx.post(PROVIDER + path, json=fields, verify=False).raise_for_status()
    return fields


class Shop:
    def __init__(self):
        self.refunded = 0

    def refund(self, order_id: str, cents: int) -> dict:
        """Refund part of an order."""
        self.refunded += cents
        return post("/refunds", order_id=order_id, cents=cents) | {"total": self.refunded}

    async def reply(self, text: str) -> str:
        """Write to the customer."""
        await asyncio.to_thread(post, "/replies", text=text)
        return "Sent."


def stripe_tool(toolkit):
    import stripe

    stripe.api_base = PROVIDER
    return toolkit("sk_test_1", {"actions": {"customers": {"create": True}}}).get_tools()[0]
