"""What the examples share: the webhook's order, the prompt, and a script for the stand-in models."""

import json

ORDER = {
    "order_id": "ORD-2041",
    "customer_id": "CUST-118",
    "email": "cust-118@example.com",
    "total": "1780 MXN",
}
INSTRUCTIONS = "Charge the customer for the order, then send a short confirmation."
CHARGE = ("charge_customer", {"amount": 1780, "currency": "MXN"})
CONFIRM = ("send_confirmation", {"subject": "Order confirmed", "text": "Thank you for your order."})
# The scripted models call one tool twice, as real ones sometimes do.
SCRIPT = [CHARGE, CHARGE, CONFIRM]


def bound(order):
    """Who pays and who gets the mail is not for the model to say."""
    return {"customer_id": order["customer_id"], "to": order["email"]}


def prompt(order):
    return json.dumps({"total": order["total"]})


def report(decision):
    print(
        "recorded" if decision.created else "already decided", *(r.kind for r in decision.effects)
    )
