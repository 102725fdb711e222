"""What every outbox can do once it can record and read, be it over SQL, HTTP or Django."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import msgspec

from oncebox._bindings import BoundKind, bind
from oncebox._event_keys import event_key
from oncebox._jsontext import differing, dumps, loads
from oncebox._limits import checked_json
from oncebox._postgres.reading import no_such_effect
from oncebox._tenants import checked_tenant
from oncebox.errors import InvalidInput, WaitTimeout
from oncebox.models import Decision, Effect, Intent, Key, KindInfo, Receipt
from oncebox.states import AT_REST
from oncebox.tools import FunctionCall, Plan, Tools

EffectRef = int | Receipt | Effect
DEFAULT_DECISION = "default"
DEFAULT_TOOL_WAIT_SECONDS = 5.0
_QUICKEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.002, 0.5
_Name = Annotated[str, msgspec.Meta(max_length=255, pattern=r"\S")]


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
    conversation: _Name | None = None
    execution: _Name | None = None


class BaseOutbox(ABC):
    @abstractmethod
    def kinds(self) -> list[KindInfo]:
        """The kinds that this caller may record."""

    @abstractmethod
    def get(
        self,
        effect: EffectRef | None = None,
        *,
        kind: str | None = None,
        key: Key | None = None,
        tenant: Key | None = None,
    ) -> Effect | None:
        """A committed effect, by its id or receipt, or by its kind and key."""

    @abstractmethod
    def effects(
        self, *, conversation: Key, kind: str | None = None, tenant: Key | None = None
    ) -> list[Effect]:
        """A conversation's committed effects, oldest first."""

    @abstractmethod
    def commit(self, intent: Intent) -> Receipt:
        """Record one effect in a transaction of its own."""

    @abstractmethod
    def note(self, run_id: Key, *, tenant: Key | None = None, **note: Any) -> None:
        """Add to a run's trace: `step`, `workflow`, `tools_used`, `cost`, `outcome` or `value`."""

    @abstractmethod
    def _decide_plan(
        self,
        session: Any,
        key: str,
        effects: list[Intent],
        name: str,
        run: dict[str, Any] | None,
        tenant: str | None,
    ) -> Decision: ...

    def wait(self, effect: EffectRef, timeout: float = 30.0) -> Effect:
        """Wait until a committed effect has ended, is accepted or is in doubt. It holds no connection.

        Raises `WaitTimeout` after `timeout` seconds. The effect carries on regardless.
        """
        if (
            current := self._poll(partial(self._at_rest, effect), timeout, time.monotonic())
        ) is None:
            current = self._existing(effect)
        if current.state not in AT_REST:
            raise WaitTimeout(current)
        return current

    def await_receipt(
        self, receipt: Receipt, seconds: float, payload: Mapping[str, Any] | None = None
    ) -> Receipt:
        """The receipt as it stands once its effect has ended, or once the time is up.

        `payload` is the call's own. A person or another run may replace it during the wait.
        """
        if seconds <= 0 or receipt.state in AT_REST:
            return receipt
        began = time.monotonic()
        effect = (
            self._receipt_soon_at_rest(receipt, seconds)
            or self._poll(partial(self._receipt_at_rest, receipt), seconds, began)
            or self._existing(receipt)
        )
        standing = ("state", "result", "reason", "reply", "correctable")
        receipt = replace(receipt, **{name: getattr(effect, name) for name in standing})
        if payload is None or effect.revision == 1 or effect.erased:
            return receipt
        fields = {
            name: effect.payload.get(name) for name in sorted(differing(effect.payload, payload))
        }
        stands = {
            name: value for name, value in (receipt.stands or {}).items() if name != "payload"
        }
        return replace(receipt, stands=stands | ({"payload": fields} if fields else {}) or None)

    def _poll(
        self, look: Callable[[], Effect | None], seconds: float, began: float
    ) -> Effect | None:
        """It looks less often as time passes, and so adds at most a sixth to the wait."""
        while (found := look()) is None and (waited := time.monotonic() - began) < seconds:
            pause = min(max(waited / 6, _QUICKEST_POLL_SECONDS), _SLOWEST_POLL_SECONDS)
            self._sleep(min(pause, seconds - waited))
        return found

    def _existing(self, effect: EffectRef) -> Effect:
        if (current := self.get(effect)) is None:
            raise no_such_effect(effect_id(effect))
        return current

    def _at_rest(self, effect: EffectRef) -> Effect | None:
        current = self._existing(effect)
        return current if current.state in AT_REST else None

    def _receipt_at_rest(self, receipt: Receipt) -> Effect | None:
        return self._at_rest(receipt)

    def _receipt_soon_at_rest(self, receipt: Receipt, seconds: float) -> Effect | None:
        return None

    def plan(
        self,
        key: Key,
        bound: Mapping[str, Any] | None = None,
        *,
        kinds: Iterable[str] | None = None,
        name: str = DEFAULT_DECISION,
        run: Mapping[str, Any] | None = None,
        tenant: Key | None = None,
    ) -> Plan[Decision]:
        """Tools that validate and collect. `plan.record(session)` then records the decision."""
        event, owner = self._event(key, run), checked_tenant(tenant)

        def decide(session: Any, effects: list[Intent], more: Mapping[str, Any]) -> Decision:
            return self._decide_plan(
                session, event, effects, name, {**(run or {}), **more} or None, owner
            )

        return Plan(bind(self.kinds(), bound, kinds, owner), event, decide)

    def tools(
        self,
        key: Key,
        bound: Mapping[str, Any] | None = None,
        *,
        kinds: Iterable[str] | None = None,
        run: Mapping[str, Any] | None = None,
        wait: float = DEFAULT_TOOL_WAIT_SECONDS,
        tenant: Key | None = None,
    ) -> Tools:
        """Tools that commit each call, and wait up to `wait` seconds for its result."""
        owner = checked_tenant(tenant)
        offered = bind(self.kinds(), bound, kinds, owner)
        return self.tools_for(offered, key, run, wait, new_execution(), owner)

    def tools_for(
        self,
        kinds: list[BoundKind],
        key: Key,
        run: Mapping[str, Any] | None,
        wait: float,
        execution: str | None = None,
        tenant: str | None = None,
    ) -> Tools:
        """`execution` is used unless `run` has one. A kind with no use for it keeps its run as given."""
        event = self._event(key, run)
        marked = {**(run or {}), "execution": (run or {}).get("execution") or execution}
        uses_it = {each.kind.name for each in kinds if each.kind.several or each.kind.may_correct}

        def commit(
            kind: str, payload: dict[str, Any], function: FunctionCall | None = None
        ) -> Receipt:
            outbox, run_at = (self._for_functions(), function.run_at) if function else (self, None)
            claims = marked if execution and (function or kind in uses_it) else run
            receipt = outbox.commit(Intent(kind, payload, event, claims, run_at, tenant))
            is_for_later = run_at is not None and run_at.timestamp() > time.time() + wait
            return outbox.await_receipt(receipt, 0 if is_for_later else wait, payload)

        return Tools(kinds, event, commit, self._run_async)

    def _for_functions(self) -> "BaseOutbox":
        """The outbox on which a decorated function can record, wherever its framework runs it."""
        return self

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


def new_execution() -> str:
    return str(uuid.uuid4())
