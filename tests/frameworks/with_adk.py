"""Google's Agent Development Kit."""

import asyncio
from typing import Any

from google.adk.agents import Agent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types

_GO = {"user_id": "u", "session_id": "s", "new_message": types.UserContent("Go")}


class Model(BaseLlm):
    turns: Any
    shown: Any = None

    async def generate_content_async(self, llm_request, stream=False):
        self.shown = llm_request.config.tools
        calls = [
            types.Part.from_function_call(name=n, args=given) for n, given in next(self.turns, [])
        ]
        yield LlmResponse(content=types.ModelContent(calls or "Done."))


async def _runner(tools, turns):
    runner = InMemoryRunner(
        Agent(name="desk", model=Model(model="m", turns=iter(turns)), tools=tools)
    )
    await runner.session_service.create_session(
        app_name=runner.app_name, user_id="u", session_id="s"
    )
    return runner


def _report(runner, events):
    heard = [each.response for event in events for each in event.get_function_responses()]
    return heard, runner.agent.model.shown


def run(tools, turns):
    runner = asyncio.run(_runner(tools, turns))
    return _report(runner, list(runner.run(**_GO)))


async def run_async(tools, turns):
    runner = await _runner(tools, turns)
    return _report(runner, [event async for event in runner.run_async(**_GO)])
