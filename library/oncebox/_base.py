"""What every outbox can do once it can record and read, be it over SQL, HTTP or Django."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from oncebox._bindings import BoundKind, bind
from oncebox._event_keys import event_key
from oncebox._jsontext import dumps, loads
from oncebox._limits import checked_json
from oncebox._postgres.reading import no_such_effect
from oncebox.errors import InvalidInput, WaitTimeout
from oncebox.models import Decision, Effect, Intent, Key, KindInfo, Receipt
from oncebox.states import AT_REST
from oncebox.tools import Plan, Tools

EffectRef = int | Receipt | Effect
DEFAULT_DECISION = "default"
DEFAULT_TOOL_WAIT_SECONDS = 5.0
_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.01, 0.5


class _Recommendation(msgspec.Struct, forbid_unknown_fields=True):
    source: str = ""
    action: str = ""
    evidence: Any = None
    confidence: float = 0


class _Run(msgspec.Struct, forbid_unknown_fields=True):
    id: Annotated[str, msgspec.Meta(min_length=1, max_length=255)] | None = None
    step: str | float | None = None
    workflow: str | None = None
    tools_used: list[str] | None = None
    recommendations: list[_Recommendation] | None = None
    cost: float | None = None
    traceparent: str | None = None


class BaseOutbox(ABC):
    @abstractmethod
    def kinds(self) -> list[KindInfo]:
        """The kinds that this caller may record."""

    @abstractmethod
    def get(
        self, effect: EffectRef | None = None, *, kind: str | None = None, key: Key | None = None
    ) -> Effect | None:
        """A committed effect, by its id or receipt, or by its kind and idempotency key."""

    @abstractmethod
    def commit(self, intent: Intent) -> Receipt:
        """Record one effect in a transaction of its own."""

    @abstractmethod
    def note(self, run_id: Key, **note: Any) -> None:
        """Add to a run's trace: `step`, `workflow`, `tools_used`, `cost`, `outcome` or `value`."""

    @abstractmethod
    def _decide_plan(
        self, session: Any, key: str, effects: list[Intent], name: str, run: dict[str, Any] | None
    ) -> Decision: ...

    def wait(self, effect: EffectRef, timeout: float = 30.0) -> Effect:
        """Wait until a committed effect has ended or is in doubt, holding no connection meanwhile.

        Raises `WaitTimeout` after `timeout` seconds. The effect carries on regardless.
        """
        deadline = time.monotonic() + timeout
        pause = _FIRST_POLL_SECONDS
        while True:
            current = self.get(effect)
            if current is None:
                raise no_such_effect(effect_id(effect))
            if current.state in AT_REST:
                return current
            left = deadline - time.monotonic()
            if left <= 0:
                raise WaitTimeout(current)
            self._sleep(min(pause, left))
            pause = min(pause * 1.5, _SLOWEST_POLL_SECONDS)

    def await_receipt(self, receipt: Receipt, seconds: float) -> Receipt:
        """The receipt as it stands once its effect has ended, or once the time is up."""
        if seconds <= 0 or receipt.state in AT_REST:
            return receipt
        try:
            effect = self.wait(receipt, seconds)
        except WaitTimeout as timeout:
            effect = timeout.effect
        standing = ("state", "result", "reason", "reply", "correctable")
        return replace(receipt, **{name: getattr(effect, name) for name in standing})

    def plan(
        self,
        key: Key,
        bound: Mapping[str, Any] | None = None,
        *,
        kinds: Iterable[str] | None = None,
        name: str = DEFAULT_DECISION,
        run: Mapping[str, Any] | None = None,
    ) -> Plan[Decision]:
        """Tools that validate and collect. `plan.record(session)` then records the decision."""
        event = self._event(key, run)

        def decide(session: Any, effects: list[Intent], more: Mapping[str, Any]) -> Decision:
            return self._decide_plan(session, event, effects, name, {**(run or {}), **more} or None)

        return Plan(bind(self.kinds(), bound, kinds), event, decide)

    def tools(
        self,
        key: Key,
        bound: Mapping[str, Any] | None = None,
        *,
        kinds: Iterable[str] | None = None,
        run: Mapping[str, Any] | None = None,
        wait: float = DEFAULT_TOOL_WAIT_SECONDS,
    ) -> Tools:
        """Tools that commit each call, and wait up to `wait` seconds for its result."""
        return self.tools_for(bind(self.kinds(), bound, kinds), key, run, wait)

    def tools_for(
        self, kinds: list[BoundKind], key: Key, run: Mapping[str, Any] | None, wait: float
    ) -> Tools:
        event = self._event(key, run)

        def commit(kind: str, payload: dict[str, Any]) -> Receipt:
            return self.await_receipt(self.commit(Intent(kind, payload, event, run)), wait)

        return Tools(kinds, event, commit, self._run_async)

    def _event(self, key: Key, run: Mapping[str, Any] | None) -> str:
        """Checks what the integrator gave, since a framework may swallow an error in a tool."""
        try:
            msgspec.convert(loads(dumps(checked_json("run", run or {}))), _Run)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"Correct `run`: {error}.") from None
        return event_key(key)

    async def _run_async(self, call: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.to_thread(call, *arguments)

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)


def effect_id(effect: EffectRef) -> int:
    if isinstance(effect, Receipt | Effect):
        return effect.id
    try:
        return int(effect)
    except (TypeError, ValueError):
        raise InvalidInput(
            "An effect's id is a number. To find one by key, use get(kind=..., key=...)."
        ) from None
