"""A working agent under each framework's Guard, with a scripted model and no tool changed."""

import asyncio
from collections import Counter

import agents
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from pydantic import SecretStr
from pydantic_ai import Agent, FunctionToolset, ModelResponse, TextPart, Tool, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import oncebox
from tests.frameworks.apart import play_apart
from tests.support.http_provider import answer

SLOW = [pytest.param(each, marks=pytest.mark.thorough) for each in ("adk", "langchain")]


@pytest.mark.parametrize("framework", [*SLOW, "langgraph", "pydantic_ai", "openai_agents"])
def test_an_agent_is_unchanged_runs_each_write_once_and_resumes_elsewhere(box, provider, framework):
    provider.default = answer(body={"id": "cus_1"})
    box.dispatch()
    told = play_apart(framework, box, "-m", "tests.frameworks.guarded.play", framework, "start")

    assert "Wants money back" in str(told["plain"]["heard"][-1])
    assert told["guarded"] == told["observed"] == told["plain"]
    # A rerun gets the stored results, and the changes that the bodies made to memory are not replayed.
    assert told["again"]["heard"][:-1] == told["plain"]["heard"][:-1]
    for first, loop in (each["heard"] for each in told["keyed"]):
        assert ("Sent." in str(first), "Nothing was done again" in str(loop)) == (True, True)
    assert "no tool refnd to guard. Did you mean" in told["misspelt"]
    sent = {"/notes": 3, "/refunds": 5, "/replies": 4, "/v1/customers": 3}
    assert Counter(each.target for each in provider.effects) == sent

    assert (told["paused"]["is_paused"], told["own"]["is_paused"]) == (True, True)
    if framework in ("adk", "openai_agents"):  # These cannot pause a call that they have resumed.
        assert "once it is approved" in str(told["early"]["heard"][-1])
    else:
        assert told["early"]["is_paused"]
    waiting = box.value("SELECT min(id) FROM oncebox.effect WHERE state = 'awaiting_approval'")
    assert box.cli("approve", waiting, "--set", "cents=1500").code == 0
    told = play_apart(framework, box, "-m", "tests.frameworks.guarded.play", framework, "resume")

    assert [each["is_paused"] for each in told.values()] == [False] * 3
    assert "cents = 1500" in str(told["resumed"]["heard"][-1])
    assert "cents = 1500" in str(told["again"]["heard"][-1])
    late = [each.json for each in provider.effects[sum(sent.values()) :]]
    assert late == [{"order_id": "B-1", "cents": 1500}, {"account_id": "C-1"}]
    assert box.counts().keys() - {"failed"} == {"done", "awaiting_approval"}


def test_an_agent_that_is_a_tool_keeps_its_own_approval(box):
    ran = []

    @agents.function_tool(needs_approval=True)
    def pay() -> str:
        ran.append("paid")
        return "Paid."

    def agent(call, tools):
        turns = [[function_call(*call, call_id=call[0])], [assistant_message("Done.")]]
        return agents.Agent("Desk", model=ScriptedModel(turns), tools=tools)

    agents.set_tracing_disabled(True)
    clerk = agent(("pay", {}), [pay]).as_tool("clerk", "Pays.")
    desk = agent(("clerk", {"input": "Pay"}), oncebox.openai_agents.guard([clerk], ["clerk"]))

    async def run():
        with box.outbox.tools("M-1"):
            state = (await agents.Runner.run(desk, "Go")).to_state()
            state.approve(state.get_interruptions()[0])
            return await agents.Runner.run(desk, state)

    assert (asyncio.run(run()).final_output, ran, box.counts()) == ("Done.", ["paid"], {"done": 1})


def test_a_tool_may_be_offered_later_and_two_tools_cannot_share_a_kind(box):
    def login():
        return "In."

    def book(seat_id: str, pin: SecretStr):
        return "Booked."

    def run(later):
        turns = iter(
            [
                [ToolCallPart("login")],
                [ToolCallPart("book", {"seat_id": "2A", "pin": "a-private-pin"})],
            ]
        )
        model = FunctionModel(lambda *_: ModelResponse(next(turns, [TextPart("Done.")])))
        toolset = FunctionToolset([Tool(later, name="book")])
        offer, guard = (
            (lambda ctx: toolset if ctx.run_step > 1 else None),
            oncebox.pydantic_ai.Guard(["book"]),
        )
        return (
            Agent(model, tools=[login], toolsets=[offer], capabilities=[guard])
            .run_sync("Go")
            .output
        )

    with box.outbox.tools("M-1"):
        assert (run(book), box.counts(), "private" in box.everything_stored()) == (
            "Done.",
            {"done": 1},
            False,
        )
        with pytest.raises(oncebox.InvalidFunction, match="are both guarded as book"):
            run(lambda seat_id, pin: "Held.")
