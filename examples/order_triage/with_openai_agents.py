"""Order triage with the OpenAI Agents SDK."""

import shop
from agents import Agent, Runner, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

import oncebox


def triage(outbox, order, model):
    plan = outbox.plan(order["order_id"], shop.bound(order), name="order-triage")
    agent = Agent("Triage", instructions=shop.INSTRUCTIONS, model=model, tools=plan.openai_agents())
    Runner.run_sync(agent, shop.prompt(order))
    with outbox.engine.begin() as connection:  # Your own writes belong in here too.
        return plan.record(connection)


def scripted_model(calls):
    """Stands in for a real model, so that this needs no key."""
    set_tracing_disabled(True)  # It would upload traces to OpenAI.
    turns = [
        [function_call(name, arguments, call_id=f"call_{number}")]
        for number, (name, arguments) in enumerate(calls)
    ]
    return ScriptedModel([*turns, [assistant_message("Done.")]])


if __name__ == "__main__":
    shop.report(triage(oncebox.Outbox(), shop.ORDER, scripted_model(shop.SCRIPT)))
