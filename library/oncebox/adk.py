"""Oncebox's guard in Google's Agent Development Kit."""

import re
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.plugins import BasePlugin

from oncebox._frameworks import FrameworkGuard, Writes
from oncebox.guarding import values
from oncebox.guarding.calls import PAUSED, Permit, Ran, Reading, Replayed
from oncebox.shared.claims import Ending
from oncebox.shared.declarations import ReturnType

# This has the guard of each call that is about to run, by the call's context.
_guards: "WeakKeyDictionary[Any, Guard]" = WeakKeyDictionary()


class _Reading(Reading):
    """A tool pauses by asking its context for a confirmation or a credential, and then returning."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def ending_of_return(self, returned: Any, payload: dict[str, Any]) -> Ending:
        actions = self._context.actions
        asked = {*actions.requested_tool_confirmations, *actions.requested_auth_configs}
        if self._context.function_call_id in asked:
            return PAUSED
        error = returned.get("error") if isinstance(returned, dict) else None
        if isinstance(error, str) and re.match(r"Invoking `.*?` failed (as the|due to)", error):
            return values.refused_arguments(error)
        return super().ending_of_return(returned, payload)


class Guard(FrameworkGuard, BasePlugin):  # type: ignore[misc]
    """A plugin. `key` is given the `ToolContext`. A pause calls `request_confirmation`."""

    def __init__(self, writes: Writes, **options: Any) -> None:
        FrameworkGuard.__init__(self, writes, **options)
        BasePlugin.__init__(self, f"oncebox_{'_'.join(self._kinds)}")
        self._is_checked = False

    async def before_run_callback(self, *, invocation_context: Any) -> None:
        # An agent that is used as a tool gets a run of its own, with these same plugins.
        if not self._is_checked:
            context, root = ReadonlyContext(invocation_context), invocation_context.agent.root_agent
            tools, may_vary = await _tools_of(root, context)
            self._require_tools({tool.name for tool in tools}, may_vary=may_vary)
            self._is_checked = True

    async def before_tool_callback(self, *, tool: Any, tool_context: Any, **_: Any) -> None:
        """Later callbacks may change the call, answer it or hide its end, so it is guarded as it starts."""
        if tool.name in self._kinds:
            _guards[tool_context] = self
            if getattr(tool.run_async, "func", None) is not _run_async:
                tool.run_async = partial(_run_async, tool, tool.run_async)

    async def run(self, tool: Any, run_async: Any, args: dict[str, Any], context: Any) -> Any:
        confirmation = context.tool_confirmation
        resumed = bool(confirmation) or _has_resumed(context)
        guarded = self._call(
            tool.name,
            args,
            _schema_of(tool),
            context.function_call_id,
            context,
            resumed=resumed,
            body=getattr(tool, "func", tool),
        )
        # A tool that asked by itself has its own answer to a no.
        if self._pause and confirmation and not confirmation.confirmed and not guarded.is_observed:
            return {"error": "This tool call is rejected."}

        async def run(permit: Permit) -> Any:
            return await run_async(args=permit.applied_to(args), tool_context=context)

        match answer := await guarded.arun(run, _Reading(context)):
            case Ran(returned, sentence):
                return sentence or returned
            case Replayed(result, is_error):
                function = getattr(tool, "func", None)
                return result if is_error or not function else ReturnType(function).read(result)
        # ADK cannot pause a call that it has resumed.
        if not confirmation and (pause := self._must_pause(answer)):
            context.request_confirmation(hint=pause["reason"], payload=pause)
            context.actions.skip_summarization = True
        return answer

    def _execution_of(self, context: Any) -> str:
        return str(context.invocation_id)


async def _run_async(tool: Any, run_async: Any, *, args: dict[str, Any], tool_context: Any) -> Any:
    """Stands in for the tool's own method. A call that no guard has marked passes straight through."""
    if (guard := _guards.pop(tool_context, None)) is None:
        return await run_async(args=args, tool_context=tool_context)
    return await guard.run(tool, run_async, args, tool_context)


def _has_resumed(context: Any) -> bool:
    """Whether the user's last message answered a call, such as one for a confirmation."""
    said = (event for event in reversed(context.session.events) if event.author == "user")
    return bool((last := next(said, None)) and last.get_function_responses())


def _schema_of(tool: Any) -> dict[str, Any] | None:
    declared = tool._get_declaration()  # noqa: SLF001
    if declared and declared.parameters:
        return dict(
            declared.parameters.json_schema.model_dump(
                mode="json", by_alias=True, exclude_none=True
            )
        )
    return (declared and declared.parameters_json_schema) or None


async def _tools_of(root: Any, context: Any) -> tuple[list[Any], bool]:
    """Also says whether a toolset may offer other tools later."""
    agents, tools, may_vary = [root], list[Any](), False
    for agent in agents:
        own = await agent.canonical_tools(context) if hasattr(agent, "canonical_tools") else []
        tools += own
        for each in (each for each in getattr(agent, "tools", ()) if hasattr(each, "get_tools")):
            is_known = type(each).__module__.startswith("google.adk.")
            may_vary |= not is_known or callable(getattr(each, "tool_filter", None))
        further = [
            *getattr(agent, "sub_agents", ()),
            *(getattr(tool, "agent", None) for tool in own),
        ]
        agents += [each for each in further if each and not any(each is seen for seen in agents)]
    return tools, may_vary
