"""A refund agent. Oncebox adds a Guard and a block to it, and no step of its adoption changes this file."""

import sys
from pathlib import Path

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelMessagesTypeAdapter
from shop import Shop, model

import oncebox

outbox = oncebox.Outbox()
agent = Agent(
    model,
    tools=[Shop().refund],
    output_type=[str, DeferredToolRequests],
    capabilities=[oncebox.pydantic_ai.Guard(["refund"], observe=True, pause=True)],
)


def handle(message_id):
    return agent.run_sync(message_id)


def resume(message_id):
    """This only lets the run go on. Whether the refund may be paid is Oncebox's to say."""
    history = ModelMessagesTypeAdapter.validate_json(Path(f"{message_id}.paused").read_bytes())
    results = DeferredToolResults(approvals={c.tool_call_id: True for c in history[-1].tool_calls})
    return agent.run_sync(message_history=history, deferred_tool_results=results)


if __name__ == "__main__":
    step, message_id = sys.argv[1:]
    with outbox.tools(message_id):
        result = {"handle": handle, "resume": resume}[step](message_id)
    if isinstance(result.output, DeferredToolRequests):
        Path(f"{message_id}.paused").write_bytes(result.all_messages_json())
        for pause in result.output.metadata.values():
            print(f"Paused until effect {pause['effect_id']} is approved.")
    else:
        print(result.output)
