import itertools
import re

import pytest
from msgspec.structs import replace
from sqlalchemy.exc import DBAPIError

from oncebox.states import CANCELLABLE, State
from oncebox_core.effects.follow_ups import move
from oncebox_core.effects.jobs import read_job
from oncebox_core.effects.moves import Move
from tests.support.kinds import http_kind
from tests.support.paths import ROOT

GROUPS = {"[*]": [None], "unsent": CANCELLABLE}


def test_the_diagram_shows_exactly_the_legal_moves(box):
    page = (ROOT / "docs/guarantees.md").read_text()
    arrows = re.findall(r"^ +(\S+) --> (\w+): (.+)$", page, re.MULTILINE)
    drawn = {
        (source, event, target)
        for start, target, events in arrows
        for source in GROUPS.get(start, [start])
        for event in events.split(", ")
    }
    assert drawn == box.legal_moves()


def test_every_state_can_be_reached_and_only_the_provider_takes_back_done(box):
    legal = box.legal_moves()
    assert {target for *_, target in legal} == set(State)
    assert {source for source, *_ in legal} >= set(State) - {State.ERRORED}
    from_done = {move for move in legal if move[0] == State.DONE}
    assert from_done == {(State.DONE, "reported", State.FAILED)}


def test_the_store_refuses_to_move_a_done_effect_anywhere(box, provider):
    box.apply(charge=http_kind("at_most_once"))
    effect = box.record()
    box.drain()
    run = box.outbox.database.run
    job = run(read_job, effect.id)
    for target, event in itertools.product(State, ("allowed", "retried", "confirmed")):
        with pytest.raises(DBAPIError, match=f"from done to {target}|state_is_consistent"):
            run(move, [Move.of(job, target, event, "x")], "test")
    # Nor does it help to claim another starting state: the row is not in it.
    lying = Move.of(replace(job, state="waiting"), "ready", "allowed")
    assert run(move, [lying], "test") == set()
    box.drain()
    assert (box.get(effect).state, len(provider.requests)) == ("done", 1)


def test_one_illegal_move_keeps_its_whole_batch_from_being_written(box):
    box.apply(charge=http_kind())
    jobs = [box.outbox.database.run(read_job, box.record(key=key).id) for key in "AB"]
    moves = [
        Move.of(job, "cancelled", event, "x")
        for job, event in zip(jobs, ("cancelled", "confirmed"), strict=True)
    ]
    with pytest.raises(DBAPIError, match="from proposed to cancelled"):
        box.outbox.database.run(move, moves, "test")
    assert box.counts() == {"proposed": 2}


def test_sql_is_held_to_the_same_table_and_no_third_statement_writes_a_state(box):
    box.apply(charge=http_kind())
    box.record()
    cancel = """SELECT oncebox.move(jsonb_populate_record(e, '{"state": "cancelled", "reason": "x"}'),
                %s, 'test', 'x') FROM oncebox.effect e"""
    with pytest.raises(Exception, match="from proposed to cancelled by the event confirmed"):
        box.sql(cancel, "confirmed")
    box.sql(cancel, "called_off")
    assert box.counts() == {"cancelled": 1}
    files = [ROOT / "migrations/oncebox_migrations/schema.sql"]
    files += [
        f
        for each in ("library", "core", "dispatcher", "service")
        for f in (ROOT / each).rglob("*.py")
    ]
    assert sum(len(re.findall(r"SET \(?state\b", each.read_text())) for each in files) == 2
