"""The campaign's decorated function, and the client that it shares with guards and the MCP server."""

import json
import os
import urllib.error
import urllib.request

import oncebox

DONE = "Carried out."


class Declined(Exception):
    pass


class Busy(Exception):
    pass


def send(kind, event, amount):
    body = json.dumps({"kind": kind, "key": event, "amount": amount}).encode()
    try:
        urllib.request.urlopen(f"{os.environ['PROVIDER_URL']}/act", body, timeout=2).close()
    except urllib.error.HTTPError as error:
        raise (Declined if error.code == 402 else Busy) from None


@oncebox.effect(repeat="at_most_once", refused=[Declined], not_sent=[Busy])
def coupon(event: str, amount: int, wording: str) -> None:
    """Issue a coupon."""
    send("coupon", event, amount)
