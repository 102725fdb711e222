"""The model proposes three purchase orders. Rules and a person decide."""

from oncebox import Effect, Intent, Receipt, State
from oncebox_core.operations import approvals, traces
from oncebox_core.operations.orders import Order
from oncebox_service.demo.stage import LedgerLine, Stage
from oncebox_service.presenting.terminal import say
from oncebox_service.presenting.traces import print_trace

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


def play(stage: Stage) -> list[LedgerLine]:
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
    print_trace(outbox.database.run(traces.trace, RUN))
    orders = [f"{order['quantity']} {order['sku']}" for order in stage.erp.ledger]
    return [
        LedgerLine(
            "ERP (orders)", stage.erp.requests, orders, ["200 BOLT-7", "300 NUT-9", "500 ABC-123"]
        )
    ]
