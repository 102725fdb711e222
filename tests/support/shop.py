"""A shop with something in every state, for the console to show."""

from contextlib import suppress
from types import SimpleNamespace

from oncebox import Conflict, Intent
from tests.support.http_provider import answer
from tests.support.kinds import REFERENCE, charge_kind, http_kind, ledger_lookup, purchase_kind

LINE = {"properties": {"count": {"type": "integer"}}, "additionalProperties": True}
LINES = {"type": "array", "items": LINE}
SCHEMA = {
    "type": "object",
    "properties": {
        "supplier": {"type": "string"},
        "quantity": {"type": "integer", "minimum": 1, "description": "In units, not boxes"},
        "deliverBy": {"type": "string", "title": "Needed by"},
        "urgent": {"type": "boolean"},
        "lines": LINES,
        "note": {"type": "string"},
    },
    "additionalProperties": True,
}
ADVICE = [
    {
        "source": "demand_forecast",
        "action": "buy",
        "evidence": "9 days of stock",
        "confidence": 0.86,
    },
    {
        "source": "budget_signal",
        "action": "wait",
        "evidence": {"spent_percent": 82},
        "confidence": 0.64,
    },
]


def open_shop(box, provider):
    box.sql("CREATE TABLE suppliers AS SELECT 'SUP-42' AS id, true AS active, 38.0 AS price")
    spend = "double(payload.quantity) * facts.supplier.price"
    box.apply(
        purchase_order=purchase_kind(
            description="Order stock from a supplier.",
            schema=SCHEMA,
            budgets=[{"name": "purchasing", "limit": 50_000, "period": "30d", "amount": spend}],
        ),
        charge=charge_kind(),
        refund=http_kind(may_correct=True),
        payout=http_kind("at_most_once", REFERENCE, lookup=ledger_lookup(provider)),
        receipt=http_kind(after=["payout"]),
    )


def order(box, key="EVT-9", **fields):
    payload = {"supplier": "SUP-42", "quantity": 500, "deliverBy": "2027-01-15", "urgent": True}
    run = {"id": "run_8f31", "workflow": "replenishment", "cost": 0.04, "recommendations": ADVICE}
    receipt = box.record(
        "purchase_order", key, payload | fields, run=run | {"tools_used": ["forecast"]}
    )
    box.drain()
    return receipt


def doubt(box, provider, key="PAY-1", **fields):
    """The provider answered 503, and has no trace of it."""
    provider.then(answer(503, {"error": fields.get("to", "Try later")}))
    receipt = box.record("payout", key, {"to": "ACC-77", "amount": 120} | fields)
    box.drain()
    return receipt


def fill(box, provider, text="Thank you"):
    """`text` goes wherever a user, an agent or a provider can put words."""
    open_shop(box, provider)
    order(box, "EVT-8", quantity=200)
    approval = order(
        box, note=text, lines=[{"sku": "BOLT-7", "count": 300}, {"sku": text, text: 200}]
    )
    in_doubt = doubt(box, provider, to=text)
    waiting = box.record("receipt", "PAY-1", {"subject": text})
    box.drain()
    provider.then(answer(body={"id": "ch_1", text: text}), answer(402, text.encode()))
    charge = {"customer": "CUST-118", "amount": 1780.5, "note": text}
    run = {
        "id": text,
        "workflow": text,
        "step": text,
        "recommendations": [{"source": text, "evidence": text}],
    }
    done = box.record(key=text, payload=charge, run=run)
    box.drain()
    failed = box.record(key="ORD-2", payload={"customer": "CUST-7", "amount": 99})
    box.drain()
    for change in ({}, {"note": f"Again: {text}"}, {"amount": 1870}):
        with suppress(Conflict):
            box.outbox.commit(Intent("charge", charge | change, text, {"id": "rerun"}))
    box.outbox.note(text, outcome=text[:64], value=300, cost=0.02)
    provider.then(answer(422, {"error": text}))
    for message, cents in (("M-1", 900), ("M-1", 400), ("M-2", 100)):
        box.record("refund", message, {"cents": cents}, run={"conversation": "TICKET-1"})
        box.drain()
    cancelled = box.record(key="ORD-3")
    box.cli("cancel", cancelled.id, "--reason", text)
    box.cli("pause", "charge", "--reason", text)
    box.record(key="ORD-4")
    return SimpleNamespace(
        approval=approval,
        in_doubt=in_doubt,
        waiting=waiting,
        done=done,
        failed=failed,
        cancelled=cancelled,
    )
