"""A stand-in for a payment and helpdesk SDK. It has no idempotency keys, and keeps its own ledger."""

import hmac
import json
import time
from pathlib import Path

import httpx

LEDGER = Path("ledger.txt")
CURRENCIES = {"ch_1": "USD", "ch_2": "USD"}
BY_BANK_TRANSFER = {"ch_2"}


class Declined(Exception):
    pass


def refund(login, customer_id, charge, cents, currency):
    if currency != CURRENCIES[charge]:
        raise Declined(f"{charge} was paid in {CURRENCIES[charge]}")
    number = _write(login, f"refund to {customer_id}: {cents} {currency} of {charge}")
    return {"id": f"re_{number}", "pending": charge in BY_BANK_TRANSFER}


def announce_transfers(login, webhook_url):
    """Days later, the provider says that each transfer has arrived. It signs as Stripe does."""
    for number, entry in enumerate(entries(), 1):
        if entry.startswith(login["account"]) and entry.split()[-1] in BY_BANK_TRANSFER:
            body, now = (
                json.dumps({"type": "refund.paid", "refund": f"re_{number}"}),
                int(time.time()),
            )
            signature = hmac.digest(
                login["signing"].encode(), f"{now}.{body}".encode(), "sha256"
            ).hex()
            headers = {"Stripe-Signature": f"t={now},v1={signature}"}
            yield httpx.post(webhook_url, content=body, headers=headers).raise_for_status().json()


def send(login, customer_id, text):
    return {"id": f"msg_{_write(login, f'message to {customer_id}: {text}')}"}


def entries():
    return LEDGER.read_text().splitlines() if LEDGER.exists() else []


def _write(login, entry):
    if login["token"] != f"token-of-{login['account']}":
        raise Declined("The token is not this account's")
    with LEDGER.open("a") as ledger:
        print(f"{login['account']}: {entry}", file=ledger)
    return len(entries())
