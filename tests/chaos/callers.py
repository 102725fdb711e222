"""A model that handles customers' messages. Two such processes get each message at the same moment.

One does as asked. For half of the messages, the other chooses another tool, amount or order. Each writes
down what it asks for and what it is told.
"""

import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from anyio.from_thread import start_blocking_portal

import oncebox
from oncebox.shared import claims
from oncebox.shared.database import DATABASE_ERRORS
from tests.chaos.agent import AT_ONCE
from tests.chaos.catalog import IN_PLACE, LEASE, RECORDED
from tests.chaos.checker import CORRECTED_CREDIT, REFUSED_ABOVE
from tests.chaos.tools import DONE, Busy, Declined, send
from tests.support.mcp import over_http

FAITHFUL, WAYWARD = "x", "y"
_WAIT_SECONDS = 0.7


def guarded(kind):
    def tool(event: str, amount: int):
        send(kind, event, amount)
        return DONE

    return oncebox.guard(tool, name=kind, refused=[Declined], not_sent=[Busy])


GUARDS = {kind: guarded(kind) for kind in IN_PLACE[:2]}


def told_by(receipt):
    if receipt.outcome == "conflict":
        return "stopped"
    return receipt.state if receipt.answers_this_call else "explained"


@contextmanager
def by_recording(outbox, key):
    tools = outbox.tools(key, kinds=list(RECORDED), wait=_WAIT_SECONDS)
    yield lambda kind, arguments: told_by(tools.call(kind, arguments).receipt)


@contextmanager
def by_guards(outbox, key):
    def call(kind, arguments):
        try:
            answer = GUARDS[kind](**arguments)
        except Declined:
            return "failed"
        except (Busy, OSError):
            return "unanswered"
        return told_by(answer.receipt) if isinstance(answer, oncebox.Sentence) else "done"

    with outbox.tools(key, wait=_WAIT_SECONDS):
        yield call


@contextmanager
def by_the_gateway(outbox, key):
    """In the protocol's older era the session is the execution. In the newer, the host names one."""
    era, more = random.choice([("legacy", ""), ("auto", f"&execution={random.random()}")])
    url = f"{os.environ['GATEWAY_URL']}?key={key}{more}"
    session = over_http(url, os.environ["GATEWAY_TOKEN"], era)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(session) as client:

        def call(kind, arguments):
            answer = portal.call(client.call_tool, "label", arguments)
            return "done" if answer.content[0].text == DONE else "unanswered"

        yield call


WAYS = [(by_recording, RECORDED), (by_guards, IN_PLACE[:2]), (by_the_gateway, IN_PLACE[2:] * 2)]


def plan(caller, seed, number):
    """Its calls, each as a kind, an order and an amount. Some are for more than the provider allows."""
    dice, (way, (kind, other)) = random.Random(f"{seed}/{number}"), WAYS[number % len(WAYS)]
    excess = [0, 0, REFUSED_ABOVE * (way is not by_the_gateway)]
    calls = [
        (kind, f"m-{number}-order{place}", dice.randint(1, 900) + dice.choice(excess))
        for place in range(dice.randint(1, 2))
    ]
    if caller == FAITHFUL or dice.random() < 0.5:
        return calls
    kind, more = dice.choice([(other, 0), (other, 0), (kind, 1), (kind, 0)])
    return [(kind, order, amount + more) for _, order, amount in reversed(calls)]


def execute(outbox, caller, seed, number, log):
    """One execution. Returns whether every call got a final answer."""
    key, answers, calls = f"m-{number}", [], plan(caller, seed, number)

    def ask(kind, order, amount):
        line = {"message": key, "kind": kind, "key": order, "amount": amount, "plan": str(calls)}
        log(line | {"told": "nothing"})
        answers.append(str(call(kind, {"event": order, "amount": amount})))
        log(line | {"told": answers[-1]})
        return answers[-1]

    with WAYS[number % len(WAYS)][0](outbox, key) as call:
        for kind, order, amount in calls:
            if ask(kind, order, amount) == "failed" and amount > REFUSED_ABOVE:
                ask(kind, order, CORRECTED_CREDIT)
    return set(answers) <= {"done", "failed", "stopped"}


def deliver(outbox, caller, seed, log, number):
    """Until an execution gets through. One that got an unclear answer is followed by one more."""
    chances = 2
    while chances:
        try:
            chances = 0 if execute(outbox, caller, seed, number, log) else chances - 1
        except Exception as error:
            is_outage = isinstance(error, (*DATABASE_ERRORS, oncebox.Unavailable))
            if not is_outage and WAYS[number % len(WAYS)][0] is not by_the_gateway:
                raise
            time.sleep(0.3)
    return f"m-{number}"


def deliver_or_redeliver(outbox, caller, seed, log, number):
    """A far older message comes again too if the two differ on it. It has most likely been archived."""
    older = number // 2
    if number % 2 and plan(FAITHFUL, seed, older) != plan(WAYWARD, seed, older):
        deliver(outbox, caller, seed, log, older)
    return deliver(outbox, caller, seed, log, number)


def run(caller, seed, messages, gap, diary):
    claims.LEASE_SECONDS = LEASE
    done = diary.read_text().count("\n")
    with (
        diary.open("a", buffering=1) as acknowledged,
        diary.with_suffix(".told").open("ab", buffering=0) as told,
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):

        def log(line):
            told.write(json.dumps(line).encode() + b"\n")

        deliver_message = partial(deliver_or_redeliver, oncebox.Outbox(), caller, seed, log)
        for first in range(done, messages, AT_ONCE):
            # Both callers begin on a tick of the clock, and one that is behind catches up.
            rival = max(each.read_text().count("\n") for each in diary.parent.glob("[xy].diary"))
            time.sleep((-time.time() % (gap * AT_ONCE)) * (first >= rival))
            for key in pool.map(deliver_message, range(messages)[first : first + AT_ONCE]):
                print(key, file=acknowledged)


if __name__ == "__main__":
    name, seed, messages, gap, diary = sys.argv[1:]
    run(name, seed, int(messages), float(gap), Path(diary))
