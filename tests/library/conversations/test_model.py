"""Reruns that reword, reorder, drop and add calls, against an independent model of the rules."""

import copy
import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import oncebox
from oncebox_core.operations import interventions
from oncebox_core.operations.orders import Order
from tests.library.conversations.model import Event
from tests.support.http_provider import act_then, answer
from tests.support.kinds import http_kind

KINDS = {"both": (3, True), "several": (3, False), "correct": (None, True)}
EVENTS, ROUNDS, LOST = 24, 8, 4


def rerun(script, dice):
    calls = [(n, dice.choice("abc") if dice.random() < 0.3 else note) for n, note in script]
    calls = [each for each in calls if dice.random() < 0.85]
    calls.insert(dice.randrange(len(calls) + 1), (dice.randrange(7), dice.choice("abc")))
    return dice.sample(calls, len(calls)) if dice.random() < 0.3 else calls


class Story:
    """One event. Its three executions take turns at random, and a fourth caller names none."""

    def __init__(self, box, number, dice):
        self.box, self.dice, self.key = box, dice, f"E-{number}"
        self.kind = list(KINDS)[number % 3]
        self.model = Event(*KINDS[self.kind])
        script = [(dice.randrange(7), dice.choice("abc")) for _ in range(4)]
        self.runs = {"x": script * 2, **{name: rerun(script, dice) for name in ("y", "z", None)}}

    def key_of(self, place):
        return f"{self.key}#{place + 1}" if place else self.key

    def record(self, call):
        (n, note), execution = call
        payload = {"event": self.key, "n": n, "note": note}
        try:
            receipt = self.box.outbox.commit(
                oncebox.Intent(self.kind, payload, self.key, {"execution": execution})
            )
        except oncebox.Conflict:
            return "conflict", None, None
        return receipt.outcome, receipt.idempotency_key, (receipt.stands or {}).get("payload", {})

    def expected(self, model, call):
        """A call that is not what stands must be told so, field by field."""
        outcome, place = model.call(*call)
        if place is None:
            return outcome, None, None
        fields = zip(("n", "note"), model.effects[place].payload, call[0], strict=True)
        return (
            outcome,
            self.key_of(place),
            {name: own for name, own, given in fields if own != given},
        )

    def step(self, pool):
        failed = [n for n, each in enumerate(self.model.effects) if each.state == "failed"]
        if failed and self.dice.random() < 0.15:
            self.model.retry(place := self.dice.choice(failed))
            effect = self.box.outbox.get(kind=self.kind, key=self.key_of(place))
            self.box.outbox.database.run(interventions.retry, effect.id, Order("operator"))
            return ["retried"]
        left = [name for name, calls in self.runs.items() if calls]
        racing = self.dice.sample(left, min(len(left), self.dice.choice([1, 1, 2])))
        calls = [(self.runs[name].pop(0), name) for name in racing]
        got = dict(zip(calls, pool.map(self.record, calls), strict=True))
        # Calls that race must be answered as if one had come first.
        for order in itertools.permutations(calls):
            model = copy.deepcopy(self.model)
            if all(self.expected(model, call) == got[call] for call in order):
                self.model = model
                return [outcome for outcome, *_ in got.values()]
        pytest.fail(f"{self.kind} answered {got} after {self.model}")


@pytest.mark.parametrize("seed", [1, 2])
def test_no_call_is_sent_twice_and_none_is_dropped_in_silence(box, provider, seed):
    dice, refused, seen = random.Random(seed), set(), Counter()

    def fate_of(n):
        return "in_doubt" if n == LOST else "failed" if n in refused else "done"

    async def behave(provider, request, writer):
        await provider.released()
        ways = {"in_doubt": act_then("close"), "failed": answer(422), "done": answer()}
        return await ways[fate_of(request.json["n"])](provider, request, writer)

    provider.default = behave
    keys = {"may_differ": ["note"], "slots": 100}
    box.apply(
        **{
            name: http_kind("at_most_once", several=several, may_correct=may_correct, **keys)
            for name, (several, may_correct) in KINDS.items()
        }
    )
    stories = [Story(box, n, random.Random(dice.random())) for n in range(EVENTS)]
    box.dispatch()
    with ThreadPoolExecutor(2) as pool:
        for _ in range(ROUNDS):
            provider.holding, refused = True, set(dice.sample(range(7), 4))
            for story in stories * 2:
                seen.update(story.step(pool))
            provider.holding = False
            box.comes_to_rest()
            for story in stories:
                story.model.settle(fate_of)

    def listed(requests):
        return Counter((each.json["event"], each.json["n"], each.json["note"]) for each in requests)

    assert listed(provider.requests) == Counter(
        (s.key, *each) for s in stories for each in s.model.requests
    )
    assert set(listed(provider.effects).values()) == {1}
    assert (
        min(seen[each] for each in ("created", "duplicate", "conflict", "replaced", "retried")) >= 5
    )
