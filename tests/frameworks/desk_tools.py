"""The functions that every framework runs. Their bodies call the test's provider."""

import os

import httpx

import oncebox


class Declined(Exception):
    pass


def _post(path, **fields):
    reply = httpx.post(os.environ["PROVIDER_URL"] + path, json=fields, verify=False)
    if reply.status_code == 422:
        raise Declined(reply.json()["error"])
    return {"took": fields}


@oncebox.effect(repeat="at_most_once", bound=["customer_id"], refused=[Declined])
def refund(
    customer_id: str, charge: str, cents: int, currency: str = "EUR", *, call: oncebox.Call
) -> dict:
    """Refund part of a charge.

    Args:
        customer_id: Whose charge it is.
        charge: The charge's id.
        cents: How much to give back.
        currency: The charge's currency.
    """
    return _post("/refunds", to=customer_id, charge=charge, cents=cents, currency=currency)


@oncebox.effect(repeat="at_most_once", bound=["customer_id"], each_call=True, may_differ=["text"])
async def reply(customer_id: str, text: str) -> dict:
    """Write to the customer."""
    return _post("/replies", to=customer_id, text=text)
