"""Run agents through faults, stop the faults, wait for everything to settle, and check."""

import json
import math
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.chaos import checker, faults
from tests.chaos.agent import EFFECTS_PER_EVENT
from tests.chaos.fleet import Agent, Fleet
from tests.chaos.people import name_of
from tests.support.dumps import dump

AGENTS = ("a", "b")
SECONDS_PER_FAULT = 1.0
STALLED_SECONDS = 90
_HURRY = """UPDATE oncebox.effect SET due_at = now() WHERE id IN (
    SELECT id FROM oncebox.effect WHERE state IN ('in_doubt', 'accepted') AND finished_at IS NULL
    AND due_at > now() + interval '5s' FOR NO KEY UPDATE SKIP LOCKED)"""


@dataclass
class Result:
    violations: list
    states: Counter
    faults: Counter
    events: Counter
    gaps: Counter
    lost_acks: int
    share_amid_faults: float


def run(folder, mode, seed, effects, fault_count, without=None, deck=None):
    dice, each = random.Random(seed), math.ceil(effects / EFFECTS_PER_EVENT / len(AGENTS))
    planned = faults.schedule(deck or faults.BY_MODE[mode], fault_count, dice)

    def acknowledged():
        return [key for agent in fleet.agents for key in agent.acknowledged()]

    with Fleet(folder) as fleet:
        fleet.start(mode, seed, without)
        box, people = fleet.box, fleet.people
        people.start()
        fleet.callback(people.leaving.set)
        _await(lambda: box.value("SELECT 3 - count(*) FROM oncebox.dispatcher"))
        gap = fault_count * SECONDS_PER_FAULT / each
        fleet.agents += [Agent(fleet, name, seed, each, gap) for name in AGENTS]
        with ThreadPoolExecutor(16) as pool:
            struck = []
            for place, fault in enumerate(planned, 1):
                due = each * len(AGENTS) * place // (fault_count + 1)
                _await(lambda due=due: max(0, due - len(acknowledged())))
                assert len(acknowledged()) >= due, f"The agents have stalled. See {folder}."
                # So that each fault meets calls, also where the dispatchers are slow to start.
                _await(lambda due=due: max(0, due * 3 - len(fleet.provider.ledger)), patience=5)
                struck.append(pool.submit(fault, fleet, random.Random(dice.random())))
        amid_faults = len(fleet.provider.ledger)
        for fault in struck:
            fault.result()
        _await(lambda: each * len(AGENTS) - len(acknowledged()))
        unsettled = """SELECT count(*) + (SELECT count(*) FROM to_undo)
                              + (SELECT count(*) FROM oncebox.undo_request WHERE is_open)
                       FROM oncebox.effect WHERE finished_at IS NULL OR state = 'failed' AND kind <> 'credit'"""
        # A dispatcher that was cut off has yet to hand in its old reports.
        _await(lambda: sum(member.link.is_down_for > -3 for member in fleet.members))
        # Lookups back off, and waiting for that would only make the run longer.
        _await(lambda: box.sql(_HURRY) or box.value(unsettled), pause=1)
        people.leaving.set()
        people.join()
        crashes = [("crashed", member.name) for member in fleet.members if member.has_crashed()]
        for member in fleet.dispatchers:
            member.lives[-1].stop()
        return _judge(fleet, people, acknowledged(), crashes, planned, amid_faults)


def _await(left, pause=0.2, patience=STALLED_SECONDS):
    """Until nothing is left, or it has stopped changing. The checker then says what is wrong."""
    last, since = None, time.monotonic()
    while (now := left()) > 0 and time.monotonic() - since < patience:
        if now != last:
            last, since = now, time.monotonic()
        time.sleep(pause)


def _judge(fleet, people, acknowledged, crashes, planned, amid_faults):
    box = fleet.box
    rows = box.sql("SELECT kind, payload, state FROM oncebox.effects")
    bookings = [
        {"kind": "booking", "key": key, "amount": amount}
        for key, amount, writes in box.sql("SELECT key, amount, writes FROM bookings")
        for _ in range(writes)
    ]
    violations = checker.check(
        committed=dict(box.sql("SELECT key, effects FROM decisions")),
        corrected={key for (key,) in box.sql("SELECT key FROM corrections")},
        acknowledged=acknowledged,
        notes=people.notes,
        ledger=fleet.provider.ledger + bookings,
        changed_requests=fleet.provider.changed_requests,
        states={name_of(kind, payload): state for kind, payload, state in rows},
    )
    (fleet.folder / "evidence.json").write_text(json.dumps([fleet.provider.ledger, people.notes]))
    if violations:
        (fleet.folder / "outbox.sql").write_text(dump(fleet.cluster.url))
    if (audit := box.cli("audit", "verify")).code:
        violations.append(("broken seal", audit.err))
    violations += [("illegal move", each) for each in box.illegal_moves()]
    counted = box.cli("report", "--json").json["rejection"]["of"]
    violations += [("miscounted in the report", counted)] * (counted != len(rows))
    return Result(
        violations + crashes,
        Counter(state for *_, state in rows),
        Counter(fault.__name__.replace("_", " ") for fault in planned),
        Counter(dict(box.sql("SELECT event, count(*) FROM oncebox.history GROUP BY 1"))),
        Counter(dict(box.sql("SELECT verdict, count(*) FROM oncebox.rewind GROUP BY 1"))),
        sum(member.link.dropped for member in fleet.members),
        amid_faults / len(fleet.provider.ledger),
    )
