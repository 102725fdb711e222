"""The official clients, each playing a plan and returning all that it saw."""

import asyncio
import json
from contextlib import AsyncExitStack
from pathlib import Path

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from tests.support.mcp import node_folder, run_node


def typescript(folder, plan, mode):
    if not (folder / "host.mjs").exists():
        node_folder(folder, Path(__file__).with_name("host.mjs"))
    (folder / "plan.json").write_text(json.dumps({"servers": plan, "mode": mode}))
    return json.loads(run_node("node", folder / "host.mjs", folder / "plan.json"))


def python(folder, plan, mode):
    async def play():
        return {name: await _play(server, mode) for name, server in plan.items()}

    return asyncio.run(play())


def _plain(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


async def _play(server, mode):
    replies, told = [], set()

    async def sample(context, params):
        return types.CreateMessageResult(
            role="assistant", content=types.TextContent(text="matt"), model="m"
        )

    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"name": "red"})

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=server["root"], name="files")])

    async def hear(message):
        if getattr(message, "method", "") == "notifications/message":
            told.add(str(message.params.data))
        elif not isinstance(message, Exception):
            told.add(message.method)

    async with AsyncExitStack() as stack:
        if "url" in server:
            http = httpx2.AsyncClient(headers=server.get("headers"), timeout=60)
            way = streamable_http_client(
                server["url"],
                http_client=await stack.enter_async_context(http),
                max_sse_event_size=None,
            )
        else:
            way = StdioServerParameters(
                command=server["command"][0], args=server["command"][1:], env=server["env"]
            )
        callbacks = {
            "sampling_callback": sample,
            "elicitation_callback": elicit,
            "list_roots_callback": roots,
        }
        client = await stack.enter_async_context(
            Client(way, mode=mode, message_handler=hear, log_level="debug", cache=None, **callbacks)
        )
        for method, params in server["steps"]:
            try:
                replies.append(await _step(client, stack, method, params))
            except MCPError as error:
                replies.append({"code": error.code, "message": error.message})
        said = [client.protocol_version, client.instructions, _plain(client.server_capabilities)]
    return {"said": said, "replies": replies, "told": sorted(told)}


async def _step(client, stack, method, params):
    progress, has_begun = [], asyncio.Event()

    async def note(*step):
        progress.append(step)
        has_begun.set()

    match method:
        case "write":
            return Path(params["path"]).write_text(params["text"])
        case "listen":
            if client.protocol_version >= "2026":
                await stack.enter_async_context(client.listen(tools_list_changed=True))
            return None
        case "cancel":
            calling = asyncio.create_task(client.call_tool(**params, progress_callback=note))
            await has_begun.wait()
            calling.cancel()
            await asyncio.wait([calling])
            return await asyncio.sleep(0.5)
        case "tools/call":
            return _plain(await client.call_tool(**params, progress_callback=note)), progress[:2]
        case "completion/complete":
            return _plain(
                await client.complete(types.PromptReference(**params["ref"]), params["argument"])
            )
    names = {
        "tools/list": "list_tools",
        "prompts/list": "list_prompts",
        "resources/list": "list_resources",
    }
    names |= {"resources/read": "read_resource", "prompts/get": "get_prompt"}
    return _plain(await getattr(client, names[method])(**params))
