"""A support agent, with its tools."""

from datetime import UTC, datetime, timedelta

import helpdesk
from pydantic_ai import Agent

import oncebox
from oncebox import Call

SAFE = {"repeat": "at_most_once", "bound": ["customer_id"]}
SAFE |= {"per_tenant": True, "connection": "helpdesk"}


@oncebox.effect(**SAFE, refused=[helpdesk.Declined])
def refund(call: Call, customer_id: str, charge: str, cents: int, currency: str = "EUR") -> dict:
    """Refund part of a charge."""
    made = helpdesk.refund(call.connection, customer_id, charge, cents, currency)
    if made["pending"]:
        raise oncebox.Accepted(made["id"], reply=made)
    return made


@oncebox.effect(**SAFE, each_call=True, may_differ=["text"])
def reply(call: Call, customer_id: str, text: str) -> dict:
    """Write to the customer."""
    return helpdesk.send(call.connection, customer_id, text)


@oncebox.effect(**SAFE, may_differ=["text"])
def remind(call: Call, customer_id: str, text: str) -> dict:
    return helpdesk.send(call.connection, customer_id, text)


def schedule_reminder(text: str, hours: int) -> str:
    """Write to the customer later, unless the ticket has closed by then."""
    return remind.at(datetime.now(UTC) + timedelta(hours=hours), text)


def handle(outbox, ticket, message, model):
    agent = Agent(model, tools=[refund, reply, schedule_reminder])
    bound, run = {"customer_id": ticket["customer_id"]}, {"conversation": ticket["id"]}
    with outbox.tools(message["id"], bound, run=run, tenant=ticket["shop"]):
        return agent.run_sync(message["text"])


def close(outbox, ticket):
    shop = ticket["shop"]
    reminders = outbox.effects(conversation=ticket["id"], kind="remind", tenant=shop)
    with outbox.engine.begin() as connection:  # Your own write of the ticket belongs in here too.
        return [
            outbox.cancel(connection, "remind", each.event_key, tenant=shop) for each in reminders
        ]
