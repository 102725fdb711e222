from pathlib import Path

from google.adk.agents import Agent
from google.adk.apps import App
from google.adk.runners import Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import ToolContext
from google.adk.tools.openapi_tool import OpenAPIToolset
from google.genai import types

import oncebox
from tests.frameworks.guarded.shop import PROVIDER, Shop, post
from tests.frameworks.with_adk import Model

FIELDS = {"type": "object", "properties": {"name": {"type": "string"}}}
CREATE = {
    "operationId": "create_customer",
    "requestBody": {"content": {"application/json": {"schema": FIELDS}}},
    "responses": {"200": {"description": "The customer."}},
}
API = {
    "openapi": "3.0.0",
    "servers": [{"url": PROVIDER}],
    "paths": {"/v1/customers": {"post": CREATE}},
}


def note(text: str, tool_context: ToolContext) -> str:
    tool_context.state["notes"] = [post("/notes", text=text)["text"]]
    return "Noted."


def read_notes(tool_context: ToolContext) -> str:
    return f"Notes: {tool_context.state.get('notes', [])}"


def close_account(account_id: str, tool_context: ToolContext) -> dict:
    if not tool_context.tool_confirmation:
        tool_context.request_confirmation(hint="Really?")
        tool_context.actions.skip_summarization = True
        return {"status": "asked"}
    return post("/closures", account_id=account_id)


def _asked_in(events):
    calls = [each for event in events for each in event.get_function_calls()]
    return [each for each in calls if each.name == "adk_request_confirmation"]


async def run(turns, guard, thread=None, resume=False):
    model, shop = Model(model="m", turns=iter(turns)), Shop()
    tools = [
        note,
        read_notes,
        close_account,
        shop.refund,
        shop.reply,
        OpenAPIToolset(spec_dict=API, allow_private_network_access=True),
    ]
    app = App(
        name="desk",
        root_agent=Agent(name="desk", model=model, tools=tools),
        plugins=[oncebox.adk.Guard(**guard)] if guard else [],
    )
    sessions, owner = (
        SqliteSessionService(str(Path.home() / "adk")),
        {"app_name": "desk", "user_id": "u"},
    )
    if resume:
        session = await sessions.get_session(**owner, session_id=thread)
        asked = _asked_in(session.events)[-1]
        yes = types.FunctionResponse(id=asked.id, name=asked.name, response={"confirmed": True})
        said = types.UserContent([types.Part(function_response=yes)])
    else:
        session, said = (
            await sessions.create_session(**owner, session_id=thread),
            types.UserContent("Go"),
        )
    runner = Runner(app=app, session_service=sessions)
    events = [
        e async for e in runner.run_async(user_id="u", session_id=session.id, new_message=said)
    ]
    heard = [each for event in events for each in event.get_function_responses()]
    return {
        "shown": model.shown,
        "heard": [(each.name, each.response) for each in heard],
        "is_paused": bool(_asked_in(events)),
    }
