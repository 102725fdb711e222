"""What every outbox can do once it can record and read, be it over SQL, HTTP or Django."""

import asyncio
import contextvars
import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any, Literal

import msgspec

from oncebox._blocks import framework_claims
from oncebox.errors import InvalidInput, NotFound, OnceboxError, Unavailable, WaitTimeout
from oncebox.guarding.kinds import Event, guarded_names, observes_any
from oncebox.shared import models
from oncebox.shared.bindings import BoundKind, bind
from oncebox.shared.claims import Claim, ClaimTerms, Ending
from oncebox.shared.jsontext import differing, dumps, loads
from oncebox.shared.limits import checked_event_key, checked_json, checked_name, found
from oncebox.shared.models import Decision, Effect, Intent, Key, KindInfo, Receipt
from oncebox.shared.reading import no_such_effect
from oncebox.shared.recording import PlannedCall, PlanVerdict
from oncebox.shared.tenants import checked_tenant, without_tenant
from oncebox.states import ANSWERABLE, AT_REST, State
from oncebox.tools import CheckedCall, Offer, Plan, Tools, by_name

EffectRef = int | Receipt | Effect
DEFAULT_TOOL_WAIT_SECONDS = 5.0
_MOST_WAITING_CALLS = 1000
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
    agent: _Name | None = None
    resumed: bool | None = None
    kinds: list[str] | None = None
    bound: list[str] | None = None
    on_doubt: Literal["stop", "review"] | None = None
    call_id: _Name | None = None
    retry_id: _Name | None = None
    caller: _Name | None = None


class BaseOutbox(ABC):
    # Whether each statement commits by itself, on a connection that gives up on a silent server.
    autocommits = False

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
        """A committed effect, by its id or receipt. By kind and key, it is the one that stands."""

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

    # A guard makes the next five calls, each in a transaction of its own.
    @abstractmethod
    def guarded_kinds(self) -> list[KindInfo]: ...

    @abstractmethod
    def declare(self, kind: str, keys: dict[str, Any]) -> KindInfo: ...

    @abstractmethod
    def claim(self, intent: Intent, terms: ClaimTerms) -> Claim: ...

    @abstractmethod
    def renew(self, leases: list[str], seconds: float) -> list[str]: ...

    @abstractmethod
    def end_attempt(self, lease: str, ending: Ending) -> str: ...

    @property
    @abstractmethod
    def address(self) -> str:
        """Equal for outboxes that record in the same place as the same caller. It holds no secret."""

    def require_own_commits(self) -> None:  # noqa: B027
        """Raise if the calling thread is in a transaction that would take a tool's work back with it."""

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

    @abstractmethod
    def _judge_planned(
        self, kind: str, payload: dict[str, Any], earlier: list[PlannedCall], run: Mapping[str, Any]
    ) -> PlanVerdict: ...

    def wait(
        self,
        effect: EffectRef | None = None,
        timeout: float = 30.0,
        *,
        kind: str | None = None,
        key: Key | None = None,
        tenant: Key | None = None,
    ) -> Effect:
        """Wait until a committed effect has ended, is accepted or is in doubt. It holds no connection.

        Raises `WaitTimeout` after `timeout` seconds. The effect carries on regardless.
        """

        def current() -> Effect:
            if effect is not None:
                return self._existing(effect)
            if (standing := self.get(kind=kind, key=key, tenant=tenant)) is None:
                raise NotFound(
                    f"No {kind} has that key. Check it, and that its transaction has committed."
                )
            return standing

        last = (
            self._poll(lambda: _if_in(AT_REST, current()), timeout, time.monotonic()) or current()
        )
        if last.state not in AT_REST:
            raise WaitTimeout(last)
        return last

    def commit_and_wait(
        self, intent: Intent, seconds: float | None, *, each_call: bool = True
    ) -> Receipt:
        """Record one effect, and wait for its result. `each_call` is false if the kind is known to lack it.

        Under `each_call`, the database must learn that a result has reached the model. Asking again
        under the same id tells it so.
        """
        asks_again = each_call and seconds != 0 and _is_from_a_model(intent)
        if asks_again:
            intent = replace(intent, run={"retry_id": models.fresh_id(), **(intent.run or {})})
        first = self.commit(intent)
        receipt = self.await_receipt(first, seconds, intent)
        if asks_again and first.state != receipt.state in (State.DONE, State.FAILED):
            # The result must reach the model regardless. An equal call is then taken for a loop once.
            with suppress(OnceboxError):
                self.commit(intent)
        return receipt

    def await_receipt(self, receipt: Receipt, seconds: float | None, intent: Intent) -> Receipt:
        """The receipt as it stands once its effect has ended, or the time is up.

        With None, that is after five seconds, or once the attempt that is running then has ended.
        """
        states = ANSWERABLE if _is_from_a_model(intent) else AT_REST
        if (seconds is not None and seconds <= 0) or receipt.state in states:
            return receipt
        if (effect := self._await_effect(receipt, states, seconds)) is None:
            return receipt
        if effect.state == State.PROPOSED and effect.run_at is None:
            logging.getLogger("oncebox").warning("Effect %s: %s", effect.id, effect.reason)
        standing = {name: getattr(effect, name) for name in ("state", "result", "reason", "reply")}
        # A racing delivery may have corrected it already. This one must hear the refusal all the same.
        is_refusal = effect.correctable or effect.followed_by is not None
        receipt = replace(receipt, **standing, correctable=is_refusal)
        if effect.revision == 1 or effect.erased:
            return receipt
        # A person or another run has replaced the payload during the wait.
        changed = sorted(differing(effect.payload, intent.payload))
        fields = {name: effect.payload.get(name) for name in changed}
        stands = {
            name: value for name, value in (receipt.stands or {}).items() if name != "payload"
        }
        return replace(receipt, stands=stands | ({"payload": fields} if fields else {}) or None)

    def _await_effect(
        self, receipt: Receipt, states: frozenset[State], seconds: float | None
    ) -> Effect | None:
        """Wait for the effect. An outage returns None and does not raise, since the effect is recorded."""
        began, limit = time.monotonic(), DEFAULT_TOOL_WAIT_SECONDS if seconds is None else seconds

        def ended(look: Callable[[], Effect | None]) -> Effect | None:
            with suppress(Unavailable, NotFound):
                return _if_in(states, look())
            return None

        def past_its_attempt() -> Effect | None:
            effect = self._existing(receipt)
            is_alive = effect.state == State.RUNNING and effect.due_at is not None
            return None if is_alive and seconds is None else effect

        at_rest = partial(ended, partial(self._receipt_at_rest, receipt))
        with suppress(Unavailable, NotFound):
            return (
                ended(partial(self._receipt_soon_at_rest, receipt, limit))
                or self._poll(at_rest, limit, began)
                or self._poll(past_its_attempt, math.inf, began)
            )
        return None

    def _poll(
        self, look: Callable[[], Effect | None], seconds: float, began: float
    ) -> Effect | None:
        """Poll until `look` finds something. The pauses grow, and add at most a sixth to the wait."""
        while (seen := look()) is None and (waited := time.monotonic() - began) < seconds:
            pause = min(max(waited / 6, _QUICKEST_POLL_SECONDS), _SLOWEST_POLL_SECONDS)
            self._sleep(min(pause, seconds - waited))
        return seen

    def _existing(self, effect: EffectRef) -> Effect:
        if (current := self.get(effect)) is None:
            raise no_such_effect(effect_id(effect))
        return current

    def _receipt_at_rest(self, receipt: Receipt) -> Effect | None:
        return self._existing(receipt)

    def _receipt_soon_at_rest(self, receipt: Receipt, seconds: float) -> Effect | None:
        return None

    def plan(
        self,
        key: Key,
        bound: Mapping[str, Any] | None = None,
        *,
        kinds: Iterable[str] | None = None,
        name: str = models.DEFAULT_DECISION,
        run: Mapping[str, Any] | None = None,
        tenant: Key | None = None,
        resumed: bool = False,
    ) -> Plan[Decision]:
        """Tools that validate and collect. `plan.record(session)` then records the decision."""
        event, owner, known = self._event(key, run), checked_tenant(tenant), self.kinds()
        offered = bind(known, bound, kinds, owner)
        claims = _narrowing(offered, known) | _run_of_block(run, name, resumed)

        def decide(session: Any, effects: list[Intent], more: Mapping[str, Any]) -> Decision:
            # By now the model has finished, and cannot be asked whether a doubtful call is meant.
            whole = {**claims, "on_doubt": "review", **more}
            decision = self._decide_plan(session, event, effects, name, whole, owner)
            if effects and not decision.created:
                logging.getLogger("oncebox").warning(
                    "A plan with %s was not recorded, since its event has a decision named %s already. "
                    "That is right for a rerun. Another agent's plan needs a `name` of its own.",
                    ", ".join(each.kind for each in effects),
                    name,
                )
            return decision

        def judge(kind: str, payload: dict[str, Any], earlier: list[PlannedCall]) -> PlanVerdict:
            outbox = self.for_a_call()
            return outbox._judge_planned(kind, payload, earlier, {"bound": claims.get("bound")})  # noqa: SLF001

        return Plan(offered, event, decide, judge, self._run_async)

    def tools(
        self,
        key: Key,
        bound: Mapping[str, Any] | None = None,
        *,
        kinds: Iterable[str] | None = None,
        run: Mapping[str, Any] | None = None,
        wait: float | None = None,
        tenant: Key | None = None,
        name: str = models.DEFAULT_DECISION,
        resumed: bool = False,
    ) -> Tools:
        """Tools that commit each call, and wait up to `wait` seconds for its result.

        By default they wait five seconds, and then for as long as an attempt is running.
        Two agents on one event each give a `name`. With `resumed`, the run knows its event's earlier answers.
        """
        listed = None if kinds is None else [kinds] if isinstance(kinds, str) else list(kinds)
        own_run = _run_of_block(run, name, resumed)
        narrowed = {} if listed is None else {"kinds": sorted({*listed, *guarded_names()})}
        event = self.event(key, narrowed | own_run, tenant, wait)

        def offer(outbox: BaseOutbox) -> Offer:
            known = outbox.kinds()
            only_guarded = guarded_names() - {kind.name for kind in known}
            only = listed and [each for each in listed if each not in only_guarded]
            offered = bind(known, bound, only, event.tenant)
            return self._offer(offered, replace(event, run=_narrowing(offered, known) | own_run))

        # While a guard observes, a database that is down must not keep the agent from running. And a
        # block that may be only for guards must not fail for want of other kinds' bound fields.
        if observes_any(self) or (guarded_names() and not (bound or listed)):
            return Tools(event, lambda: offer(self.for_a_call()), self._run_async)
        made = offer(self)
        return Tools(event, lambda: made, self._run_async)

    def event(
        self, key: Key, run: Mapping[str, Any], tenant: Key | None, wait: float | None = None
    ) -> Event:
        return Event(self, self._event(key, run), run, checked_tenant(tenant), wait)

    def tools_for(
        self,
        kinds: list[BoundKind],
        key: Key,
        run: Mapping[str, Any] | None,
        wait: float | None,
        tenant: str | None = None,
    ) -> Tools:
        """Tools for kinds that are already bound. The rule for repeats applies if `run` has an execution."""
        event = self.event(key, run or {}, tenant, wait)
        made = self._offer(kinds, event)
        return Tools(event, lambda: made, self._run_async)

    def _offer(self, kinds: list[BoundKind], event: Event) -> Offer:
        run, wait, tenant = event.run or None, event.wait, event.tenant

        def commit(call: CheckedCall) -> Receipt:
            kind, claims = call.kind.kind, run
            if run and run.get("execution"):
                own = {} if call.call_id is None else {"call_id": call.call_id}
                claims = {**run, **framework_claims(kind.name), **own}
            soon = time.time() + (DEFAULT_TOOL_WAIT_SECONDS if wait is None else wait)
            is_for_later = call.run_at is not None and call.run_at.timestamp() > soon
            intent = Intent(kind.name, call.payload, event.key, claims, call.run_at, tenant)
            return self.for_a_call().commit_and_wait(
                intent if kind.per_tenant else without_tenant(intent),
                0 if is_for_later else wait,
                each_call=kind.each_call,
            )

        return Offer(by_name(kinds, event.key), commit)

    def for_a_call(self) -> "BaseOutbox":
        """The outbox on which a tool's call can record, wherever its framework runs it."""
        return self

    def for_a_guard(self) -> "BaseOutbox":
        """The outbox on which a guard's own threads make its requests."""
        return self.for_a_call()

    def _event(self, key: Key, run: Mapping[str, Any] | None) -> str:
        """Check the key and the run now, since a framework may swallow an error that is raised in a tool."""
        try:
            msgspec.convert(loads(dumps(checked_json("run", run or {}))), _Run)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"Correct `run`: {error}.") from None
        for field in ("execution", "agent", "conversation"):
            found(f"run.{field}", (run or {}).get(field) or "")
        return checked_event_key(key)

    async def _run_async(self, call: Callable[..., Any], *arguments: Any) -> Any:
        run = contextvars.copy_context().run
        return await asyncio.wrap_future(
            _waiting_threads(os.getpid()).submit(run, call, *arguments)
        )

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)


@cache
def _waiting_threads(process_id: int) -> ThreadPoolExecutor:
    """Calls wait here, since the application needs its loop's few threads, as for DNS lookups.

    A forked process lacks its parent's threads, so each has a pool of its own.
    """
    return ThreadPoolExecutor(_MOST_WAITING_CALLS, "oncebox")


def effect_id(effect: EffectRef) -> int:
    if isinstance(effect, Receipt | Effect):
        return effect.id
    try:
        return int(effect)
    except (TypeError, ValueError):
        raise InvalidInput(
            "An effect's id is a number. To find one by key, use get(kind=..., key=...)."
        ) from None


def _if_in(states: frozenset[State], effect: Effect | None) -> Effect | None:
    return effect if effect and effect.state in states else None


def _is_from_a_model(intent: Intent) -> bool:
    return (intent.run or {}).get("execution") is not None


def _run_of_block(run: Mapping[str, Any] | None, name: str, resumed: bool) -> dict[str, Any]:
    """The `run` that a block's calls are recorded with, without the values that are the default anyway."""
    if not checked_name("name", name).strip():
        raise InvalidInput("The name is empty. Name the agent, or leave the name out.")
    claims = {"agent": None if name == models.DEFAULT_DECISION else str(name), "resumed": resumed}
    given = {field: value for field, value in (run or {}).items() if value is not None}
    return {"execution": models.fresh_id(), **{f: v for f, v in claims.items() if v}, **given}


def _narrowing(offered: list[BoundKind], known: list[KindInfo]) -> dict[str, Any]:
    """The fields of `run` that say what a block could not have recorded."""
    is_narrowed = len(offered) < len(known) or any(each.is_follow_up for each in known)
    claims = {
        "kinds": [*(each.kind.name for each in offered), *guarded_names()] if is_narrowed else None,
        "bound": [field for each in offered for field in each.fixed_by_caller],
    }
    return {field: value for field, value in claims.items() if value}
