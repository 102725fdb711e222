"""A stand-in for a payment and helpdesk SDK. It has no idempotency keys, and keeps its own ledger."""

from pathlib import Path

LEDGER = Path("ledger.txt")
CURRENCIES = {"ch_1": "USD"}


class Declined(Exception):
    pass


def refund(customer_id, charge, cents, currency):
    if currency != CURRENCIES[charge]:
        raise Declined(f"{charge} was paid in {CURRENCIES[charge]}")
    return {"id": f"re_{_write(f'refund to {customer_id}: {cents} {currency} of {charge}')}"}


def send(customer_id, text):
    return {"id": f"msg_{_write(f'message to {customer_id}: {text}')}"}


def entries():
    return LEDGER.read_text().splitlines() if LEDGER.exists() else []


def _write(entry):
    with LEDGER.open("a") as ledger:
        print(entry, file=ledger)
    return len(entries())
