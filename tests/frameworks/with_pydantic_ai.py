from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel


def _agent(tools, turns, shown):
    parts = iter([*([ToolCallPart(*call) for call in turn] for turn in turns), [TextPart("Done.")]])

    def answer(messages, info):
        shown[:] = info.function_tools
        return ModelResponse(parts=next(parts))

    return Agent(FunctionModel(answer), tools=tools)


def _heard(result):
    return [
        p.content for m in result.all_messages() for p in m.parts if p.part_kind == "tool-return"
    ]


def run(tools, turns):
    return _heard(_agent(tools, turns, shown := []).run_sync("Go")), shown


async def run_async(tools, turns):
    return _heard(await _agent(tools, turns, shown := []).run("Go")), shown
