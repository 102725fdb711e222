"""A stand-in for a payment and helpdesk SDK. It has no idempotency keys, and keeps its own ledger."""

from pathlib import Path

LEDGER = Path("ledger.txt")
CURRENCIES = {"ch_1": "USD"}


class Declined(Exception):
    pass


def refund(login, customer_id, charge, cents, currency):
    if currency != CURRENCIES[charge]:
        raise Declined(f"{charge} was paid in {CURRENCIES[charge]}")
    return {"id": f"re_{_write(login, f'refund to {customer_id}: {cents} {currency} of {charge}')}"}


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
