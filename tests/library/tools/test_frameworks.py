"""The real frameworks, each driven by its own scripted model."""

import json
import os
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import shop

from tests.support.waiting import until

FRAMEWORKS = ["with_langgraph", "with_pydantic_ai", "with_openai_agents"]
CHARGED = [{"amount": 1780, "currency": "MXN", "customer_id": "CUST-118"}]
every_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def heard_by_the_model(framework, tools, calls):
    model = import_module(framework).scripted_model(calls)
    if framework == "with_langgraph":
        from langchain.agents import create_agent

        messages = create_agent(model, tools.langchain()).invoke({"messages": ["Go"]})["messages"]
        return [message.content for message in messages if message.type == "tool"]
    if framework == "with_pydantic_ai":
        from pydantic_ai import Agent

        messages = Agent(model, tools=tools.pydantic_ai()).run_sync("Go").all_messages()
        return [p.content for m in messages for p in m.parts if p.part_kind == "tool-return"]
    from agents import Agent, Runner

    items = Runner.run_sync(Agent("A", model=model, tools=tools.openai_agents()), "Go").new_items
    return [item.output for item in items if item.type == "tool_call_output_item"]


@every_framework
def test_the_example_runs_and_a_rerun_with_other_tools_records_nothing(
    box, provider, mail, framework, capsys
):
    example = import_module(framework)
    first = example.triage(box.outbox, shop.ORDER, example.scripted_model([shop.CHARGE] * 2))
    runpy.run_module(framework, run_name="__main__")
    assert (first.created, capsys.readouterr().out) == (True, "already decided charge_customer\n")
    box.drain()
    assert ([request.json for request in provider.requests], mail.copies()) == (CHARGED, {})


@every_framework
def test_mistakes_and_repeats_come_back_as_sentences(box, provider, mail, framework):
    box.dispatch()
    name, charge = shop.CHARGE
    calls = [
        (name, charge | more)
        for more in ({"amount": -1}, {"customer_id": "X"}, {}, {}, {"amount": 9})
    ]
    tools = box.outbox.tools("ORD-2041", shop.bound(shop.ORDER), wait=60)
    invalid, overriding, first, twice, conflict, mailed = heard_by_the_model(
        framework, tools, [*calls, shop.CONFIRM]
    )
    assert "amount: -1 is less than or equal to the minimum of 0. Correct that" in invalid
    assert "customer_id: is set for you" in overriding
    assert first.endswith('do not call it again. Result: {"id":1}')
    assert ("already recorded" in twice, twice.endswith('{"id":1}')) == (True, True)
    assert "not carried out, because it names the same things" in conflict
    heard = " ".join([invalid, overriding, first, twice, conflict, mailed])
    assert ("key" in heard.lower(), "ORD-2041" in heard) == (False, False)
    assert [request.json for request in provider.requests] == CHARGED
    assert mail.copies() == {"cust-118@example.com": 1}


@every_framework
def test_a_rerun_during_and_after_the_charge_gets_its_id_and_state(box, provider, mail, framework):
    def rerun():
        tools = box.outbox.tools("ORD-2041", shop.bound(shop.ORDER), wait=0)
        return heard_by_the_model(framework, tools, [shop.CHARGE])[0]

    provider.holding = True
    box.dispatch()
    rerun()
    until(lambda: provider.requests)
    assert "already recorded for this event (effect 1) and is not done yet" in rerun()
    provider.holding = False
    box.settles(1)
    assert "(effect 1) and is done" in rerun()
    assert len(provider.requests) == 1


def test_a_langgraph_node_that_resumes_in_a_new_process_sends_once(box, provider, mail, tmp_path):
    def run(step):
        command = [
            sys.executable,
            Path(__file__).with_name("interrupted_graph.py"),
            tmp_path / "state",
            step,
        ]
        return json.loads(subprocess.check_output(command, env=os.environ))

    box.dispatch()
    assert [run("start"), run("resume")] == [[1, "created"], [1, "duplicate"]]
    assert (box.comes_to_rest(), len(provider.requests)) == ({"done": 1}, 1)


def test_a_pydantic_ai_run_that_resumes_in_a_new_block_is_no_rerun(box, provider, mail):
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool

    model = import_module("with_pydantic_ai").scripted_model(
        [shop.CHARGE, ("ask", {}), shop.CONFIRM]
    )

    def run(*prompt, **options):
        tools = box.outbox.tools("ORD-2041", shop.bound(shop.ORDER), wait=60).pydantic_ai()
        tools.append(Tool(lambda: "Yes", name="ask", requires_approval=True))
        agent = Agent(model, tools=tools, output_type=[str, DeferredToolRequests])
        return agent.run_sync(*prompt, **options)

    box.dispatch()
    paused = run("Go")
    approved = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: True})
    run(message_history=paused.all_messages(), deferred_tool_results=approved)
    assert (len(provider.effects), mail.copies()) == (1, {"cust-118@example.com": 1})


@pytest.mark.thorough
def test_a_langgraph_that_resumes_at_its_next_node_is_no_rerun(box, provider, mail):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, StateGraph

    def calling(call):
        return lambda state: {
            "ok": box.outbox.tools("ORD-2041", shop.bound(shop.ORDER), wait=60).call(*call).ok
        }

    nodes = [("charge", calling(shop.CHARGE)), ("confirm", calling(shop.CONFIRM))]
    graph = StateGraph(dict).add_sequence(nodes).add_edge(START, "charge")
    graph = graph.compile(InMemorySaver(), interrupt_before=["confirm"])
    box.dispatch()
    thread = {"configurable": {"thread_id": "1"}}
    assert [graph.invoke(each, thread) for each in ({}, None)] == [{"ok": True}] * 2
    assert (len(provider.effects), mail.copies()) == (1, {"cust-118@example.com": 1})
