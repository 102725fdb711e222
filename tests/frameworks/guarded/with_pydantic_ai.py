from pathlib import Path

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessagesTypeAdapter,
    ModelResponse,
    RunContext,
    TextPart,
    ToolCallPart,
)
from pydantic_ai.ext.langchain import tool_from_langchain
from pydantic_ai.models.function import FunctionModel
from stripe_agent_toolkit.langchain.toolkit import StripeAgentToolkit

import oncebox
from tests.frameworks.guarded.shop import Shop, post, stripe_tool


def note(ctx: RunContext[list], text: str) -> str:
    ctx.deps.append(post("/notes", text=text)["text"])
    return "Noted."


def read_notes(ctx: RunContext[list]) -> str:
    return f"Notes: {ctx.deps}"


def close_account(ctx: RunContext[list], account_id: str) -> dict:
    if not ctx.tool_call_approved:
        raise ApprovalRequired
    return post("/closures", account_id=account_id)


async def run(turns, guard, thread="main", resume=False):
    calls = [
        [ToolCallPart(*call, f"{n}{call[0]}") for call in turn] for n, turn in enumerate(turns)
    ]
    parts, shown, shop, saved = iter(calls), [], Shop(), Path.home() / thread

    def answer(messages, info):
        shown[:] = info.function_tools
        return ModelResponse(parts=next(parts, [TextPart("Done.")]))

    vendors = tool_from_langchain(stripe_tool(StripeAgentToolkit))
    agent = Agent(
        FunctionModel(answer),
        tools=[note, read_notes, close_account, shop.refund, shop.reply, vendors],
        output_type=[str, DeferredToolRequests],
        capabilities=[oncebox.pydantic_ai.Guard(**guard)] if guard else [],
    )
    if resume:
        history = ModelMessagesTypeAdapter.validate_json(saved.read_bytes())
        asked = [each for each in history if each.kind == "response"][-1].tool_calls
        results = DeferredToolResults(approvals={each.tool_call_id: True for each in asked})
        result = await agent.run(message_history=history, deferred_tool_results=results, deps=[])
    else:
        result = await agent.run("Go", deps=[])
    saved.write_bytes(result.all_messages_json())
    heard = [p for m in result.all_messages() for p in m.parts if p.part_kind == "tool-return"]
    return {
        "shown": shown,
        "heard": [(each.tool_call_id, each.model_response_str()) for each in heard],
        "is_paused": result.output != "Done.",
    }
