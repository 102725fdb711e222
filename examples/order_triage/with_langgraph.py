"""Order triage with LangChain's agent, which runs on LangGraph."""

import shop
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

import oncebox


def triage(outbox, order, model):
    plan = outbox.plan(order["order_id"], shop.bound(order), name="order-triage")
    agent = create_agent(model, plan.langchain(), system_prompt=shop.INSTRUCTIONS)
    agent.invoke({"messages": [("user", shop.prompt(order))]})
    with outbox.engine.begin() as connection:  # Your own writes belong in here too.
        return plan.record(connection)


class _ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def scripted_model(calls):
    """Stands in for a real model, so that this needs no key."""
    turns = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": f"call_{number}"}])
        for number, (name, arguments) in enumerate(calls)
    ]
    return _ScriptedModel(messages=iter([*turns, "Done."]))


if __name__ == "__main__":
    shop.report(triage(oncebox.Outbox(), shop.ORDER, scripted_model(shop.SCRIPT)))
