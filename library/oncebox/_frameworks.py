"""What the guards of all frameworks share: their kinds, their event, and the checks on their names."""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import Any

from pydantic import SecretStr

from oncebox._base import BaseOutbox
from oncebox._blocks import call_id_of, current_block, has_block
from oncebox.async_outbox import AsyncOutbox
from oncebox.errors import InvalidFunction, NoBlock, OnceboxError, suggest
from oncebox.guarding.calls import Answer, GuardedCall, is_awaiting_approval
from oncebox.guarding.keeper import cause_of, log
from oncebox.guarding.kinds import Event, GuardedKind, observes_any
from oncebox.outbox import Outbox
from oncebox.shared.bindings import read_arguments
from oncebox.shared.database import find_url
from oncebox.shared.jsontext import dumps
from oncebox.shared.models import Key, Sentence, fresh_id
from oncebox.shared.schemas import Shape
from oncebox.tools import Tools

Writes = Iterable[str] | Mapping[str, Mapping[str, Any] | None]


def event_for(kind: GuardedKind, find: Callable[[], Event]) -> Event | None:
    """A guard that observes must change nothing, so where it has no event its tool just runs."""
    try:
        return find()
    except Exception as error:
        # Many frameworks swallow a tool's exception, so it is logged in either case.
        log.error("The guard of %s has no event: %s", kind.name, cause_of(error))
        if kind.asks_to_observe and not kind.was_seen_enforced:
            return None
        raise


def event_of_block(kind: GuardedKind) -> Event:
    if not has_block():
        raise NoBlock(
            f"{kind.name} is guarded and was called outside a block, so it was not run. Run the agent, and "
            "read its whole stream, inside `with outbox.tools(key):`, or give its Guard a `key`. A thread "
            "of your own needs contextvars.copy_context()."
        )
    block = current_block(kind.name)
    if not isinstance(block, Tools):
        raise NoBlock(
            f"{kind.name} is guarded and runs at once, so it cannot be planned. Use outbox.tools()."
        )
    return block.event


def _source_of(body: object) -> str | None:
    named = body if hasattr(body, "__qualname__") else type(body)
    return None if body is None else f"{named.__module__}.{getattr(named, '__qualname__', '')}"


@cache
def _outbox_at(url: str) -> Outbox:
    return Outbox(url)


class FrameworkGuard:
    """Guards the tools that `writes` names. That is a list, or a mapping from each name to its kind's keys.

    Calls are for the event of the open block. Where none can be opened, `key` takes the framework's
    context and returns the event's key. `run` and `tenant` do likewise, and `outbox` is where to record.
    With `pause`, a call that needs a person pauses the run. Further keys apply to every tool.
    """

    def __init__(
        self,
        writes: Writes,
        *,
        pause: bool = False,
        key: Callable[[Any], Key] | None = None,
        run: Callable[[Any], Mapping[str, Any]] | None = None,
        tenant: Callable[[Any], Key | None] | None = None,
        outbox: BaseOutbox | AsyncOutbox | None = None,
        **keys: Any,
    ) -> None:
        if not isinstance(writes, Mapping):
            writes = dict.fromkeys([writes] if isinstance(writes, str) else writes)
        if not all(isinstance(name, str) for name in writes):
            raise InvalidFunction('`writes` has the names of tools, as in ["refund"].')
        self._kinds = {n: GuardedKind.of(n, {**keys, **(own or {})}) for n, own in writes.items()}
        if len({kind.name for kind in self._kinds.values()}) < len(self._kinds):
            raise InvalidFunction("Two tools of `writes` have one kind. Give each its own `name`.")
        if key is None and (run or tenant or outbox):
            raise InvalidFunction("`run`, `tenant` and `outbox` go with `key`. Give that too.")
        if not (key is None or callable(key)):
            raise InvalidFunction("`key` is a function that reads the framework's context.")
        self._pause, self._key, self._run, self._tenant = pause, key, run, tenant
        self._outbox = outbox.for_guards if isinstance(outbox, AsyncOutbox) else outbox
        self._executions: dict[int, str] = {}
        self._missed: set[str] = set()

    def _require_tools(self, names: Collection[str], *, may_vary: bool = False) -> None:
        """A misspelt name would leave its tool unguarded. With `may_vary`, the tool may yet be offered."""
        for name in self._kinds.keys() - names - self._missed:
            fault = f"The agent has no tool {name} to guard. {suggest(name, names)}"
            kind = self._kinds[name]
            if not (may_vary or (kind.asks_to_observe and not kind.was_seen_enforced)):
                raise InvalidFunction(fault)
            self._missed.add(name)
            log.warning("%s It is guarded if it is offered later.", fault)
        if self._key:
            try:
                observes_any(self._own_outbox())
            except OnceboxError as error:  # The call itself will say so, if it must.
                log.debug("%s", error)

    def _call(
        self,
        name: str,
        arguments: Mapping[str, Any],
        schema: dict[str, Any] | None,
        call_id: str | None,
        context: Any,
        *,
        resumed: bool,
        body: object,
    ) -> GuardedCall:
        """`body` is the tool's function, or else the tool itself."""
        kind = self._kinds[name]

        def find_event() -> Event:
            event, source = (
                self._event(context) if self._key else event_of_block(kind),
                _source_of(body),
            )
            if (
                source
                and (other := event.owners.setdefault(("source", kind.name), source)) != source
            ):
                raise InvalidFunction(
                    f"{other} and {source} are both guarded as {kind.name}, and a call of one would be taken "
                    "for a repeat of the other. Give one of them another `name`."
                )
            return event

        event = event_for(kind, find_event)
        claims = {"call_id": call_id_of(call_id), "resumed": resumed}
        # A model may write 5 as "5", which the framework reads as the same call.
        read = read_arguments(dict(arguments), Shape(schema, [schema])) if schema else {}
        given = {field: read.get(field, value) for field, value in arguments.items()}
        for field, described in ((schema or {}).get("properties") or {}).items():
            if isinstance(given.get(field), str) and '"format":"password"' in dumps(described):
                given[field] = SecretStr(given[field])
        return GuardedCall(kind, event, given, schema, {n: v for n, v in claims.items() if v})

    def _own_outbox(self) -> BaseOutbox:
        return self._outbox or _outbox_at(find_url())

    def _event(self, context: Any) -> Event:
        assert self._key
        run = {
            "execution": self._execution_of(context),
            **(self._run(context) if self._run else {}),
        }
        tenant = self._tenant(context) if self._tenant else None
        return self._own_outbox().event(self._key(context), run, tenant)

    def _execution_of(self, context: Any) -> str:
        """An id for the run of the agent that this context belongs to."""
        raise NotImplementedError

    def _id_of(self, made_for_each_run: object) -> str:
        place = id(made_for_each_run)
        if (fresh := fresh_id()) == self._executions.setdefault(place, fresh):
            weakref.finalize(made_for_each_run, self._executions.pop, place)
        return self._executions[place]

    def _must_pause(self, answer: Answer) -> dict[str, Any] | None:
        """What the application is told of the pause, if the run is to pause."""
        receipt = answer.receipt if isinstance(answer, Sentence) else None
        if not (self._pause and receipt and is_awaiting_approval(receipt)):
            return None
        return {"effect_id": receipt.id, "kind": receipt.kind, "reason": receipt.reason}
