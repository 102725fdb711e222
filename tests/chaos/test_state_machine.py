"""Any order of claims, reports, lost leases and people's decisions, against a model of the rules."""

import asyncio
import itertools
import os
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from oncebox import WrongState
from oncebox.shared.outcomes import Confirmed, NotSent, Refused, Unknown
from oncebox_core import approvals, interventions, reports
from oncebox_core.interventions import Order
from oncebox_dispatcher import housekeeping
from oncebox_dispatcher.attempts.claim import claim_batch
from oncebox_dispatcher.attempts.settlement import settlement_of
from oncebox_dispatcher.gate.batches import BatchChoice, admit, judge_batch
from oncebox_dispatcher.heartbeat import ClaimLog
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.tenants import Turn
from oncebox_dispatcher.worker import Definitions, Worker
from tests.support.kinds import KEYED, http_kind

KINDS = {
    "keyed": http_kind(KEYED),
    "upsert": http_kind("upsert"),
    "keyless": http_kind("at_most_once"),
    "reviewed": http_kind("at_most_once", policy=[]),
}
OUTCOMES = {
    "confirmed": lambda: Confirmed({"body": 1}),
    "not sent": lambda: NotSent("No."),
    "refused": lambda: Refused("No."),
    "unknown": lambda: Unknown("Perhaps."),
}
EXAMPLES = int(os.environ.get("STATE_MACHINE_EXAMPLES", 15))
PERSON = Order("user:someone")
FITTING = {
    "awaiting_approval": ["approve", "reject", "cancel"],
    "in_doubt": ["not-sent", "failed", "done"],
    "failed": ["retry"],
    "ready": ["cancel"],
}
VERBS = sorted({verb for verbs in FITTING.values() for verb in verbs})
ENDED = ("done", "failed", "rejected", "cancelled")


@dataclass
class Model:
    """The rules of docs/guarantees.md, for one effect."""

    kind: str
    state: str = "proposed"
    attempt: int = 0
    generation: int = 0
    doubt: bool = False
    is_approved: bool = False
    is_confirmed_late: bool = False
    is_window_closed: bool = False
    is_cancelled: bool = False

    @property
    def may_repeat(self):
        return self.kind == "upsert" or (self.kind == "keyed" and not self.is_window_closed)

    def end(self, state):
        self.state, self.doubt, self.is_confirmed_late, self.is_window_closed = (
            state,
            False,
            False,
            False,
        )

    def claim(self):
        if self.state == "ready" or (self.state == "proposed" and self.kind != "reviewed"):
            self.state = "in_doubt" if self.doubt and not self.may_repeat else "running"
            self.attempt += self.state == "running"

    def settle(self, outcome):
        if outcome == "confirmed" or self.is_confirmed_late:
            self.end("done")
        elif outcome == "refused":
            self.state = "in_doubt" if self.doubt else "failed"
        else:
            self.doubt = self.doubt or outcome == "unknown"
            self.state = "in_doubt" if self.doubt and not self.may_repeat else "ready"

    def report(self, attempt, outcome):
        if (self.state, self.attempt) == ("running", attempt):
            self.settle(outcome)
        elif outcome == "confirmed" and self.state == "running":
            self.is_confirmed_late = True
        elif outcome == "confirmed":
            self.end("done")


def machine_for(box, seen, first_key):
    database, numbers = box.outbox.database, itertools.count(first_key)
    worker = Worker("worker", 30, database, Definitions(Resources(box.url)), ClaimLog("worker"))

    async def gate(definition):
        admission = database.run(
            admit, worker, turn := Turn(definition), BatchChoice(("proposed",)), 10
        )
        return [each async for each in judge_batch(worker, turn, admission.admitted)]

    class Machine(RuleBasedStateMachine):
        @initialize(kind=st.sampled_from(list(KINDS)))
        def record(self, kind):
            self.model, self.key, self.out, self.provider_keys = Model(kind), next(numbers), [], {}
            self.id = box.record(kind, self.key).id
            self.definition = database.run(worker.definitions.get, kind, 1)

        @precondition(lambda self: self.model.state in ENDED and not self.out)
        @rule(kind=st.sampled_from(list(KINDS)))
        def record_another(self, kind):
            self.record(kind)

        def teardown(self):
            box.sql(
                """UPDATE oncebox.effect SET state = 'done', finished_at = now(), lease_id = NULL,
                   doubt_since = NULL WHERE finished_at IS NULL"""
            )

        def make_due(self):
            box.sql(
                "UPDATE oncebox.effect SET due_at = now() - interval '1s' WHERE id = %s", self.id
            )

        def decide(self, operation, *arguments, allowed):
            with nullcontext() if allowed else pytest.raises(WrongState):
                database.run(operation, self.id, PERSON, *arguments)
            return allowed

        @precondition(lambda self: self.model.attempt == 1)
        @rule()
        def repeat(self):
            receipt = box.record(self.model.kind, self.key)
            assert (receipt.id, receipt.outcome, receipt.state) == (
                self.id,
                "duplicate",
                self.model.state,
            )

        @rule()
        def dispatch(self):
            model = self.model
            if model.state != "running":
                self.make_due()
            if model.kind == "reviewed":
                asyncio.run(gate(self.definition))
                if model.state == "proposed":
                    model.state = "ready" if model.is_approved else "awaiting_approval"
            claim = claim_batch(worker, Turn(self.definition), 1)
            before = model.attempt
            model.claim()
            assert len(claim.calls) == model.attempt - before
            for attempt in (prepared.attempt for prepared in claim.calls):
                self.out.append(attempt)
                self.provider_keys.setdefault(model.generation, attempt.provider_key)
                assert self.provider_keys[model.generation] == attempt.provider_key
                assert len(set(self.provider_keys.values())) == len(self.provider_keys)

        @precondition(lambda self: self.out)
        @rule(data=st.data(), outcome=st.sampled_from(list(OUTCOMES)), times=st.integers(1, 2))
        def report(self, data, outcome, times):
            """Twice, where the first commit's acknowledgement was lost."""
            attempt = self.out.pop(data.draw(st.integers(0, len(self.out) - 1)))
            settlement = settlement_of(attempt, OUTCOMES[outcome]())
            for _ in range(times):
                database.run(
                    reports.settle_alone, attempt.job, settlement, "worker", only_if_held=False
                )
            self.model.report(attempt.number, outcome)

        @precondition(lambda self: self.model.state == "running")
        @rule()
        def lose_the_lease(self):
            self.make_due()
            database.run(housekeeping.recover_batch, worker, self.model.kind)
            self.model.settle("unknown")

        @precondition(lambda self: self.model.doubt and self.model.state == "ready")
        @rule()
        def let_a_day_pass(self):
            box.sql(
                "UPDATE oncebox.effect SET doubt_since = now() - interval '1d' WHERE id = %s",
                self.id,
            )
            self.model.is_window_closed = True

        @precondition(lambda self: self.model.state in FITTING)
        @rule(data=st.data())
        def a_person_decides(self, data):
            self.a_person_tries(data.draw(st.sampled_from(FITTING[self.model.state])))

        @precondition(lambda self: self.model.state not in ("proposed", "ready"))
        @rule(verb=st.sampled_from(VERBS))
        def a_person_tries(self, verb):
            model, state = self.model, self.model.state
            is_waiting = state == "awaiting_approval"
            if verb == "approve":
                if (
                    self.decide(approvals.approve, allowed=is_waiting or model.is_approved)
                    and is_waiting
                ):
                    model.state, model.is_approved = "proposed", True
            elif verb == "reject":
                if self.decide(approvals.reject, allowed=is_waiting or state == "rejected"):
                    model.end("rejected")
            elif verb == "retry":
                if self.decide(
                    interventions.retry, allowed=state == "failed" and not model.is_cancelled
                ):
                    model.state, model.generation = "proposed", model.generation + 1
            elif verb == "cancel":
                if self.decide(
                    interventions.cancel,
                    allowed=is_waiting or state in ("proposed", "ready", "cancelled"),
                ):
                    model.state = "in_doubt" if model.doubt else "cancelled"
                    model.is_cancelled = True
            elif self.decide(interventions.resolve, verb, allowed=state == "in_doubt"):
                unsent = "cancelled" if model.is_cancelled else "proposed"
                model.end(unsent if verb == "not-sent" else verb)

        @invariant()
        def the_store_agrees(self):
            model, effect = self.model, box.get(self.id)
            assert (effect.state, effect.attempt, effect.generation) == (
                model.state,
                model.attempt,
                model.generation,
            )
            assert (bool(effect.doubt_since), bool(effect.finished_at)) == (
                model.doubt,
                model.state in ENDED,
            )
            steps = [entry for entry in box.history(self.id) if entry.state]
            assert steps[-1].state == model.state
            seen.update((before.state, after.state) for before, after in itertools.pairwise(steps))

    return Machine


def test_the_store_follows_the_model(box, provider):
    box.apply(**KINDS)
    seen = set()
    # Hypothesis draws on the constants of whatever is imported, so one seed's coverage varies.
    for number in range(8):
        machine = seed(number)(machine_for(box, seen, first_key=number * 10**6))
        run_state_machine_as_test(
            machine, settings=settings(max_examples=EXAMPLES, stateful_step_count=50)
        )
        if len(seen) >= 12:
            break
    assert len(seen) >= 12
