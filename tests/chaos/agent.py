"""An agent that repeats itself, changes its mind and rolls back.

Its own table, written in the same transactions, says what it committed. Its diary says which
commits were acknowledged, and where to take up again after a kill.
"""

import json
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

import oncebox

REMEMBER = text("INSERT INTO decisions VALUES (:key, CAST(:effects AS jsonb))")
EFFECTS_PER_EVENT = 5


class RollBack(Exception):
    pass


def choose(dice, agent, number):
    kinds = ["charge", "points", "profile", dice.choice(["receipt", "booking"])]
    kinds += [dice.choice(["purchase", "refund", "text"])]
    place = {"account": f"{agent}/{number % 40}", "number": number}
    return {kind: {"amount": dice.randint(1, 1000), "wording": "first", **place} for kind in kinds}


def handle(outbox, key, effects, *, as_decision, rolls_back=False):
    """Until it has an answer, as a webhook is delivered until it is acknowledged."""
    intents = [
        oncebox.Intent(kind, payload, None if as_decision else key)
        for kind, payload in effects.items()
    ]
    while True:
        try:
            with suppress(RollBack, oncebox.Conflict), outbox.engine.begin() as connection:
                if as_decision:
                    is_first = outbox.decide(connection, key, intents).created
                else:
                    is_first = outbox.record_many(connection, intents)[0].created
                if is_first:
                    connection.execute(REMEMBER, {"key": key, "effects": json.dumps(effects)})
                if rolls_back:
                    raise RollBack
            return
        except DBAPIError:
            time.sleep(0.1)


def run(agent, seed, events, gap, diary):
    outbox = oncebox.Outbox()
    done = diary.read_text().count("\n") if diary.exists() else 0
    with diary.open("a", buffering=1) as acknowledged:
        for number in range(done, events):
            began, dice, key = (
                time.monotonic(),
                random.Random(f"{seed}/{agent}/{number}"),
                f"{agent}-{number}",
            )
            effects, as_decision = choose(dice, agent, number), dice.random() < 0.5
            if dice.random() < 0.1:
                regretted = key if dice.random() < 0.5 else f"{key}-abandoned"
                wrong = {kind: payload | {"amount": -1} for kind, payload in effects.items()}
                handle(outbox, regretted, wrong, as_decision=as_decision, rolls_back=True)
            handle(outbox, key, effects, as_decision=as_decision)
            if dice.random() < 0.2:
                again = {kind: payload | {"wording": "second"} for kind, payload in effects.items()}
                rerun = dice.choice([effects, again, choose(dice, agent, number)])
                rerun = (
                    rerun
                    if as_decision
                    else {kind: rerun.get(kind, effects[kind]) for kind in effects}
                )
                handle(outbox, key, rerun, as_decision=as_decision)
            print(key, file=acknowledged)
            time.sleep(max(0, began + gap - time.monotonic()))


if __name__ == "__main__":
    name, seed, events, gap, diary = sys.argv[1:]
    run(name, seed, int(events), float(gap), Path(diary))
