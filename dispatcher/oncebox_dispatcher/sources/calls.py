"""Ask an HTTP endpoint, an MCP server or a Python function."""

import asyncio
import re
from collections.abc import Awaitable, Iterator, Mapping, Set
from itertools import islice
from numbers import Number
from operator import countOf
from types import NoneType
from typing import Any
from weakref import WeakValueDictionary

from oncebox.shared.jsontext import dumps, loads
from oncebox.shared.outcomes import NotSent, Refused, Unknown
from oncebox.shared.replies import MAX_STORED_BYTES, plain, read_body
from oncebox_core.catalog import Connection, Endpoint, McpServer, Scope, Source, UnfitValue, render
from oncebox_core.times import format_duration
from oncebox_dispatcher.outbound import Resources, prepare_exchange
from oncebox_dispatcher.outbound.http import Response, describe_status, reply_of
from oncebox_dispatcher.outbound.mcp_calls import arguments_of, load_sdk, tool_reply
from oncebox_dispatcher.outbound.requests import build_request
from oncebox_dispatcher.outbound.user_code import UserFunction
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.sources import base
from oncebox_dispatcher.sources.base import Answer, Ask, NoAnswer, SourceReader
from oncebox_dispatcher.telemetry import where_raised

_NEXT_LINK = re.compile(r"""rel\s*=\s*["']?[^"',]*\bnext\b(?!"; results="false)""")
_NEXT_HEADERS = ("x-next-page", "x-next-cursor", "x-ms-continuation", "next-page", "next-range")


class HttpReader(SourceReader):
    def _begin(self) -> Ask:
        return self._ask

    async def _ask(self, scope: Scope, secrets: Secrets) -> Answer | NoAnswer:
        endpoint: Endpoint = self._source.http  # type: ignore[assignment]
        request = build_request(endpoint, scope, secrets)
        resources, timeout = self._resources, self._source.timeout
        exchange = prepare_exchange(
            endpoint, request, scope, secrets, resources, timeout, with_proof=False
        )
        response = await exchange()
        if not isinstance(response, Response):
            return NoAnswer(response.reason)
        # A proxy, or a route that has gone, answers 404 too, but not in JSON.
        if response.status == 404 and isinstance(reply_of(response).get("body"), dict | list):
            return Answer(None)
        if not 200 <= response.status < 300:
            return NoAnswer(f"It answered {describe_status(response, request.url)}")
        if not response.is_whole:
            return NoAnswer(f"It answered {response.status}, in part.")
        body = reply_of(response)["body"]
        # A proxy's or a login's page must not pass for an answer.
        if not isinstance(body, dict | list):
            return NoAnswer("Its answer is not JSON.")
        return Answer(body, _has_more(response, body))


def _has_more(response: Response, body: Any) -> bool:
    """Whether the status or the headers say so. A 202 has not finished looking."""
    headers = response.headers
    totals = [headers.get(name, "") for name in ("x-total-count", "x-total", "x-wp-total")]
    totals.append(headers.get("content-range", "").rpartition("/")[2])
    pages = [headers.get(name, "") for name in ("x-total-pages", "x-wp-totalpages")]
    return (
        response.status in (202, 206)
        or _NEXT_LINK.search(headers.get("link", "")) is not None
        or any(headers.get(name, "").strip() for name in _NEXT_HEADERS)
        or any(total.isdecimal() and int(total) > base.most_listed(body) for total in totals)
        or any(count.isdecimal() and int(count) > 1 for count in pages)
    )


class McpReader(SourceReader):
    def __init__(self, name: str, source: Source, server: McpServer, resources: Resources) -> None:
        super().__init__(name, source, resources)
        self._server = server

    def _begin(self) -> Ask:
        return self._ask

    async def _ask(self, scope: Scope, secrets: Secrets) -> Answer | NoAnswer:
        call = self._source.mcp
        assert call
        await load_sdk()
        try:
            arguments = arguments_of(call, scope, {})
        except UnfitValue as error:
            return NoAnswer(str(error))
        upstream = self._resources.upstream(self._server, secrets)
        answer = await upstream.read(call.tool, arguments, self._source.timeout)
        for token in upstream.tokens:
            secrets.hide(token)
        if isinstance(answer, NotSent | Refused | Unknown):
            return NoAnswer(answer.reason)
        reply = tool_reply(answer)
        if "text" not in reply:
            return NoAnswer(reply["body"]["content"][0]["text"])
        if reply["is_error"]:
            return NoAnswer(f"It answered with an error: {secrets.scrub(reply['text'])[:300]}")
        said = read_body(reply["text"])
        if reply["structured"] is None:
            return Answer(said)
        # The SDKs wrap a tool's text in an object, which hides what that text says of itself.
        return Answer(reply["structured"], has_more=base.says_more(said) or base.says_failure(said))


# A thread cannot be stopped, so there may be as many again whose calls have timed out.
_CALLS_AT_ONCE, _MOST_THREADS = 16, 32
# One tenant's share is small, and tenants get more threads, so that a few who hang stop no others.
_CALLS_A_TENANT, _MOST_THREADS_FOR_TENANTS = 4, 256
_MOST_ITEMS = MAX_STORED_BYTES  # No more could fit in an answer, so a longer one is still refused.


class PythonReader(SourceReader):
    def __init__(self, name: str, source: Source, resources: Resources) -> None:
        super().__init__(name, source, resources)
        target = source.python or ""
        self._function = UserFunction(target, ("params",), resources.threads(name, target))
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._tenants_turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._hanging: dict[asyncio.Task[Answer | NoAnswer], str] = {}

    @property
    def at_once(self) -> int | None:
        return None if self._function.is_async else _CALLS_AT_ONCE

    def _begin(self) -> Ask:
        return self._ask

    async def _ask(self, scope: Scope, secrets: Secrets) -> Answer | NoAnswer:
        await self._function.warm_up()
        self._function.load()
        given = self._source.params
        params = loads(dumps(scope.values["payload"] if given is None else render(given, scope)))
        if self._function.is_async:
            return await self._in_time(self._call(params, secrets))
        share = asyncio.Semaphore(_CALLS_A_TENANT if secrets.tenant else _CALLS_AT_ONCE)
        async with self._tenants_turns.setdefault(secrets.tenant, share), self._turns:
            return await self._in_a_thread(params, secrets)

    async def _in_a_thread(self, params: Any, secrets: Secrets) -> Answer | NoAnswer:
        tenant = secrets.tenant
        most = _MOST_THREADS_FOR_TENANTS if tenant else _MOST_THREADS
        own = countOf(self._hanging.values(), tenant) if tenant else 0
        if self._function.threads.busy >= most or own >= _CALLS_A_TENANT:
            return NoAnswer(
                f"{own or most} earlier calls of {self._function.target} hang. "
                "Give it a timeout of its own, and restart the dispatcher."
            )
        call = asyncio.create_task(self._call(params, secrets))
        try:
            return await self._in_time(asyncio.shield(call))
        finally:
            if not call.done():
                self._hanging[call] = tenant
                call.add_done_callback(self._hanging.pop)

    async def _in_time(self, call: Awaitable[Answer | NoAnswer]) -> Answer | NoAnswer:
        try:
            async with asyncio.timeout(timeout := self._source.timeout):
                return await call
        except TimeoutError:
            return NoAnswer(
                f"{self._function.target} did not return within {format_duration(timeout)}."
            )

    async def _call(self, params: Any, secrets: Secrets) -> Answer | NoAnswer:
        try:
            return Answer(plain(_listed(await self._function(params)), str))
        except GeneratorExit:  # The dispatcher has ended while the call hangs.
            raise
        except BaseException as error:  # The function may raise a cancellation of its own.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if isinstance(self._source, Connection):  # Its message may quote what it was reading.
                return NoAnswer(f"{self._function.target} raised {where_raised(error)}.")
            return NoAnswer(self._function.explain(error, secrets.scrub).sentence)


def _listed(answer: Any) -> Any:
    """As text, an empty set, generator or list of an SDK would look like something that was found."""
    if isinstance(answer, Iterator | Set):
        items = list(islice(answer, _MOST_ITEMS))
        return sorted(items, key=str) if isinstance(answer, Set) else items
    return answer if answer or isinstance(answer, str | Number | Mapping | NoneType) else []
