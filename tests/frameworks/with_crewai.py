import json
from typing import Any

from crewai import Agent, BaseLLM, Crew, Task
from crewai.tools import tool


class _Model(BaseLLM):
    turns: Any = None
    heard: Any = None
    shown: Any = None

    def call(self, messages, tools=None, *_, **__):
        self.shown = tools or self.shown
        self.heard = [each["content"] for each in messages if each["role"] == "tool"]
        calls = [
            {
                "id": f"{len(messages)}{name}",
                "function": {"name": name, "arguments": json.dumps(given)},
            }
            for name, given in next(self.turns, [])
        ]
        return calls or "Done."

    async def acall(self, *arguments, **options):
        return self.call(*arguments, **options)

    def supports_function_calling(self):
        return True


def _crew(tools, turns, **options):
    model = _Model(model="scripted")
    model.turns = iter(turns)
    agent = Agent(
        role="Desk", goal="Help", backstory="None", llm=model, tools=list(map(tool, tools))
    )
    return Crew(
        agents=[agent],
        tasks=[Task(description="Go", expected_output="A word", agent=agent)],
        **options,
    ), model


def run(tools, turns):
    crew, model = _crew(tools, turns)
    crew.kickoff()
    return model.heard, model.shown


async def run_async(tools, turns):
    crew, model = _crew(tools, turns)
    await crew.akickoff()
    return model.heard, model.shown


def run_one_crew(tools, turns, blocks):
    """The crew and its cache outlive each block."""
    crew, model = _crew(tools, turns, cache=True)
    for block in blocks:
        model.turns = iter(turns)
        with block:
            crew.kickoff()
