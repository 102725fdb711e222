"""`oncebox demo --serve`: leave an approval and a doubt to settle in the console."""

from oncebox import Intent, State
from oncebox_core.operations import credentials
from oncebox_core.store.access.callers import Role
from oncebox_service.demo.replenishment import BUDGET, FORECAST
from oncebox_service.demo.stage import Stage
from oncebox_service.presenting.terminal import say
from oncebox_service.runtime.process import run_parts
from oncebox_service.runtime.settings import Settings
from oncebox_service.server import ApiServer


def serve(stage: Stage, server: ApiServer, settings: Settings) -> None:
    _leave_work(stage)
    roles = [Role.APPROVER, Role.OPERATOR]
    token = stage.outbox.database.run(credentials.create_token, "operations_manager", roles, "demo")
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
