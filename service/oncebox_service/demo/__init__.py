"""`oncebox demo`: worked examples, judged by the providers' own ledgers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any

from sqlalchemy import text

from oncebox import Effect, Intent, Outbox, Receipt, State
from oncebox_core import access, approvals, audit
from oncebox_core.access import Role
from oncebox_core.interventions import Order
from oncebox_service.demo.stage import LedgerLine, Stage, set_stage
from oncebox_service.presenting import print_trace
from oncebox_service.processes import exit_on_sigterm, run_parts
from oncebox_service.server import ApiServer
from oncebox_service.settings import Settings
from oncebox_service.terminal import complain, print_table, say


def run_demo(settings: Settings, *, serve: bool = False) -> bool:
    """Whether every ledger holds exactly what it should."""
    exit_on_sigterm()
    say("The agent here is scripted, so no model or model key is needed. The providers are local")
    say("stand-ins. PostgreSQL, HTTP, SMTP and the dispatcher processes are real.")
    with set_stage(settings.database_url) as stage:
        if serve:
            from oncebox_service.server import ApiServer

            server = ApiServer(stage.url, settings)  # A taken port should fail before the stories.
        print()
        ledgers = triage_an_order(stage)
        print()
        ledgers += replenish_stock(stage)
        is_right = report(ledgers)
        if serve:
            serve_console(stage, server, settings)
    return is_right


def report(ledgers: list[LedgerLine]) -> bool:
    print()
    print_table(
        ("PROVIDER'S OWN LEDGER", "REQUESTS", "ENTRIES", "CONTENT"),
        (
            (line.provider, line.requests or "-", len(line.entries), "; ".join(line.entries))
            for line in ledgers
        ),
    )
    print()
    wrong = [line for line in ledgers if line.entries != line.expected]
    for line in wrong:
        complain(f"Wrong: {line.provider} should hold {'; '.join(line.expected)}.")
    if not wrong:
        say("Everything happened exactly once.")
    return not wrong


def serve_console(stage: Stage, server: ApiServer, settings: Settings) -> None:
    _leave_work(stage)
    roles = [Role.APPROVER, Role.OPERATOR]
    token = stage.outbox.database.run(access.create_token, "operations_manager", roles, "demo")
    print()
    say("A purchase order awaits approval, and an email is in doubt: the mail server kept it, but")
    say(
        f"hung up before saying so. Its log shows the Message-ID {stage.mail.ledger[-1]['Message-ID']}."
    )
    print()
    say(f"Open {server.url}/ and sign in with this token:")
    say(token)
    say("Ctrl-C stops everything, and deletes the database.")
    orders, mails = len(stage.erp.ledger), len(stage.mail.ledger) - 1
    run_parts(
        [server], settings.model_copy(update={"log_level": "error", "database_url": stage.url})
    )
    print()
    say(f"That order reached the ERP {_times(len(stage.erp.ledger) - orders)}.")
    say(f"That email reached the mail server {_times(len(stage.mail.ledger) - mails)}.")


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _leave_work(stage: Stage) -> None:
    outbox = stage.outbox
    order = {"sku": "ABC-123", "quantity": 800, "supplierId": "SUP-42"}
    order |= {"expectedDeliveryDate": "2027-02-01"}
    run = {"id": "run_9c02", "workflow": "inventory-replenishment", "cost": 0.05}
    run |= {"tools_used": ["read_inventory", "forecast"], "recommendations": [FORECAST, BUDGET]}
    purchase = outbox.commit(Intent("create_purchase_order", order, "EVT-10", run))

    stage.mail.hang_up_next = True
    mail = {"to": "cust-204@example.com", "subject": "ORD-2042 is confirmed", "text": "Thank you!"}
    run = {"id": "run_7", "workflow": "order-triage", "cost": 0.01}
    outbox.wait(outbox.commit(Intent("send_confirmation", mail, "ORD-2042", run)), timeout=60)
    stage.until(
        "the gate", lambda: (e := outbox.get(purchase)) and e.state == State.AWAITING_APPROVAL
    )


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


def triage_an_order(stage: Stage) -> list[LedgerLine]:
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


RUN = "run_8f31"
FORECAST = {
    "source": "demand_forecast",
    "action": "buy",
    "evidence": "9 days of stock",
    "confidence": 0.86,
}
BUDGET = {"source": "budget_signal", "action": "wait", "evidence": "82% spent", "confidence": 0.64}
SYSTEMS_OF_RECORD = """
    CREATE TABLE items (sku text, unit_price numeric, days_to_stockout integer);
    CREATE TABLE suppliers (id text, approved boolean);
    INSERT INTO items VALUES ('BOLT-7', 2.50, 5), ('NUT-9', 1.20, 8), ('ABC-123', 38, 9);
    INSERT INTO suppliers VALUES ('SUP-42', true)"""


def replenish_stock(stage: Stage) -> list[LedgerLine]:
    outbox = stage.outbox
    with outbox.engine.begin() as connection:
        connection.exec_driver_sql(SYSTEMS_OF_RECORD)

    def propose(sku: str, quantity: int, supplier: str, *advice: dict[str, object]) -> Receipt:
        order = {"sku": sku, "quantity": quantity, "supplierId": supplier}
        run = {"id": RUN, "workflow": "inventory-replenishment", "step": f"order-{sku}"}
        claims = run | {"tools_used": ["read_inventory", "forecast"], "recommendations": advice}
        payload = order | {"expectedDeliveryDate": "2027-01-15"}
        receipt = outbox.commit(Intent("create_purchase_order", payload, "EVT-9", claims))
        say(f"  The agent proposes {quantity} of {sku} from {supplier}: {receipt.outcome}.")
        return receipt

    def verdict(receipt: Receipt) -> None:
        def judged() -> Effect | None:
            effect = outbox.get(receipt)
            rests = (State.DONE, State.REJECTED, State.AWAITING_APPROVAL)
            return effect if effect and effect.state in rests else None

        effect = stage.until("the gate", judged)
        say(f"    {effect.state}. {effect.reason or ''}".rstrip())

    say(
        f"Inventory replenishment, {RUN}: urgent orders under 10,000 from approved suppliers go ahead."
    )
    verdict(propose("BOLT-7", 200, "SUP-42"))
    verdict(propose("NUT-9", 300, "SUP-99"))
    verdict(propose("NUT-9", 300, "SUP-42"))
    large = propose("ABC-123", 500, "SUP-42", FORECAST, BUDGET)
    verdict(large)
    stage.erp.lose_next_reply = True
    outbox.database.run(
        approvals.approve, large.id, Order("role:operations_manager", "Stock is short")
    )
    say("  The operations manager approves. The ERP takes the order, and its reply is lost.")
    done = outbox.wait(large, timeout=60)
    say(f"    {done.state}, on attempt {done.attempt}, under the same provider key.")
    outbox.note(RUN, cost=0.04, outcome="stockout_avoided")
    stage.drain()
    print()
    print_trace(outbox.database.run(audit.trace, RUN))
    orders = [f"{order['quantity']} {order['sku']}" for order in stage.erp.ledger]
    return [
        LedgerLine(
            "ERP (orders)", stage.erp.requests, orders, ["200 BOLT-7", "300 NUT-9", "500 ABC-123"]
        )
    ]
