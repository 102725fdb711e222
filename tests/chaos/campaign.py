"""Run agents through faults, stop the faults, wait for everything to settle, and check."""

import json
import math
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from oncebox_core import archive_files, archiving
from tests.chaos import checker, faults
from tests.chaos.agent import AT_ONCE, EFFECTS_PER_EVENT
from tests.chaos.fleet import Agent, Fleet
from tests.chaos.people import name_of
from tests.chaos.provider import DECLINED
from tests.chaos.sabotage import SAFEGUARDS, Safeguard
from tests.support.dumps import dump

AGENTS = ("a", "b")
SECONDS_PER_FAULT = 1.0
STALLED_SECONDS = 90
_HURRY = """UPDATE oncebox.effect SET due_at = now() WHERE id IN (
    SELECT id FROM oncebox.effect WHERE state IN ('in_doubt', 'accepted') AND finished_at IS NULL
    AND due_at > now() + interval '5s' FOR NO KEY UPDATE SKIP LOCKED);
    UPDATE oncebox.stopped_call SET review_at = now() WHERE review_at > now()"""


@dataclass
class Result:
    """`evidence` is what the provider, the people and the models noted about the first violations."""

    violations: list
    evidence: list
    states: Counter
    faults: Counter
    events: Counter
    answers: Counter
    gaps: Counter
    lost_acks: int
    share_amid_faults: float


def run(folder, mode, seed, effects, fault_count, without=None):
    safeguard = SAFEGUARDS[without] if without else Safeguard()
    dice, each = random.Random(seed), math.ceil(effects / EFFECTS_PER_EVENT / len(AGENTS))
    planned = faults.schedule(safeguard.deck or faults.BY_MODE[mode], fault_count, dice)

    def acknowledged():
        return [key for agent in fleet.agents for key in agent.acknowledged()]

    with Fleet(folder) as fleet:
        fleet.start(mode, seed, without)
        box, people = fleet.box, fleet.people
        people.start()
        fleet.callback(people.leaving.set)
        _await(lambda: box.value("SELECT 3 - count(*) FROM oncebox.dispatcher"))
        # On a saturated machine a key's window closes before any repeat, so no safeguard would be needed.
        gap = fault_count * SECONDS_PER_FAULT * (4 if without else 1) / each
        fleet.agents += [Agent(fleet, "agent", name, seed, each, gap) for name in AGENTS]
        # Messages come for as long as the faults do.
        fleet.callers += [Agent(fleet, "callers", name, seed, 10**6, 0.25) for name in "xy"]
        with ThreadPoolExecutor(16) as pool:
            struck = []
            for place, fault in enumerate(planned, 1):
                due = each * len(AGENTS) * place // (fault_count + 1)
                # A failover takes acknowledgements back, so they must not be counted a second time.
                has_come = _await(lambda due=due: max(0, due - len(acknowledged())))
                assert has_come, f"The agents have stalled. See {folder}."
                # So that each fault meets calls, also where the dispatchers are slow to start.
                _await(lambda due=due: max(0, due * 3 - len(fleet.provider.ledger)), patience=5)
                struck.append(pool.submit(fault, fleet, random.Random(dice.random())))
        amid_faults = len(fleet.provider.ledger)
        for fault in struck:
            fault.result()
        last = max(len(caller.acknowledged()) for caller in fleet.callers) + 2 * AT_ONCE
        for caller in fleet.callers:
            caller.events = last
            caller.redeliver_after(caller.acknowledged())
        _await_the_sources(fleet)
        # A dispatcher that was cut off has yet to hand in its old reports.
        _await(lambda: sum(member.link.is_down_for > -3 for member in fleet.members))
        _await_rest(box)
        fleet.archiver.lives[-1].destroy()
        archiving.archive(box.outbox.database, folder / "archive", 0)
        for source in fleet.sources:
            source.redeliver_after(source.acknowledged()[: -safeguard.redelivered], gap=0.001)
        _await_the_sources(fleet)
        _await_rest(box)
        assert people.is_alive(), "The simulated people crashed, so the run proves nothing."
        people.leaving.set()
        people.join()
        crashes = [("crashed", member.name) for member in fleet.members if member.has_crashed()]
        for member in fleet.dispatchers:
            member.lives[-1].stop()
        return _judge(fleet, people, acknowledged(), crashes, planned, amid_faults)


def _await_the_sources(fleet):
    _await(lambda: sum(each.events - len(each.acknowledged()) for each in fleet.sources))


def _await_rest(box):
    unsettled = """SELECT count(*) + (SELECT count(*) FROM to_undo)
                          + (SELECT count(*) FROM oncebox.undo_request WHERE is_open)
                          + (SELECT count(review_at) FROM oncebox.stopped_call)
                   FROM oncebox.effect WHERE finished_at IS NULL OR state = 'failed' AND kind = ANY (%s)"""
    # Lookups back off, and a stopped call keeps its event out of the archive for ten minutes.
    _await(lambda: box.sql(_HURRY) or box.value(unsettled, list(DECLINED)), pause=1)


def _stored(fleet, events, moves):
    """Each effect's kind, payload and state, from the files and the database. It counts their history."""
    database, folder, rows = fleet.box.outbox.database, fleet.folder / "archive", {}
    # The runbook says to put away the files that were written in a failover's gap.
    for path in database.run(archive_files.strangers, [folder]):
        path.unlink()
    for path in folder.glob("*.gz"):
        for line in map(json.loads, archive_files.read(path)):
            if line["type"] == "effect" and not line["erased"]:
                rows[line["id"]] = (
                    line["kind"],
                    line["correction"] or line["payload"],
                    line["state"],
                )
                events.update(row["event"] for row in line["history"])
                steps = [row for row in line["history"] if row["state"]]
                sources = [None, *(row["state"] for row in steps)]
                moves |= {(s, row["event"], row["state"]) for s, row in zip(sources, steps)}  # noqa: B905
    sql = "SELECT id, kind, payload, state FROM oncebox.effects WHERE payload IS NOT NULL"
    rows |= {effect: row for effect, *row in fleet.box.sql(sql)}
    events.update(dict(fleet.box.sql("SELECT event, count(*) FROM oncebox.history GROUP BY 1")))
    return [rows[effect] for effect in sorted(rows)]


def _await(left, pause=0.2, patience=STALLED_SECONDS):
    """Returns whether nothing is left. If that stops changing first, the checker says what is wrong."""
    last, since = None, time.monotonic()
    while (now := left()) > 0 and time.monotonic() - since < patience:
        if now != last:
            last, since = now, time.monotonic()
        time.sleep(pause)
    return now <= 0


def _judge(fleet, people, acknowledged, crashes, planned, amid_faults):
    box = fleet.box
    rows = _stored(fleet, events := Counter(), moves := box.illegal_moves())
    told = [
        json.loads(line)
        for path in fleet.folder.glob("*.told")
        for line in path.read_text().splitlines()
    ]
    bookings = [
        {"kind": "booking", "key": key, "amount": amount}
        for key, amount, writes in box.sql("SELECT key, amount, writes FROM bookings")
        for _ in range(writes)
    ]
    violations = checker.check(
        committed=dict(box.sql("SELECT key, effects FROM decisions")),
        corrected={key for (key,) in box.sql("SELECT key FROM corrections")},
        acknowledged=acknowledged,
        told=told,
        refused=fleet.provider.refused,
        upheavals=fleet.upheavals,
        notes=people.notes,
        ledger=fleet.provider.ledger + bookings,
        changed_requests=fleet.provider.changed_requests,
        states={name_of(kind, payload): state for kind, payload, state in rows},
    )
    noted = [*fleet.provider.ledger, *people.notes, *told]
    (fleet.folder / "evidence.json").write_text(json.dumps([noted, fleet.upheavals]))
    keys = {about[1] for _, about in violations[:3]}
    if violations:
        (fleet.folder / "outbox.sql").write_text(dump(fleet.cluster.url))
    if (audit := box.cli("audit", "verify")).code:
        violations.append(("broken seal", audit.err))
    violations += [("illegal move", each) for each in moves - box.legal_moves()]
    counted = box.cli("report", "--json").json["rejection"]["of"]
    violations += [("miscounted in the report", counted)] * (counted != len(rows))
    return Result(
        violations + crashes,
        [each for each in noted if each["key"] in keys],
        Counter(state for *_, state in rows),
        Counter(fault.__name__.replace("_", " ") for fault in planned),
        events,
        Counter(call["told"] for call in told if call["told"] != "nothing"),
        Counter(dict(box.sql("SELECT verdict, count(*) FROM oncebox.rewind GROUP BY 1"))),
        sum(member.link.dropped for member in fleet.members),
        amid_faults / len(fleet.provider.ledger),
    )
