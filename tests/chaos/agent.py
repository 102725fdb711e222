"""An agent that repeats itself, changes its mind and rolls back.

Its own table, written in the same transactions, says what it committed. Its diary says which
commits were acknowledged, and where to take up again after a kill.
"""

import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

import oncebox
from tests.chaos.catalog import TENANTS
from tests.chaos.checker import CORRECTED_CREDIT, REFUSED_ABOVE
from tests.chaos.tools import coupon

REMEMBER = text("INSERT INTO decisions VALUES (:key, CAST(:effects AS jsonb))")
EFFECTS_PER_EVENT = 6.4
MOST_UNFINISHED, _LONGEST_WAIT = 1500, 5
_IS_FAR_AHEAD = f"""SELECT count(*) = {MOST_UNFINISHED} AND NOT oncebox.is_rewound()
    FROM (SELECT FROM oncebox.effect WHERE finished_at IS NULL LIMIT {MOST_UNFINISHED}) unfinished"""
# The agent comes back to a credit this many events later, and asks for another amount.
SECOND_THOUGHTS = (5, 30, 300)
# Events that are handled side by side. None may be the one that another comes back to.
AT_ONCE = min(SECOND_THOUGHTS)


class RollBack(Exception):
    pass


def choose(dice, agent, number):
    kinds = ["charge", dice.choice(["points", "payout"]), dice.choice(["receipt", "booking"])]
    kinds += [
        dice.choice(["purchase", "refund", "text"]),
        dice.choice(["ticket", "letter", *["profile"] * 6]),
    ]
    place = {"event": f"{agent}-{number}", "account": f"{agent}/{number % 40}", "number": number}
    return {kind: {"amount": dice.randint(1, 1000), "wording": "first", **place} for kind in kinds}


def commit(outbox, work, *, rolls_back=False):
    """Until it has an answer, as a webhook is delivered until it is acknowledged."""
    while True:
        try:
            with suppress(RollBack, oncebox.Conflict), outbox.engine.begin() as connection:
                work(connection)
                if rolls_back:
                    raise RollBack
            return
        except DBAPIError:
            time.sleep(0.1)


def remember(connection, key, effects):
    connection.execute(REMEMBER, {"key": key, "effects": json.dumps(effects)})


def handle(outbox, key, effects, *, as_decision, rolls_back=False):
    intents = [
        oncebox.Intent(kind, payload, None if as_decision else key)
        for kind, payload in effects.items()
    ]

    def work(connection):
        if as_decision:
            is_first = outbox.decide(connection, key, intents).created
        else:
            is_first = outbox.record_many(connection, intents)[0].created
        if is_first:
            remember(connection, key, effects)

    commit(outbox, work, rolls_back=rolls_back)


def reply_twice(outbox, connection, payload, dice):
    key, tenant = payload["event"], dice.choice(TENANTS)
    lines = {f"reply{n}": payload | {"line": n, "tenant": tenant} for n in (1, 2)}
    intents = [oncebox.Intent("reply", line, key, tenant=tenant) for line in lines.values()]
    receipts = outbox.record_many(connection, intents)
    return lines if receipts[0].created and payload["wording"] == "first" else None


def issue_a_coupon(outbox, connection, payload, dice):
    return (
        {"coupon": payload}
        if coupon.record(connection, payload["event"], **payload).created
        else None
    )


def give_credit(outbox, connection, payload, dice):
    """Half of them are for an amount that the provider refuses."""
    payload = payload | {
        "amount": payload["amount"] + dice.choice([0, REFUSED_ABOVE]),
        "wording": "first",
    }
    return (
        {"credit": payload}
        if outbox.record(connection, "credit", payload["event"], payload).created
        else None
    )


def book_a_seat(outbox, connection, payload, dice):
    key = payload["event"]
    if not outbox.record(connection, "seat", key, payload).created:
        return None
    if dice.random() < 0.3:
        connection.execute(text("INSERT INTO to_undo VALUES (:key)"), {"key": key})
    return {"seat": payload}


ERRANDS = [reply_twice, issue_a_coupon, give_credit, book_a_seat]


def run_an_errand(outbox, key, number, seed, wording):
    """Beside each event comes a smaller one, of one kind."""

    def work(connection):
        dice = random.Random(f"{seed}/{key}")
        payload = {"event": key, "amount": dice.randint(1, 900), "wording": wording}
        if effects := ERRANDS[number % len(ERRANDS)](outbox, connection, payload, dice):
            remember(connection, key, effects)

    commit(outbox, work)


def correct_a_credit(outbox, key):
    """It does not look whether the credit was refused. One that was paid must not be paid again."""

    def work(connection):
        payload = {"event": key, "amount": CORRECTED_CREDIT, "wording": "first"}
        if outbox.record(connection, "credit", key, payload).outcome == "replaced":
            connection.execute(text("INSERT INTO corrections VALUES (:key)"), {"key": key})

    commit(outbox, work)


def deliver(outbox, agent, seed, number):
    dice, key = random.Random(f"{seed}/{agent}/{number}"), f"{agent}-{number}"
    effects, as_decision = choose(dice, agent, number), dice.random() < 0.5
    if dice.random() < 0.1:
        regretted = key if dice.random() < 0.5 else f"{key}-abandoned"
        wrong = {kind: payload | {"amount": -1} for kind, payload in effects.items()}
        handle(outbox, regretted, wrong, as_decision=as_decision, rolls_back=True)
    handle(outbox, key, effects, as_decision=as_decision)
    run_an_errand(outbox, f"{key}-errand", number, seed, "first")
    for earlier in (number - lag for lag in SECOND_THOUGHTS if lag <= number):
        if ERRANDS[earlier % len(ERRANDS)] is give_credit:
            correct_a_credit(outbox, f"{agent}-{earlier}-errand")
    if dice.random() < 0.2:
        run_an_errand(outbox, f"{key}-errand", number, seed, "second")
        again = {kind: payload | {"wording": "second"} for kind, payload in effects.items()}
        rerun = dice.choice([effects, again, choose(dice, agent, number)])
        rerun = rerun if as_decision else {kind: rerun.get(kind, effects[kind]) for kind in effects}
        handle(outbox, key, rerun, as_decision=as_decision)
    return key


def deliver_or_redeliver(outbox, agent, seed, number):
    """Now and then a far older event comes again too, which has most likely been archived."""
    if number % 20 == 19:
        deliver(outbox, agent, seed, random.Random(number).randrange(number - AT_ONCE * 2))
    return deliver(outbox, agent, seed, number)


def let_the_others_catch_up(outbox):
    """Otherwise the faults would strike a backlog that is sent only once they are over."""
    deadline = time.monotonic() + _LONGEST_WAIT
    with suppress(DBAPIError):
        while time.monotonic() < deadline and outbox.database.run(
            lambda tx: tx.value(_IS_FAR_AHEAD)
        ):
            time.sleep(0.3)


def run(agent, seed, events, gap, diary):
    deliver_event = partial(deliver_or_redeliver, outbox := oncebox.Outbox(), agent, seed)
    done = diary.read_text().count("\n") if diary.exists() else 0
    with diary.open("a", buffering=1) as acknowledged, ThreadPoolExecutor(AT_ONCE) as pool:
        for first in range(done, events, AT_ONCE):
            began = time.monotonic()
            let_the_others_catch_up(outbox)
            for key in pool.map(deliver_event, range(events)[first : first + AT_ONCE]):
                print(key, file=acknowledged)
            time.sleep(max(0, began + gap * AT_ONCE - time.monotonic()))


if __name__ == "__main__":
    name, seed, events, gap, diary = sys.argv[1:]
    run(name, seed, int(events), float(gap), Path(diary))
