"""One guarded call: win the attempt or learn why not, run the tool, and store how it ended.

This is written once, without `async`. An async tool's call runs it through the greenlet bridge.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from oncebox.errors import (
    InvalidFunction,
    InvalidInput,
    InvalidPayload,
    OnceboxError,
    Unavailable,
    UnknownKind,
)
from oncebox.guarding import values
from oncebox.guarding.keeper import cause_of, keeper_of, log
from oncebox.guarding.kinds import Event, GuardedKind
from oncebox.shared import claims, sentences, tracing
from oncebox.shared.bindings import model_schema
from oncebox.shared.claims import Claim, ClaimTerms, Ending, Mode
from oncebox.shared.database import PATIENCE_SECONDS
from oncebox.shared.jsontext import differing, dumps, loads
from oncebox.shared.models import Call, Entry, Intent, Receipt, Sentence, fresh_id
from oncebox.shared.secrets import Scrubber
from oncebox.shared.tenants import plain_key, without_tenant
from oncebox.shared.transactions import await_from_bridge, run_bridged
from oncebox.states import State

T = TypeVar("T")
# While observing, a call waits this long for its claim, and this long in all.
_OBSERVED_CLAIM_SECONDS, _OBSERVED_SECONDS = 0.15, 0.18
_MOST_OBSERVED_BACKLOG = 1000
_SETTLING_SECONDS = 5
_QUICKEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.005, 0.5
_NEVER_STARTED = Ending("not_sent", "Its caller did not hear that it had won the attempt.")
REMOVED = object()
# These are the calls from within whose tools the current code was started.
_outer: ContextVar[tuple["GuardedCall", ...]] = ContextVar("oncebox_outer", default=())


@dataclass(frozen=True, slots=True)
class Permit:
    """`changes` has the arguments that an approver has corrected, or has REMOVED."""

    changes: dict[str, Any]
    call: Call

    def applied_to(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {n: v for n, v in {**arguments, **self.changes}.items() if v is not REMOVED}


_UNGUARDED = Permit({}, Call())


@dataclass(frozen=True, slots=True)
class Ran:
    """The tool ran for this call. If it was corrected, `sentence` tells the model so, with the result."""

    returned: Any
    sentence: Sentence | None = None


@dataclass(frozen=True, slots=True)
class Replayed:
    """What the tool returned to an earlier run of this very call."""

    result: Any
    is_error: bool
    reply: dict[str, Any]


Answer = Ran | Replayed | Sentence


class Reading:
    """How a framework shows a tool's result, its error and a pause. This one is a plain function's."""

    def result_of(self, returned: Any) -> Any:
        return returned

    def ending_of_return(self, returned: Any, payload: dict[str, Any]) -> Ending:
        return values.ending_of_return(self.result_of(returned), payload)

    def ending_of_error(self, error: BaseException, kind: GuardedKind) -> Ending:
        # These are known by name, since a guarded function may run under any framework.
        names = {each.__name__ for each in type(error).__mro__}
        if names & {"GraphInterrupt", "ApprovalRequired", "CallDeferred"}:
            return PAUSED
        if "ParentCommand" in names:
            return Ending("confirmed", reply={"truncated": True})
        return values.ending_of_error(error, kind.promises)


PAUSED = Ending("paused", "Its tool has paused the run.")


class GuardedCall:
    """With no `event`, the tool runs unrecorded. That is only for a guard that observes."""

    def __init__(
        self,
        kind: GuardedKind,
        event: Event | None,
        arguments: Mapping[str, Any],
        schema: dict[str, Any] | None,
        run: Mapping[str, Any],
    ) -> None:
        self._kind, self._arguments, self._schema = kind, arguments, schema
        self._event = event
        self.receiver: object = None  # For a method, this is its `self`.
        self._run = {**(event.run if event else {}), **run}
        self._lease = fresh_id()
        self._hidden = Scrubber()
        self._payload = values.payload_of(arguments, self._hidden) if event else {}
        self._permitted: dict[str, Any] | None = None
        self._has_inner_guard = False
        self._claiming: Future[Claim] | None = None
        self._is_async = self._may_block = False
        self._settling_seconds: float = _SETTLING_SECONDS

    @property
    def is_observed(self) -> bool:
        return self._event is None or self._kind.is_observed(self._event.outbox)

    async def arun(self, tool: Callable[[Permit], Awaitable[Any]], reading: Reading) -> Answer:
        self._is_async = True
        return await run_bridged(self.run, lambda permit: await_from_bridge(tool(permit)), reading)

    async def awaits_approval(self) -> bool:
        """Records the call without running it, for a framework that asks this first."""
        self._is_async = True
        if self._event is None or self.is_observed:
            return False
        with suppress(InvalidPayload):
            receipt = (await run_bridged(self._enforce, self._event, "ask")).receipt
            return is_awaiting_approval(receipt)
        return False

    def run(self, tool: Callable[[Permit], Any], reading: Reading) -> Answer:
        if (event := self._event) is None:
            return Ran(tool(_UNGUARDED))
        for outer in _outer.get():
            if outer._is_around(self):  # noqa: SLF001
                return Ran(tool(_UNGUARDED))
            if outer._permitted is not None and outer._kind.name == self._kind.name:  # noqa: SLF001
                event = replace(
                    event, wait=event.wait or 0
                )  # It must not wait for the call that it is within.
        self._require_same_objects(event)
        try:
            claim = self._begin(event)
        except InvalidPayload as error:
            return Sentence(sentences.correctable(error))
        if claim and claim.next != "run":
            return _answer_from(claim)
        permit = self._permit(claim)
        receipt, span = claim.receipt if claim else None, None
        if claim and receipt:
            number = claim.attempt or 1
            span = tracing.begin_attempt(
                receipt.kind, receipt.id, number, receipt.tenant, self._run
            )
        token, self._permitted = _outer.set((*_outer.get(), self)), permit.applied_to(self._payload)
        try:
            returned = tool(permit)
        except BaseException as error:
            ending = _ending(partial(reading.ending_of_error, error, self._kind))
            tracing.end_attempt(span, ending.outcome)
            self._finish(event, ending, waits=isinstance(error, Exception))
            raise
        finally:
            _outer.reset(token)
            self._permitted = None
        ending = _ending(partial(reading.ending_of_return, returned, self._payload))
        tracing.end_attempt(span, ending.outcome)
        self._finish(event, ending, waits=True)
        if not permit.changes or ending.outcome == "paused":
            return Ran(returned)
        return Ran(returned, _told_of_changes(receipt, permit, ending))

    def _is_around(self, inner: "GuardedCall") -> bool:
        """Whether that is this very call, on its way through a second guard of the same tool."""
        if self._permitted is None or self._has_inner_guard or inner._kind.name != self._kind.name:  # noqa: SLF001
            return False
        self._has_inner_guard = all(inner._payload.get(n) == v for n, v in self._permitted.items())  # noqa: SLF001
        return self._has_inner_guard

    def _require_same_objects(self, event: Event) -> None:
        """Calls that differ only in what is not stored would be taken for one."""
        live = {name: each for name, each in self._arguments.items() if name not in self._payload}
        live |= {} if self.receiver is None else {"self": self.receiver}
        is_each_meant = (
            self._kind.keys.get("each_call") or self._kind.keys.get("repeat") == "upsert"
        )
        if not live or is_each_meant or values.is_stand_in(self._payload) or self.is_observed:
            return
        earlier = event.owners.setdefault((self._kind.name, dumps(self._payload)), live)
        for name in (name for name, each in live.items() if earlier.get(name, each) is not each):
            raise InvalidFunction(
                f"{self._kind.name} was not run. It differs from an earlier call only in `{name}`, which "
                "cannot be stored, so it would pass for a repeat. Give the tool an id as well."
            )

    def _begin(self, event: Event) -> Claim | None:
        """None means that the call is observed, and runs without the database's answer."""
        entry = Entry(self._kind.name, self._payload, run=self._run, tenant=event.tenant)
        with tracing.Recording([entry]) as traced:
            self._run, claim = entry.run or {}, None
            is_observed = self._kind.is_observed(event.outbox)
            if is_observed:
                claim = self._observe(event)
            if not is_observed or (claim and claim.next == "switch"):
                claim = self._enforce(event, "claim")
            traced.answered([claim.receipt] if claim and claim.receipt else [])
        return claim

    def _observe(self, event: Event) -> Claim | None:
        keeper, began = keeper_of(event.outbox), time.monotonic()
        if keeper.backlog > _MOST_OBSERVED_BACKLOG:
            log.warning("A call of %s is not recorded: the database is slow.", self._kind.name)
            return None
        self._claiming, claim = keeper.submit(partial(self._ask, event, "observe")), None
        try:
            with suppress(Exception):
                claim = self._wait(self._claiming, _OBSERVED_CLAIM_SECONDS)
        except BaseException:
            self._finish(event, _NEVER_STARTED, waits=False)
            raise
        if claim is None or claim.next != "switch":
            self._settling_seconds = _OBSERVED_SECONDS - (time.monotonic() - began)
        return claim if claim and claim.next in ("run", "switch") else None

    def _enforce(self, event: Event, mode: Mode) -> Claim:
        """Ask until the call has won its attempt, or has its answer, or has waited long enough."""
        began = time.monotonic()
        try:
            event.outbox.require_own_commits()
            self._may_block = not self._is_async and event.outbox.for_a_guard().autocommits
            keeper, ask = keeper_of(event.outbox), partial(self._ask, event, mode)
            while True:
                self._claiming = keeper.submit(ask, may_block=self._may_block)
                claim = self._wait(self._claiming, PATIENCE_SECONDS)
                waited = time.monotonic() - began
                if claim.next != "wait" or waited >= _patience(claim, event.wait):
                    return claim
                self._sleep(min(max(waited / 6, _QUICKEST_POLL_SECONDS), _SLOWEST_POLL_SECONDS))
        except BaseException as error:
            # The claim may have committed all the same, and would be in doubt once its lease ran out.
            if self._claiming and not self._claiming.cancel():
                self._claiming.add_done_callback(partial(self._give_back, event))
            if isinstance(error, Unavailable | TimeoutError):
                cause = cause_of(error) if isinstance(error, Unavailable) else _TOO_SLOW
                raise Unavailable(f"{self._kind.name} was not run. {cause}") from error
            raise

    def _give_back(self, event: Event, claiming: Future[Claim]) -> None:
        error = claiming.exception()
        if isinstance(error, Unavailable) or (not error and claiming.result().next == "run"):
            keeper = keeper_of(event.outbox)
            keeper.submit(partial(keeper.settle, event.outbox, self._lease, _NEVER_STARTED))

    def _ask(self, event: Event, mode: Mode) -> Claim:
        try:
            return self._claim(event, mode)
        except UnknownKind:  # A catalog has been applied that removed it, or the database is new.
            keeper_of(event.outbox).declared.pop(self._kind.name, None)
            return self._claim(event, mode)
        except InvalidInput:
            # A guard whose keys are refused must still learn that its kind is enforced.
            if mode == "observe" and not self._kind.learn_mode(event.outbox):
                return Claim(None, "switch", 0, False, None, None, None)
            raise

    def _claim(self, event: Event, mode: Mode) -> Claim:
        keeper, name = keeper_of(event.outbox), self._kind.name
        intent = Intent(name, self._payload, event.key, self._run, tenant=event.tenant)
        if not self._kind.declared(event.outbox, self._described).per_tenant:
            intent = without_tenant(intent)
        known_as = hash((name, event.tenant, event.key, getattr(event.outbox, "actor", None)))
        terms = ClaimTerms(self._lease, claims.LEASE_SECONDS, mode, keeper.earlier_lease(known_as))
        claim = event.outbox.for_a_guard().claim(intent, terms)
        keeper.is_observed[name] = claim.is_observed
        if claim.next == "run":
            keeper.hold(event.outbox, self._lease, known_as)
        return claim

    def _described(self) -> dict[str, Any]:
        return {"schema": model_schema(self._schema, ())} if self._schema else {}

    def _permit(self, claim: Claim | None) -> Permit:
        if claim is None or claim.receipt is None:
            return _UNGUARDED
        stored, receipt = claim.payload, claim.receipt
        changed = differing(stored, self._payload) if stored is not None else ()
        changes = {name: (stored or {}).get(name, REMOVED) for name in changed}
        key = plain_key(receipt.tenant, receipt.idempotency_key)
        call = Call(claim.provider_key or "", key, claim.attempt or 1, run=dict(self._run))
        return Permit(
            {name: value for name, value in changes.items() if not values.is_stand_in(value)},
            replace(call, tenant=receipt.tenant),
        )

    def _finish(self, event: Event, ending: Ending, *, waits: bool) -> None:
        """Store the ending once the claim has been answered. The wait for that is bounded, and never fails."""
        if self._claiming is None:
            return
        keeper, stored = keeper_of(event.outbox), Future[None]()
        ending = values.without_secrets(ending, self._hidden)
        if ending.outcome == "paused":
            ending = replace(ending, call_id=self._run.get("call_id"))

        def settle(claiming: Future[Claim]) -> None:
            error = claiming.exception()
            if error or claiming.result().next != "run":
                why = (
                    cause_of(error)
                    if error
                    else "Its kind is enforced now, which was not known in time."
                )
                log.warning(
                    "A call of %s has run, and may not be recorded. %s", self._kind.name, why
                )
            if not error or isinstance(error, Unavailable):
                keeper.settle(event.outbox, self._lease, ending)
            stored.set_result(None)

        self._claiming.add_done_callback(
            lambda claiming: keeper.submit(
                partial(settle, claiming), may_block=waits and self._may_block
            )
        )
        with suppress(TimeoutError):
            self._wait(stored, self._settling_seconds if waits else 0)

    def _wait(self, future: Future[T], seconds: float) -> T:
        """Raises `TimeoutError`, and leaves the request to go on."""
        if self._is_async and seconds > 0 and not future.done():
            await_from_bridge(_awaiting(future, seconds))
        return future.result(0 if self._is_async else max(seconds, 0))

    def _sleep(self, seconds: float) -> None:
        if self._is_async:
            await_from_bridge(asyncio.sleep(seconds))
        else:
            time.sleep(seconds)


_TOO_SLOW = "The database did not answer in time. Repeat the call later."


async def _awaiting(future: Future[Any], seconds: float) -> None:
    """Unlike `asyncio.wrap_future`, this does not cancel the request along with its caller."""
    loop, is_done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(is_done.set)

    future.add_done_callback(wake)
    timer = loop.call_later(seconds, is_done.set)
    try:
        await is_done.wait()
    finally:
        timer.cancel()


def _ending(read: Callable[[], Ending]) -> Ending:
    try:
        return read()
    except (
        Exception
    ) as error:  # The tool's own value or exception must reach its caller regardless.
        return Ending("unknown", f"How it ended could not be read: {type(error).__name__}.")


def _patience(claim: Claim, wait: float | None) -> float:
    """A block's `wait` bounds the wait for a result, but not for the gate, which would lose the call."""
    if claim.patience is None:
        return float("inf") if wait is None else wait
    return max(claim.patience, wait or 0)


def is_awaiting_approval(receipt: Receipt | None) -> bool:
    return bool(receipt and receipt.ok and receipt.state == State.AWAITING_APPROVAL)


def _answer_from(claim: Claim) -> Replayed | Sentence:
    if (receipt := claim.receipt) is None:
        raise OnceboxError("The database gave no receipt. This is a fault in Oncebox.")
    reply = receipt.reply or {}
    is_whole = "json" in reply or not (reply.get("truncated") or receipt.result is None)
    if receipt.answers_this_call and is_whole and receipt.state in (State.DONE, State.ERRORED):
        result = loads(reply["json"]) if "json" in reply else receipt.result
        return Replayed(result, receipt.state == State.ERRORED, reply)
    if receipt.ok and receipt.state in (State.PROPOSED, State.WAITING):
        log.warning("Effect %s has not run: %s", receipt.id, receipt.reason)
    said = sentences.message_of(receipt, in_place=True)
    if receipt.ok and receipt.result is not None:
        opening = "Result" if is_whole else "Only this much of its result is stored"
        said += f" {opening}: {dumps(receipt.result)}"
    return Sentence(said, receipt)


def _told_of_changes(receipt: Receipt | None, permit: Permit, ending: Ending) -> Sentence:
    changes = {name: None if value is REMOVED else value for name, value in permit.changes.items()}
    assert receipt
    result = ending.result if ending.outcome == "confirmed" else (ending.reply or {}).get("body")
    state = {"confirmed": State.DONE, "errored": State.ERRORED}.get(ending.outcome, State.IN_DOUBT)
    told = replace(receipt, state=state, result=ending.result, stands={"payload": changes})
    return Sentence(sentences.ran_corrected(receipt.kind, changes, result), told)
