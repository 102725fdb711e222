"""An order is handled six times over, through a crash and a failing mail server."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any

from sqlalchemy import text

from oncebox import Outbox, Receipt
from oncebox_service.demo.stage import LedgerLine, Stage
from oncebox_service.presenting.terminal import say

ORDER = "ORD-2041"
CHARGE = ("charge_customer", {"customer_id": "CUST-118", "amount": 1780, "currency": "MXN"})
MAIL = (
    "send_confirmation",
    {"to": "cust-118@example.com", "subject": f"{ORDER} is confirmed", "text": "¡Gracias!"},
)
CRM = ("save_crm_record", {"priority": "normal"})
REWORDED = (
    (CHARGE[0], CHARGE[1] | {"amount": Decimal("1780.00")}),
    (MAIL[0], MAIL[1] | {"subject": "We have your order", "text": "Thank you for your order."}),
    (CRM[0], {"priority": "high"}),
)


def agent(outbox: Outbox, run: str, *calls: tuple[str, dict[str, Any]]) -> list[Receipt]:
    """One run of the scripted agent: its tool calls, in one transaction."""
    with outbox.engine.begin() as connection:
        claims = {"id": run, "workflow": "order-triage", "cost": 0.01}
        return [outbox.record(connection, kind, ORDER, args, run=claims) for kind, args in calls]


def play(stage: Stage) -> list[LedgerLine]:
    outbox = stage.outbox
    with outbox.engine.begin() as connection:
        connection.execute(
            text("CREATE TABLE crm_orders (order_id text PRIMARY KEY, priority text)")
        )

    say(f"Order triage: charge CUST-118 1780 MXN for {ORDER}, confirm by email, save a CRM row.")
    stage.gateway.answering.clear()
    first = stage.start_dispatcher()
    (charge,) = _step("The agent records the charge", agent(outbox, "run_1", CHARGE))
    _step("It calls the same tool again", agent(outbox, "run_1", CHARGE))

    stage.until("the charge to reach the gateway", lambda: stage.gateway.ledger)
    first.kill()
    first.wait()
    stage.gateway.answering.set()
    say(f"  The gateway takes the money. Before it answers: kill -9 of dispatcher {first.pid}.")
    stage.start_dispatcher()
    done = outbox.wait(charge, timeout=60)
    say(f"  Another dispatcher asks again under the same key: {done.state}, {done.result}.")

    _, mail, crm = _step(
        "The workflow retries and finishes", agent(outbox, "run_2", CHARGE, MAIL, CRM)
    )
    sent = outbox.wait(mail, timeout=60)
    say(f"  The mail server answers 451 once. The mail alone is retried: {sent.state}.")
    outbox.wait(crm, timeout=60)

    _step("The webhook is redelivered", agent(outbox, "run_3", CHARGE, MAIL, CRM))
    with ThreadPoolExecutor() as pool:
        clicks = [pool.submit(agent, outbox, run, CHARGE, MAIL, CRM) for run in ("run_4", "run_5")]
    _step("A double click starts two runs at once", [r for click in clicks for r in click.result()])
    _step("A rerun says 1780.00, rewords the mail, picks high", agent(outbox, "run_6", *REWORDED))
    return _ledgers(stage)


def _step(story: str, receipts: list[Receipt]) -> list[Receipt]:
    outcomes = Counter(receipt.outcome for receipt in receipts)
    say(f"  {story}: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.items())}.")
    return receipts


def _ledgers(stage: Stage) -> list[LedgerLine]:
    stage.drain()
    with stage.outbox.engine.connect() as connection:
        rows = connection.execute(text("SELECT order_id, priority FROM crm_orders")).all()
    charges = [f"{c['customer_id']} {c['amount']} {c['currency']}" for c in stage.gateway.ledger]
    mails = [f"{mail['To']}: {mail['Subject']}" for mail in stage.mail.ledger]
    return [
        LedgerLine("Gateway (charges)", stage.gateway.requests, charges, ["CUST-118 1780 MXN"]),
        LedgerLine(
            "Mail server (emails)",
            stage.mail.requests,
            mails,
            [f"cust-118@example.com: {ORDER} is confirmed"],
        ),
        LedgerLine("CRM (rows)", None, [" ".join(row) for row in rows], [f"{ORDER} normal"]),
    ]
