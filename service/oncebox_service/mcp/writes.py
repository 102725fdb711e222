"""A gateway's writes. Each is a guarded call, and a repeat only if its answer has not reached its caller."""

import asyncio
import copy
import hashlib
import json
import re
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from msgspec import Struct

from oncebox import Receipt, State
from oncebox.errors import Forbidden, InvalidInput, NotFound, OnceboxError
from oncebox.guarding import values
from oncebox.guarding.calls import GuardedCall, Permit, Ran, Reading
from oncebox.guarding.keeper import keeper_of
from oncebox.guarding.kinds import Event, GuardedKind
from oncebox.outbox import AutocommittingOutbox
from oncebox.shared import sentences
from oncebox.shared.bindings import model_schema
from oncebox.shared.claims import Claim, Ending, Mode
from oncebox.shared.jsontext import dumps, encode
from oncebox.shared.limits import checked_json, storable
from oncebox.shared.models import fresh_id
from oncebox.shared.outcomes import Promises
from oncebox.shared.replies import MAX_STORED_BYTES, plain, says_lost_answer
from oncebox.shared.transactions import Transaction, decode
from oncebox.states import ENDED
from oncebox_service.mcp import Fixed, KeyForCall, key_for_call, mark_answered, remark_on

Json = dict[str, Any]
_FOLLOW_SECONDS, _FIRST_LOOK_SECONDS = 1, 0.5
_MASK = re.compile(r"\$\{\w+\}|\[secret\]")
_MOST_UNDELIVERED, _MOST_RETRY_IDS = 8, 10_000
# The protocol says that a tool with no hints is to be taken so.
_HINTS = {
    "readOnlyHint": False,
    "destructiveHint": True,
    "idempotentHint": False,
    "openWorldHint": True,
}


class ServedKind(Struct, frozen=True):
    name: str
    version: int
    tool: str


class Served(Struct, frozen=True):
    """A server's entry in the catalog, with those of its dispatched kinds that the role may record."""

    server: Json
    kinds: list[ServedKind]


def served_by(tx: Transaction, name: str) -> Served | None:
    found = tx.value("SELECT oncebox.gateway_for(:name)", name=name)
    return decode(Served, found) if found else None


@dataclass(frozen=True, slots=True)
class Reply:
    """`body` has a `result` or an `error`. `ending` is set where it is not the server's own answer."""

    body: Json
    ending: Ending | None = None


@dataclass(frozen=True, slots=True)
class Host:
    """Who is calling. `actor` is its token, if it has one, and `kinds` are those that the token allows."""

    name: str
    actor: str | None = None
    tenant: str | None = None
    kinds: tuple[str, ...] | None = None
    execution: str = field(default_factory=fresh_id)
    has_session: bool = True


@cache
def _outbox(url: str, actor: str | None) -> AutocommittingOutbox:
    """All callers share the connections."""
    outbox = AutocommittingOutbox(url) if actor is None else copy.copy(_outbox(url, None))
    outbox.actor = actor
    return outbox


class Front:
    """What all sessions of one gateway share. `address` tells apart two servers that have one name.

    The database is looked for at each use, since `oncebox up` may start after the host does.
    """

    def __init__(
        self,
        name: str,
        find_url: Callable[[], str],
        console_url: Callable[[], str],
        *,
        address: str = "",
        observes: bool = False,
    ) -> None:
        self.name, self.console_url, self.observes = name, console_url, observes
        self.address = hashlib.sha256(encode([name, address])).hexdigest()
        self.served: Served | None = None
        self.undelivered: dict[int, Json] = {}
        self.retry_ids: dict[object, str] = {}
        self.find_url = find_url
        self._notes: deque[Callable[[], object]] = deque()
        self._noting = threading.Lock()

    @property
    def entry(self) -> Json:
        return self.served.server if self.served else {}

    @property
    def offers_all(self) -> bool:
        return self.served is None or self.entry.get("offer") == "all"

    def require_entry(self) -> Served:
        if self.served is None:
            raise NotFound(
                f"The applied catalog has no MCP server {self.name} that this role may use. Give the "
                "server's command after --, or its --url."
            )
        return self.served

    def outbox(self, actor: str | None = None) -> AutocommittingOutbox:
        return _outbox(self.find_url(), actor)

    async def load(self) -> None:
        outbox = self.outbox()
        reading = partial(outbox.run, partial(served_by, name=self.name))
        self.served = await asyncio.wrap_future(keeper_of(outbox).submit(reading))

    async def follow(self) -> asyncio.Task[None]:
        """Follows the catalog in the background. A database that is away keeps no read waiting."""
        has_looked = asyncio.Event()

        async def keep_looking() -> None:
            while True:
                with suppress(Exception):
                    await self.load()
                    if self._notes:
                        await asyncio.wrap_future(self.store_notes_soon())
                has_looked.set()
                await asyncio.sleep(_FOLLOW_SECONDS)

        following = asyncio.create_task(keep_looking())
        with suppress(TimeoutError):
            await asyncio.wait_for(has_looked.wait(), _FIRST_LOOK_SECONDS)
        return following

    def is_read(self, tool: Json) -> bool:
        if _kind_name(self.name, tool["name"]) in self.entry.get("entries", ()):
            return False
        hints = tool.get("annotations")
        is_marked = isinstance(hints, dict) and hints.get("readOnlyHint") is True
        return is_marked or tool["name"] in self.entry.get("reads", ())

    def note(self, note: Callable[[], object]) -> None:
        """Something to tell the database, without a caller waiting for it."""
        self._notes.append(note)
        with suppress(OnceboxError):
            self.store_notes_soon()

    def store_notes_soon(self) -> Future[None]:
        return keeper_of(self.outbox()).submit(self.store_notes)

    def store_notes(self) -> None:
        """A call is judged only after this, since it may equal one that has just been answered."""
        with self._noting:
            while self._notes:
                with suppress(InvalidInput, Forbidden):
                    self._notes[0]()
                self._notes.popleft()


def _kind_name(server: str, tool: str, *, is_taken: bool = False) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{server}_{tool}")
    if is_taken or len(name) > 64:
        return f"{name[:55]}_{hashlib.sha256(encode([server, storable(tool)])).hexdigest()[:8]}"
    return name


class Write(GuardedCall):
    """One `tools/call`. `gives_way` is called if it must wait for an earlier call to end."""

    def __init__(
        self,
        front: Front,
        host: Host,
        fixed: Fixed,
        tool: Json,
        arguments: Json,
        scrub: Callable[[str], str],
        gives_way: Callable[[], None],
    ) -> None:
        self._front, self._host, self._fixed, self._tool = front, host, fixed, tool
        self._scrub, self._gives_way = scrub, gives_way
        self._slot: KeyForCall | None = None
        self._last: Claim | None = None
        self._is_final = False
        name = _kind_name(front.name, tool["name"])
        if host.kinds is not None and name not in host.kinds:
            raise Forbidden(f"This token may not use {name}. Make one that has this kind.")
        run = {**(fixed.run or {}), "caller": host.name}
        self._key, self._retried = fixed.key(), None
        # Without a session, a redelivery would pass for a further call of the first execution.
        if self._key is not None and (run.get("execution") or host.has_session):
            run["execution"] = run.get("execution") or host.execution
            asked = hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).digest()
            self._retried = (host.actor, host.tenant, self._key, run["execution"], name, asked)
            run["retry_id"] = _kept(front.retry_ids, self._retried, fresh_id(), _MOST_RETRY_IDS)
        try:
            event: Event | None = Event(front.outbox(host.actor), self._key or "", run, host.tenant)
        except InvalidInput:
            if not front.observes:
                raise
            event = None
        super().__init__(self._kind_named(name), event, arguments, None, {})

    def _kind_named(self, name: str) -> GuardedKind:
        given = self._tool.get("annotations")
        hints = _HINTS | {
            n: v
            for n, v in (given if isinstance(given, dict) else {}).items()
            if n in _HINTS and isinstance(v, bool)
        }
        tool = {
            "server": self._front.name,
            "name": storable(self._tool["name"]),
            "annotations": hints,
        }
        keys = {"tool": tool} | ({"observe": True} if self._front.observes else {})
        return GuardedKind(name, keys, Promises())

    def _described(self) -> Json:
        """The approver's form comes from this. A server may quote its credential in it."""
        said: Json = {"description": str(self._tool.get("description") or "")[:2000]}
        with suppress(Exception):  # A schema that cannot be stored is left to the server.
            said["schema"] = checked_json(
                "schema", model_schema(self._tool["inputSchema"], ()), 200
            )
        return dict(plain(said, lambda text: storable(self._scrub(text))))

    def _claim(self, event: Event, mode: Mode) -> Claim:
        if self._slot is None:
            try:
                kind = self._kind.declared(event.outbox, self._described)
            except Forbidden as refusal:
                other = _kind_name(self._front.name, self._tool["name"], is_taken=True)
                self._kind = self._kind_named(other)
                try:
                    kind = self._kind.declared(event.outbox, self._described)
                except Forbidden:
                    raise refusal from None
            self._front.store_notes()
            self._slot = self._slot_for(event.tenant if kind.per_tenant else None)
        self._last = super()._claim(replace(event, key=self._slot.key), mode)
        return self._last

    def _slot_for(self, tenant: str | None) -> KeyForCall:
        if self._key is not None:
            return KeyForCall(self._key)
        caller, outbox = (
            f"{self._front.address} {self._host.name}",
            self._front.outbox(self._host.actor),
        )
        window = self._fixed.repeat_window
        slot = outbox.run(
            lambda tx: key_for_call(
                tx, self._kind.name, self._payload, caller, window, outbox.actor, tenant
            )
        )
        self._run = {name: self._run[name] for name in self._run.keys() - {"execution", "agent"}}
        if slot.is_strict:  # The rule for repeats then compares it with the caller's earlier calls.
            whose = hashlib.sha256(encode([outbox.actor, caller])).hexdigest()[:32]
            self._run |= {"execution": self._host.execution, "conversation": f"caller-{whose}"}
        return slot

    def _sleep(self, seconds: float) -> None:
        if self._last and self._last.patience is None:
            self._gives_way()
        super()._sleep(seconds)

    async def answer(self, send: Callable[[Json | None], Awaitable[Reply]]) -> Json:
        """`send` makes the call, with the approver's arguments if it is given any."""

        async def run(permit: Permit) -> Reply:
            reply = await send(permit.applied_to(self._arguments) if permit.changes else None)
            if (
                self._last
                and self._last.receipt
                and not reply.ending
                and not _asks_for_more(reply.body)
            ):
                _kept(self._front.undelivered, self._last.receipt.id, reply.body, _MOST_UNDELIVERED)
            return reply

        reading = _Reading(self._scrub, self._arguments)
        try:
            answer = await self.arun(run, reading)
        except asyncio.CancelledError:
            if self._claiming:
                self._claiming.add_done_callback(self._call_off)
            raise
        if not isinstance(answer, Ran):
            return self._told(self._last.receipt if self._last else None, str(answer))
        reply: Reply = answer.returned
        is_observed = self.is_observed
        self._is_final = reading.outcome in ("confirmed", "errored") or (
            is_observed and reading.outcome == "unknown" and not reply.ending
        )
        if reading.outcome == "unknown" and reply.ending and not is_observed:
            return refusal(
                f"{reply.ending.reason} So this call may or may not have happened. Do not make it again. "
                f"A person must settle that.{self._page()}"
            )
        changes = answer.sentence and answer.sentence.receipt and answer.sentence.receipt.stands
        return _with_remark(reply.body, sentences.what_stands(changes or None).strip())

    def _call_off(self, _: object) -> None:
        """Its host has cancelled it at the gate, and a dispatcher would send it once it was approved."""
        actor, sql = self._host.actor, "SELECT oncebox.call_off(:lease, :actor)::text"
        self._front.note(
            lambda: self._front.outbox().run(
                lambda tx: tx.values(sql, lease=self._lease, actor=actor)
            )
        )

    def _told(self, receipt: Receipt | None, otherwise: str) -> Json:
        """The answer to a call that was not run."""
        if receipt is None:
            return refusal(otherwise)
        is_stopped = receipt.outcome == "conflict"
        self._is_final = self._key is not None if is_stopped else receipt.state in ENDED
        said = sentences.message_of(receipt, in_place=True)
        own = None if is_stopped else self._stored(receipt)
        repeat = self._slot.repeat if self._slot else None
        stands = sentences.what_stands(receipt.stands)
        if repeat == "late":
            how = "was carried out" if receipt.state == State.DONE else "ended in an error"
            return refusal(
                remark_on(
                    repeat,
                    said
                    if own is None
                    else f"That one {how}.{stands} Its answer was: {_text_of(own)}\n",
                )
            )
        if own is None:
            return refusal(said + ("" if self._is_final or is_stopped else self._page()))
        is_plain = receipt.repeat in (None, "rerun") or self._key is None
        remark = stands if is_plain else said
        if receipt.id not in self._front.undelivered and _MASK.search(json.dumps(own)):
            remark += " Values that might be secret are masked in this stored copy."
        return _with_remark(own, remark_on(repeat, remark.strip()))

    def _stored(self, receipt: Receipt) -> Json | None:
        """The server's own answer, if it is known and its client would take it."""
        if receipt.state not in (State.DONE, State.ERRORED):
            return None
        if whole := self._front.undelivered.get(receipt.id):
            return whole
        reply = receipt.reply or {}
        result = json.loads(reply["json"] if "json" in reply else dumps(reply.get("body")))
        if not (isinstance(result, dict) and "content" in result):
            return None
        if bool(result.get("isError")) != (receipt.state == State.ERRORED):
            return None  # A person or a lookup has ended it otherwise.
        if "outputSchema" in self._tool and not (
            result.get("isError") or "structuredContent" in result
        ):
            return None
        return {"result": result}

    def _page(self) -> str:
        receipt = self._last and self._last.receipt
        return f" Its page is {self._front.console_url()}/effects/{receipt.id}" if receipt else ""

    def mark(self, *, has_reached: bool) -> None:
        """Whether its answer has reached its caller. A cancellation that crossed the answer takes that back."""
        if not (self._is_final and self._claiming):
            return
        if has_reached and self._last and self._last.receipt:
            self._front.undelivered.pop(self._last.receipt.id, None)
        if self._key is None:
            self._claiming.add_done_callback(lambda _: self._mark_keyless(has_reached))
        elif has_reached:
            self._front.retry_ids.pop(self._retried, None)
        elif self._retried:
            self._front.retry_ids[self._retried] = self._run["retry_id"]

    def _mark_keyless(self, has_reached: bool) -> None:
        if slot := self._slot:
            marking = partial(mark_answered, key=slot.key, is_answered=has_reached)
            self._front.note(lambda: self._front.outbox().run(marking))


def _kept(cache: dict[Any, Any], key: object, value: Any, most: int) -> Any:
    if len(cache) >= most:
        del cache[next(iter(cache))]
    return cache.setdefault(key, value)


class _Reading(Reading):
    outcome: str | None = None

    def __init__(self, scrub: Callable[[str], str], arguments: object) -> None:
        self._scrub, self._arguments = scrub, arguments

    def ending_of_return(self, returned: Reply, payload: dict[str, Any]) -> Ending:
        ending = returned.ending or self._of_answer(returned.body, payload)
        self.outcome = ending.outcome
        return ending

    def _of_answer(self, body: Json, payload: Json) -> Ending:
        if _asks_for_more(body):
            return Ending("paused", "The server has asked its caller for more.")
        text, result = _text_of(body), body.get("result")
        is_error = result is None or result.get("isError") is True
        if result is None or len(json.dumps(result)) > MAX_STORED_BYTES * 0.9:
            cut = [] if result is None else ["The rest of this result was too large to keep."]
            result = _result(self._scrub(text[:9000])[:8000], *cut, is_error=is_error)
        ending = values.ending_of_return(plain(result, self._scrub), payload, is_error=is_error)
        if ending.outcome == "confirmed":
            return ending
        outcome = "unknown" if says_lost_answer(self._own_words(text)) else "errored"
        return replace(ending, outcome=outcome, reason="The server answered with an error.")  # type: ignore[arg-type]

    def _own_words(self, text: str) -> str:
        """Only these can show that the server lost an answer. A path or an argument that it quotes cannot."""
        text = text[:100_000]
        quoted = {line.strip() for line in _lines_in(self._arguments) if says_lost_answer(line)}
        for line in sorted(quoted, key=len, reverse=True):
            # A bare word may be the server's too, unless it stands in quotes.
            text = (
                text.replace(line, "")
                if re.search(r"\W", line)
                else re.sub(rf"['\"`]{line}['\"`]", "", text)
            )
        return re.sub(r"(?<![\w/])(/|[A-Z]:\\)\S+", "", text[:2000])


def _lines_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [line for each in parts for line in _lines_in(each)]
    return value.splitlines() if isinstance(value, str) else []


def _asks_for_more(body: Json) -> bool:
    """The tool has not finished, and its caller will make the call again with what it was asked for."""
    needs_a_visit = body.get("error", {}).get("code") == -32042
    return bool(needs_a_visit or body.get("result", {}).get("resultType") == "input_required")


def _text_of(body: Json) -> str:
    if "error" in body:
        return str(body["error"]["message"])
    blocks = body["result"].get("content")
    blocks = [each for each in blocks if isinstance(each, dict)] if isinstance(blocks, list) else []
    return "\n".join(str(each["text"]) for each in blocks if "text" in each)


def _result(*texts: str, is_error: bool) -> Json:
    return {"content": [{"type": "text", "text": text} for text in texts], "isError": is_error}


def refusal(text: str) -> Json:
    """It is an error, since a client would otherwise check it against the tool's output schema."""
    return {"result": _result(text, is_error=True)}


def _with_remark(body: Json, remark: str | None) -> Json:
    if not (remark and isinstance(body.get("result", {}).get("content"), list)):
        return body
    result = body["result"]
    return {"result": result | {"content": [*result["content"], {"type": "text", "text": remark}]}}
