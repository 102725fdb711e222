from pathlib import Path

from agents import Agent, RunContextWrapper, Runner, RunState, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call
from stripe_agent_toolkit.openai.toolkit import StripeAgentToolkit

import oncebox
from tests.frameworks.guarded.shop import Shop, post, stripe_tool

set_tracing_disabled(True)  # It would upload traces to OpenAI.


def note(ctx: RunContextWrapper[dict], text: str) -> str:
    ctx.context["notes"].append(post("/notes", text=text)["text"])
    return "Noted."


def read_notes(ctx: RunContextWrapper[dict]) -> str:
    return f"Notes: {ctx.context['notes']}"


@function_tool(needs_approval=True)
def close_account(account_id: str) -> dict:
    return post("/closures", account_id=account_id)


async def run(turns, guard, thread="main", resume=False):
    calls = [
        [function_call(*call, call_id=f"{n}{call[0]}") for call in turn]
        for n, turn in enumerate(turns)
    ]
    shop, saved = Shop(), Path.home() / thread
    tools = [*map(function_tool, [note, read_notes, shop.refund, shop.reply])]
    tools += [close_account, stripe_tool(StripeAgentToolkit)]
    tools = oncebox.openai_agents.guard(tools, **guard) if guard else tools
    agent = Agent("Desk", model=ScriptedModel([*calls, [assistant_message("Done.")]]), tools=tools)
    if resume:
        state = await RunState.from_string(agent, saved.read_text())
        for asked in state.get_interruptions():
            state.approve(asked)
        result = await Runner.run(agent, state)
    else:
        result = await Runner.run(agent, "Go", context={"notes": []})
    if result.interruptions:
        saved.write_text(result.to_state().to_string())
    return {
        "shown": [
            (t.name, t.description, t.params_json_schema, t.strict_json_schema) for t in tools
        ],
        "heard": [each for each in result.to_input_list() if "output" in each],
        "is_paused": bool(result.interruptions),
    }
