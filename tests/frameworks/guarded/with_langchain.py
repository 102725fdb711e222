import operator
from pathlib import Path
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command, interrupt
from stripe_agent_toolkit.langchain.toolkit import StripeAgentToolkit

import oncebox
from tests.frameworks.guarded.shop import Shop, post, stripe_tool
from tests.frameworks.with_langchain import scripted


class State(AgentState):
    notes: Annotated[list, operator.add]


def note(text: str, runtime: ToolRuntime) -> Command:
    """Keep a note."""
    said = ToolMessage("Noted.", tool_call_id=runtime.tool_call_id)
    return Command(update={"notes": [post("/notes", text=text)["text"]], "messages": [said]})


def read_notes(runtime: ToolRuntime) -> str:
    """Read the notes."""
    return f"Notes: {runtime.state.get('notes', [])}"


def close_account(account_id: str) -> dict:
    """Close an account, once a person agrees."""
    interrupt("Really?")
    return post("/closures", account_id=account_id)


def build(model, tools, guard, checkpoints):
    middleware = [guard] if guard else []
    return create_agent(
        model, tools, middleware=middleware, state_schema=State, checkpointer=checkpoints
    )


async def run(turns, guard, thread=None, resume=False, build=build):
    model, shop = scripted(turns), Shop()
    tools = [note, read_notes, close_account, shop.refund, shop.reply]
    path = str(Path.home() / thread) if thread else ":memory:"
    async with AsyncSqliteSaver.from_conn_string(path) as checkpoints:
        guard = guard and oncebox.langchain.Guard(**guard)
        agent = build(model, [*tools, stripe_tool(StripeAgentToolkit)], guard, checkpoints)
        given = Command(resume=True) if resume else {"messages": ["Go"]}
        state = await agent.ainvoke(given, {"configurable": {"thread_id": "1"}})
    heard = [each for each in state["messages"] if each.type == "tool"]
    return {
        "shown": model.shown,
        "heard": [(each.tool_call_id, each.name, each.status, each.content) for each in heard],
        "is_paused": "__interrupt__" in state,
    }
