"""A search of the whole dump finds none of what was erased."""

import random
from contextlib import suppress

import pytest

from oncebox import Conflict, Intent
from tests.support.dumps import dump
from tests.support.http_provider import answer
from tests.support.kinds import http_kind


def said(text):
    return {"id": "run", "recommendations": [{"evidence": text}]}


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_repeat_that_commits_just_after_the_erasure(box, provider, isolation):
    box.apply(charge=http_kind(may_differ=["note"]))
    effect = box.record(payload={"note": "first"})
    box.drain()
    with box.engine.execution_options(isolation_level=isolation).begin() as connection:
        box.outbox.record(connection, "charge", "ORD-1", {"note": "PRIVATE"}, run=said("PRIVATE"))
        assert box.cli("erase", "ORD-1").code == 0
    assert ("PRIVATE" in dump(box.url), "duplicate" in box.events(effect)) == (False, True)


def test_whatever_happened_to_an_event_its_text_goes_and_that_of_others_stays(box, provider):
    chance, events = random.Random(13), [f"E{n}" for n in range(24)]
    provider.default = lambda *given: answer(chance.choice([200, 200, 402, 500]), given[1].body)(
        *given
    )
    box.apply(
        charge=http_kind(
            "at_most_once",
            may_differ=["note"],
            facts={"f": {"sql": "select :who as who", "params": {"who": "{{ payload.who }}"}}},
            checks=[{"that": "payload.n != 0", "else": "Not {{ payload.who }}."}],
            policy=[{"name": "a", "when": "payload.n == 1", "then": "allow"}],
            subject="{{ payload.who }}",
            notify=[{"on": ["done", "failed", "rejected"], "kind": "tell"}],
            undo={"kind": "tell", "payload": "{{ payload }}"},
        ),
        tell=http_kind("at_most_once"),
    )

    def act(key):
        text = f"text-of-{key}."
        payload = {"who": text, "n": chance.randrange(3), "note": f"{text} {chance.random()}"}
        intents = [Intent("charge", payload)] * chance.randrange(2)
        with suppress(Conflict):
            match chance.randrange(6):
                case 0 | 1:
                    box.outbox.commit(Intent("charge", payload, key, said(text)))
                case 2 | 3:
                    box.outbox.commit_decision(key, intents, chance.choice("ab"), said(text))
                case 4:
                    box.cli("approve", "--key", key, "--set", f"note={text}")
                case 5:
                    box.cli("undo", key)

    for _ in range(4):
        list(map(act, events))
        box.drain()
    while box.counts().keys() - {"done", "failed", "rejected", "cancelled"}:
        box.cli("cancel", "--since", "1d")
        box.cli("resolve", "--since", "1d", "--as", "done")
        box.drain()
    before = dump(box.url)
    erased = chance.sample(events, 18)
    for key in erased:
        box.cli("erase", key)
    after = dump(box.url)
    had_text = {key for key in events if f"text-of-{key}." in before}
    assert {key for key in events if f"text-of-{key}." in after} == had_text - set(erased)
    assert (len(had_text) > 18, box.cli("audit", "verify").code) == (True, 0)
