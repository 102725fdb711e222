"""LangChain's agent, which runs on LangGraph."""

import asyncio

from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool


class Model(GenericFakeChatModel):
    shown: list = []

    def bind_tools(self, tools, **options):
        self.shown = list(map(convert_to_openai_tool, tools))
        return self


def scripted(turns):
    calls = [
        [{"name": name, "args": given, "id": f"{n}{name}"} for name, given in turn]
        for n, turn in enumerate(turns)
    ]
    return Model(messages=iter([*(AIMessage("", tool_calls=each) for each in calls), "Done."]))


def heard(state):
    return [each.content for each in state["messages"] if each.type == "tool"]


def run(tools, turns):
    """A graph that is invoked in the sync way refuses any async tool, so these get a loop each."""
    model = scripted(turns)
    agent = create_agent(model, [both_ways(each) for each in tools])
    return heard(agent.invoke({"messages": ["Go"]})), model.shown


def both_ways(function):
    made = tool(function)
    made.func = made.func or (lambda **given: asyncio.run(function(**given)))
    return made


async def run_async(tools, turns):
    model = scripted(turns)
    return heard(await create_agent(model, tools).ainvoke({"messages": ["Go"]})), model.shown
