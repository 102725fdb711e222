"""A thousand payouts, whose reports misbehave while processes are killed. The bank's ledger is the judge."""

import asyncio
import queue
import random
import threading
from collections import Counter
from contextlib import suppress
from functools import partial

import httpx
import pytest

from oncebox import Intent
from oncebox_service.postgres import free_port
from tests.support.bank import ACCEPTS, SECRET, event, payout_kind, signed, webhook
from tests.support.http_provider import answer
from tests.support.waiting import until

COUNT, KILLS = 1000, 6
HABITS = ["early", "late", "twice", "out of order", "forged", "never"]
FORGED = SECRET[:10] + "AAAA" + SECRET[14:]
LOOKUP = {
    "http": {"url": "${PROVIDER_URL}/status", "query": {"key": "{{ key }}"}},
    "found": "answer.status == 'paid'",
    "failed": "answer.status == 'failed'",
}


class Bank:
    """It repeats each report until it gets a 2xx, or a 401 for a forged one."""

    def __init__(self, provider, port):
        chance = random.Random(17)
        self.fates = {
            f"K-{n}": (chance.choice(HABITS), chance.choice(["paid", "paid", "failed"]))
            for n in range(1, COUNT + 1)
        }
        self.outgoing, self.late, self.is_closed = queue.Queue(), [], False
        self._provider, self._url = provider, f"http://127.0.0.1:{port}/v1/webhooks"
        provider.default = self._take
        provider.routes["/status"] = answer(body=self._status, acts=False)
        for _ in range(3):
            threading.Thread(target=self._report, daemon=True).start()

    def _status(self, request):
        return {"status": self.fates[request.target.partition("=")[2]][1]}

    async def _take(self, provider, request, writer):
        key = request.headers["x-key"]
        (habit, end), kind = self.fates[key], kind_of(key)
        true, false = (
            (kind, f"po_{key}", each, SECRET) for each in (end, {"paid": "failed"}.get(end, "paid"))
        )
        reports = {
            "early": [true],
            "twice": [true, true],
            # A payout that was paid in the end had first been reported as failed.
            "out of order": [true, false] if end == "paid" else [true],
            "forged": [(*false[:3], FORGED)],
        }
        self.late += [true] * (habit == "late")
        for report in reports.get(habit, []):
            self.outgoing.put(report)
        if habit == "early":
            await asyncio.sleep(0.1)
        return await ACCEPTS(provider, request, writer)

    def _report(self):
        with httpx.Client(timeout=60) as client:
            while not self.is_closed:
                with suppress(queue.Empty):
                    report = self.outgoing.get(timeout=0.1)
                    until(partial(self._is_delivered, client, *report))
                    self.outgoing.task_done()

    def _is_delivered(self, client, kind, reference, end, secret):
        with suppress(httpx.TransportError):
            request = signed(event(reference, f"payout.{end}"), secret)
            return client.post(f"{self._url}/{kind}", **request).status_code == (
                200 if secret == SECRET else 401
            )


def kind_of(key):
    return "polled" if key.endswith("0") else "payout"


@pytest.mark.thorough
def test_each_is_sent_once_and_ends_as_the_ledger_says(box, provider, monkeypatch):
    monkeypatch.setenv("BANK_WEBHOOK_SECRET", SECRET)

    def apply(deadline):
        kinds = {"payout": payout_kind(deadline=deadline, slots=20)}
        kinds["polled"] = payout_kind(deadline=deadline, slots=5, lookup=LOOKUP)
        box.apply(webhooks={name: webhook(name) for name in kinds}, **kinds)

    apply("1h")
    bank = Bank(provider, port := free_port())
    box.callback(setattr, bank, "is_closed", True)
    starters = [
        lambda: box.spawn("serve", "--port", port),
        *[lambda: box.spawn("dispatch", "--lease", "2s")] * 2,
    ]
    running = [start() for start in starters]
    keys = list(bank.fates)
    for kill in range(KILLS):
        with box.engine.begin() as connection:
            share = [Intent(kind_of(key), {}, key) for key in keys[kill::KILLS]]
            box.outbox.record_many(connection, share)
        until(lambda: len(provider.effects) > (kill + 0.4) * COUNT / KILLS)  # noqa: B023
        running[kill % 3].destroy()
        running[kill % 3] = starters[kill % 3]()
    box.comes_to_rest()
    apply("1s")
    until(lambda: "accepted" not in box.counts() and not bank.outgoing.unfinished_tasks, box.counts)
    for report in bank.late:
        bank.outgoing.put(report)

    def expected(key):
        habit, end = bank.fates[key]
        is_untold = habit in ("forged", "never") and kind_of(key) == "payout"
        return "in_doubt" if is_untold else {"paid": "done"}.get(end, end)

    def wrong():
        states = box.sql("SELECT idempotency_key, state FROM oncebox.effects")
        return [(key, state, bank.fates[key]) for key, state in states if state != expected(key)]

    until(lambda: not wrong(), wrong)
    assert Counter(each.headers["x-key"] for each in provider.effects) == dict.fromkeys(keys, 1)
    assert box.value("SELECT count(*) FROM oncebox.history WHERE event = 'lease_lost'") > 0
    assert box.value("SELECT count(*) FROM oncebox.effect WHERE possible_duplicate") == 0
