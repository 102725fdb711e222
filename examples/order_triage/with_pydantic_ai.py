"""Order triage with Pydantic AI."""

import shop
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import oncebox


def triage(outbox, order, model):
    plan = outbox.plan(order["order_id"], shop.bound(order), name="order-triage")
    agent = Agent(model, tools=plan.pydantic_ai(), instructions=shop.INSTRUCTIONS)
    agent.run_sync(shop.prompt(order))
    with outbox.engine.begin() as connection:  # Your own writes belong in here too.
        return plan.record(connection)


def scripted_model(calls):
    """Stands in for a real model, so that this needs no key."""
    turns = iter([*(ToolCallPart(name, arguments) for name, arguments in calls), TextPart("Done.")])
    return FunctionModel(lambda messages, info: ModelResponse(parts=[next(turns)]))


if __name__ == "__main__":
    shop.report(triage(oncebox.Outbox(), shop.ORDER, scripted_model(shop.SCRIPT)))
