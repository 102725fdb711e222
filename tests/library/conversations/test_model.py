"""The rule holds in a model, the database follows that model, and it holds there under real races."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from oncebox_core.effects import search
from oncebox_core.effects.jobs import Event
from tests.library.conversations.agents import KINDS, Delivery, conversation, fate_of, violations
from tests.library.conversations.model import Answer, Call, Conversation, Execution
from tests.support.http_provider import act_then, answer
from tests.support.kinds import http_kind
from tests.support.waiting import PATIENCE_SECONDS, until


def interleave(deliveries, dice, ask):
    """`ask(delivery, call)` answers. Each step lets one delivery make one call."""
    running = {id(each): (each, each.calls(), None) for each in deliveries}
    while running:
        each, calls, told = running.pop(dice.choice(list(running)))
        with suppress(StopIteration):
            running[id(each)] = each, calls, ask(each, calls.send(told))


class Modelled:
    def __init__(self, off=()):
        self.ledger, self._runs = [], {}
        self.rule = Conversation(KINDS, self._send, frozenset(off))

    def _send(self, event, call):
        if fate_of(call.cents) != "failed":
            self.ledger.append((event, call))
        return fate_of(call.cents)

    def ask(self, delivery, call):
        run = self._runs.setdefault(id(delivery), Execution(delivery.event))
        return self.rule.answer(run, call)


def broken_in_the_model(off):
    found = []
    for seed in range(1500):
        dice, model = random.Random(seed), Modelled(off)
        deliveries = [each for message in conversation("C", dice) for each in message]
        interleave(deliveries, dice, model.ask)
        found += violations(deliveries, model.ledger)
    return found


def test_in_the_model_nothing_is_sent_twice_and_each_line_is_needed():
    assert broken_in_the_model(off=()) == []
    assert any("two ways" in each for each in broken_in_the_model(off=[5]))
    assert any("too often" in each for each in broken_in_the_model(off=[6]))


def test_in_the_model_an_agent_that_does_not_repeat_itself_is_never_stopped():
    for seed in range(300):
        dice, model = random.Random(seed), Modelled()
        for (delivery,) in conversation("C", dice, deliveries=1):
            delivery.is_faithful = True
            interleave([delivery], dice, model.ask)
            assert {told.how for _, told in delivery.told} == {"new"}


class Real:
    """The same agents' calls, through `tools` blocks."""

    def __init__(self, box, provider, *, in_conversations=True):
        async def behave(provider, request, writer):
            ways = {"in_doubt": act_then("close"), "failed": answer(422), "done": answer()}
            return await ways[fate_of(request.json["call"]["cents"])](provider, request, writer)

        body = {"event": "{{ event_key }}", "kind": "{{ kind }}", "call": "{{ payload }}"}
        box.apply(
            **{
                name: http_kind(
                    "at_most_once",
                    {"json": body},
                    several=kind.several,
                    each_call=kind.each_call,
                    may_differ=["note"] * kind.note_may_differ,
                )
                for name, kind in KINDS.items()
            }
        )
        provider.default = behave
        box.dispatch()
        self._box, self._provider, self._blocks = box, provider, {}
        self._in_conversations = in_conversations

    @property
    def ledger(self):
        sent = (each.json for each in self._provider.effects)
        return [(each["event"], Call(each["kind"], **each["call"])) for each in sent]

    def ask(self, delivery, call):
        if id(delivery) not in self._blocks:
            run = (
                {"conversation": delivery.event.partition("-")[0]} if self._in_conversations else {}
            )
            block = self._box.outbox.tools(delivery.event, run=run, wait=PATIENCE_SECONDS)
            self._blocks[id(delivery)] = block, delivery
        arguments = {name: value for name, value in call._asdict().items() if name != "kind"}
        receipt = self._blocks[id(delivery)][0].call(call.kind, arguments).receipt
        if receipt.outcome == "conflict":
            return Answer("no_room" if receipt.conflict_cause == "too_many" else "stopped")
        how = receipt.repeat or ("review" if receipt.twins else "new")
        return Answer(
            how, receipt.state, call._replace(**(receipt.stands or {}).get("payload", {}))
        )

    def race(self, deliveries):
        def deliver(start, delivery):
            start.wait()
            interleave([delivery], random.Random(0), self.ask)

        with ThreadPoolExecutor(len(deliveries)) as pool:
            list(pool.map(partial(deliver, threading.Barrier(len(deliveries))), deliveries))


def test_the_database_answers_as_the_model_does(box, provider):
    real, seen = Real(box, provider), Counter()
    for seed in range(20):
        dice, model = random.Random(seed), Modelled()

        def ask(delivery, call, model=model):
            told = real.ask(delivery, call)
            assert told == model.ask(delivery, call), (delivery.event, call)
            seen[told.how] += 1
            return told

        first, second = conversation(f"C{seed}", dice)
        second[0].script = [first[0].script[0], *second[0].script]  # The customer asks again.
        interleave(first + second, dice, ask)
    assert min(seen[how] for how in ("new", "review", "rerun", "loop", "reworded", "stopped")) >= 3


def test_forgetting_an_events_words_lets_nothing_through_that_they_would_stop(
    box, provider, forget
):
    real, seen = Real(box, provider, in_conversations=False), Counter()
    models = {f"C{seed}": (Modelled(), random.Random(seed)) for seed in range(30)}

    def answers(event, kinds, orders):
        """Each call's answer, beside that of a model which forgets nothing."""
        model, dice = models[event]
        delivery = Delivery(event, [], dice)
        for order in orders:
            call = Call(dice.choice(kinds), order, dice.choice([20, 20, 21]), "Asked")
            yield real.ask(delivery, call).how, model.ask(delivery, call).how

    for event in models:
        assert all(told == wanted for told, wanted in answers(event, ["refund", "ticket"], "AB"))
    forget(*models)
    for event, (_, dice) in models.items():
        for told, wanted in answers(event, [*KINDS, "credit"], dice.choices("ABC", k=5)):
            assert told != "new" or wanted == "new", event
            seen[told, wanted] += 1
            if told != wanted and {told, wanted} & {"new", "review"}:
                break  # From here on, the two have different effects.
    assert min(seen["rerun", "rerun"], seen["stopped", "stopped"], seen["review", "stopped"]) >= 3


LINES = {
    5: ("survey", "IF (c.run -> 'resumed' = 'true') IS NOT TRUE", "IF is_plain"),
    6: ("judge", "FILTER (WHERE is_of_event AND stands", "FILTER (WHERE false AND stands"),
}


def raced(real, seeds):
    for seed in seeds:
        messages = conversation(f"C{seed}", random.Random(seed))
        for number, each in enumerate(messages[0] + messages[1]):
            each.dice = random.Random(f"{seed} {number}")
        real.race(deliveries := messages[0] + messages[1])
        yield deliveries


def test_racing_executions_send_nothing_twice_lose_no_stopped_call_and_hear_the_truth(
    box, provider
):
    real = Real(box, provider)
    deliveries = [each for some in raced(real, range(20)) for each in some]
    assert list(violations(deliveries, real.ledger)) == []

    stops = Counter(
        (each.event, call)
        for each in deliveries
        for call, told in each.told
        if told.how == "stopped"
    )
    remembered = Counter(
        (event, Call(stop.kind, **stop.payload))
        for event in {event for event, _ in stops}
        for stop in box.outbox.database.run(search.stopped_calls, Event(event, ""))
    )
    assert (stops.total() > 20, remembered) == (True, stops)
    sent = real.ledger
    box.sql("UPDATE oncebox.stopped_call SET review_at = now() WHERE review_at IS NOT NULL")
    until(lambda: not box.outbox.database.run(search.stops_due_for_review, 1))
    box.comes_to_rest()
    standing = box.sql("SELECT payload ->> 'order' FROM oncebox.effects WHERE state <> 'failed'")
    # A late correction names only what its refusal names, so it is remembered and not taken up.
    late = box.sql(
        "SELECT payload ->> 'order' FROM oncebox.stopped_call WHERE cause = 'late_correction'"
    )
    assert {call.order for _, call in stops} <= {order for (order,) in standing + late}
    assert real.ledger == sent


@pytest.mark.parametrize("line", LINES)
def test_the_races_break_with_a_line_switched_off(box, provider, line):
    box.rewrite_function(*LINES[line])
    real = Real(box, provider)
    assert any(any(violations(some, real.ledger)) for some in raced(real, range(60)))
