from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

set_tracing_disabled(True)  # It would upload traces to OpenAI.


def _agent(tools, turns):
    calls = [
        [function_call(name, given, call_id=f"{n}{name}") for name, given in turn]
        for n, turn in enumerate(turns)
    ]
    model = ScriptedModel([*calls, [assistant_message("Done.")]])
    return Agent("Desk", model=model, tools=list(map(function_tool, tools)))


def _report(result):
    heard = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    return heard, [(each.description, each.params_json_schema) for each in result.last_agent.tools]


def run(tools, turns):
    return _report(Runner.run_sync(_agent(tools, turns), "Go"))


async def run_async(tools, turns):
    return _report(await Runner.run(_agent(tools, turns), "Go"))
