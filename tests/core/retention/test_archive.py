"""Old events leave the database. Nothing is lost on the way, and no repeat of one is sent."""

import gzip
import json
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

import oncebox
from oncebox import Intent
from oncebox_core import archiving
from tests.support.box import COMMAND
from tests.support.dumps import dump
from tests.support.http_provider import act_then, answer
from tests.support.kinds import http_kind
from tests.support.tenants import tenant_kind
from tests.support.waiting import PATIENCE_SECONDS, until

A, B = {"order": "A-1", "cents": 500}, {"order": "B-2", "cents": 900}


def archive(box, older_than="1ms"):
    return box.cli("archive", box.folder / "archive", "--older-than", older_than, "--json").json


def files(box):
    return sorted((box.folder / "archive").iterdir())


def archived(box):
    lines = (
        line for path in files(box) for line in gzip.decompress(path.read_bytes()).splitlines()
    )
    return [each for each in map(json.loads, lines) if each["type"] == "effect"]


def verified(box, *options):
    ran = box.cli("audit", "verify", *options)
    return ran.err if ran.code else "intact"


@pytest.fixture
def sent(box, provider):
    box.apply(charge=http_kind("at_most_once", may_differ=["note"]))
    box.record_numbered("charge", 6)
    box.drain()
    return box


def test_effects_and_history_move_whole_and_a_repeat_is_still_recognised(sent, provider):
    box = sent
    box.record(key="ORD-1", payload={"amount": 5, "note": "PRIVATE"}, run={"id": "run-1"})
    box.outbox.note("run-1", step="PRIVATE too")
    box.drain()
    history = box.sql("SELECT id, event FROM oncebox.history ORDER BY 1")
    assert archive(box, "1d")["effects"] == 0
    head = box.cli("audit", "head").out
    assert archive(box) == {"effects": 7, "notes": 1, "files": 2, "left": {}}
    assert (box.counts(), "PRIVATE" in dump(box.url)) == ({}, False)
    assert sorted((h["id"], h["event"]) for e in archived(box) for h in e["history"]) == history
    assert archived(box)[-1]["payload"] == {"amount": 5, "note": "PRIVATE"}
    assert verified(box, "--head", head) == "intact"
    assert "may have been archived" in box.cli("show", 1).err

    for _ in range(2):
        again = box.record(key="ORD-1", payload={"amount": 5, "note": "Reworded"})
        assert (again.id, again.outcome, again.state) == (7, "duplicate", "done")
        with pytest.raises(oncebox.Conflict, match="amount"):
            box.record(key="K-1", payload={"n": 1, "amount": 6})
        assert box.record_raw("charge", "K-2", {"n": 2}) == 2
        with pytest.raises(oncebox.Conflict), box.engine.begin() as connection:
            box.outbox.record_many(connection, [Intent("charge", {"n": 0}, "K-3")])
        assert "It was archived" in box.cli("show", 7).out
        box.drain()
        assert (verified(box), archive(box)["effects"], verified(box)) == ("intact", 2, "intact")
    assert len(provider.effects) == 7


def test_an_agents_redelivery_gets_each_of_its_calls_back(box, provider):
    box.apply(
        refund=http_kind("at_most_once"),
        mail=http_kind("at_most_once", one_per=["order"]),
        reply=tenant_kind("at_most_once"),
    )
    box.dispatch()

    def deliver(*calls, **options):
        tools = box.outbox.tools("M-1", wait=PATIENCE_SECONDS, **options)
        return [tools.call(*call).receipt for call in calls]

    calls = [("refund", A), ("refund", B), ("mail", A), ("mail", B)]
    first = deliver(*calls), deliver(("reply", A), tenant="acme")
    assert archive(box)["effects"] == 5
    again = deliver(*calls[::-1])[::-1], deliver(("reply", A), tenant="acme")
    assert [[(r.id, r.state) for r in own] for own in again] == [
        [(r.id, "done") for r in own] for own in first
    ]
    archive(box)
    (reworded,) = deliver(("refund", A | {"cents": 501}))
    assert reworded.outcome == "conflict"
    assert deliver(("reply", A), tenant="beta")[0].outcome == "created"
    assert len(provider.effects) == 6


def pass_two_hours(box):
    box.sql(
        """UPDATE oncebox.effect SET finished_at = finished_at - interval '2h';
           UPDATE oncebox.turn SET began_at = began_at - interval '2h';
           UPDATE oncebox.stopped_call SET review_at = NULL"""
    )


@pytest.mark.parametrize("asked_at_first", [True, False])
def test_a_request_of_an_earlier_message_is_not_sent_on_redelivery(box, provider, asked_at_first):
    box.apply(refund=http_kind("at_most_once"), mail=http_kind())
    box.dispatch()

    def deliver(key, *kinds):
        tools = box.outbox.tools(key, run={"conversation": "T-1"}, wait=PATIENCE_SECONDS)
        payloads = {"refund": A | {"to": "PRIVATE"}, "mail": B}
        return [tools.call(kind, payloads[kind]).receipt.outcome for kind in kinds]

    deliver("M-1", "refund")
    deliver("M-2", "mail", *["refund"] * asked_at_first)
    assert archive(box)["effects"] == 0
    pass_two_hours(box)
    assert archive(box)["effects"] == 2
    assert (deliver("M-2", "mail", "refund"), len(provider.effects)) == (
        ["duplicate", "conflict"],
        2,
    )
    pass_two_hours(box)
    assert box.cli("erase", "M-1").code == 0
    assert ("PRIVATE" in json.dumps(archived(box)) + dump(box.url), box.events(1)[-1]) == (
        False,
        "erased",
    )


def test_a_plan_that_another_message_answered_gets_its_decision_back(box, provider):
    box.apply(refund=http_kind("at_most_once", policy=[]))

    def deliver(key):
        plan = box.outbox.plan(key, run={"conversation": "T-1"})
        plan.call("refund", A)
        return [(each.id, each.idempotency_key, each.state) for each in plan.record().effects]

    deliver("M-1")
    box.drain()
    deliver("M-2")
    box.cli("approve", 1)
    box.drain()
    pass_two_hours(box)
    assert archive(box)["effects"] == 1
    (stored,) = box.outbox.decision("M-1").effects
    assert (stored.id, stored.state, "archived" in stored.reason) == (1, "done", True)
    assert (deliver("M-2"), len(provider.effects)) == ([(1, "M-1", "done")], 1)


def test_a_call_that_was_answered_as_a_loop_is_still_known_by_its_id(box, provider):
    box.apply(bag=http_kind("at_most_once", each_call=True))
    for execution in "xz":
        for call_id in ("c1", "c2"):
            box.record("bag", "M-1", A, run={"execution": execution, "call_id": call_id})
        box.drain()
        assert (archive(box)["effects"], len(provider.effects)) == (1, 1)


@pytest.mark.parametrize("command", ["archive", "erase"])
def test_a_guarded_call_that_was_stopped_is_stopped_again(box, command):
    paid = []

    @oncebox.guard
    def refund(order: str, reason: str):
        paid.append(order)

    for _ in range(2):
        with box.outbox.tools("M-1"):
            _, second = refund("A-1", "Damaged"), refund("A-1", "It was damaged")
        assert (paid, second.receipt.conflict_cause) == (["A-1"], "same_things")
        pass_two_hours(box)
        assert archive(box)["effects"] if command == "archive" else not box.cli("erase", "M-1").code
    assert box.value("SELECT count(*) FROM oncebox.lost_event") == 0


def test_a_share_stays_while_any_kind_has_its_budget(box, provider):
    budgets = [{"name": "pot", "limit": 1, "period": "365d"}]
    box.apply(charge=http_kind(budgets=budgets), other=http_kind(budgets=budgets))
    box.record()
    box.drain()
    box.apply(charge=http_kind(), other=http_kind(budgets=budgets))
    assert archive(box)["effects"] == 0


def test_a_repeat_is_known_whatever_has_become_of_the_defaults(box, provider):
    def apply(**default):
        inner = {"type": "object", "properties": {"unit": {"type": "string", **default}}}
        fields = {"n": {}, "unit": {"type": "string", **default}, "size": inner}
        box.apply(charge=http_kind(schema={"type": "object", "properties": fields}))

    apply(default="kg")
    box.record(payload=(given := {"n": 1, "size": {}}))
    box.drain()
    archive(box)
    assert box.record(payload={"n": 1, "unit": "kg", "size": {"unit": "kg"}}).outcome == "duplicate"
    for default in ({"default": "lb"}, {}):
        apply(**default)
        assert archive(box)["effects"] == 1
        assert box.record(payload=given).outcome == "duplicate"


def test_a_guarded_tool_and_a_decision_are_not_run_again(box, provider):
    box.apply(charge=http_kind("at_most_once"))
    paid = []

    @oncebox.guard
    def refund(order: str):
        paid.append(order)
        return {"id": 1}

    for _ in range(3):
        with box.outbox.tools("M-1"):
            told = refund("A-1")
        decision = box.outbox.commit_decision(
            "D-1", [Intent("charge", {"n": len(provider.effects)})], "plan", None
        )
        box.drain()
        assert archive(box)["effects"] == 2
    assert (paid, len(provider.effects), len(decision.effects)) == (["A-1"], 1, 1)
    assert told.receipt.state == "done"


def test_what_is_unfinished_or_needs_a_person_stays_with_its_whole_event(box, provider):
    budget = {"name": "daily", "limit": 10, "period": "1d"}
    box.apply(
        charge=http_kind("at_most_once", notify=[{"on": "done", "kind": "tell"}]),
        tell=http_kind("at_most_once", {"url": "${PROVIDER_URL}/tell"}),
        lost=http_kind("at_most_once", {"url": "${PROVIDER_URL}/lost"}),
        refused=http_kind("at_most_once", {"url": "${PROVIDER_URL}/refused"}),
        counted=http_kind(budgets=[budget]),
    )
    provider.routes |= {"/lost": act_then("close"), "/refused": answer(422)}
    for kind in ("lost", "refused", "counted"):
        box.record("charge", kind)
        box.record(kind, kind)
    box.record("charge", "whole")
    box.drain()
    done = archive(box)
    assert sorted((e["kind"], e["follows_key"]) for e in archived(box)) == [
        ("charge", None),
        ("tell", "whole"),
    ]
    assert sum(done["left"].values()) == 8
    assert box.cli("dismiss", "--key", "refused").code == 0
    assert (archive(box)["effects"], verified(box)) == (3, "intact")
    box.record("charge", "whole")
    box.drain()
    assert [each.target for each in provider.effects].count("/tell") == 4
    assert "dismiss" not in box.cli("doctor").out


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_repeat_whose_transaction_spans_the_archiving(sent, provider, isolation):
    box = sent
    with ThreadPoolExecutor(1) as pool:
        with box.engine.execution_options(isolation_level=isolation).begin() as connection:
            connection.exec_driver_sql("LOCK TABLE oncebox.intent IN ROW EXCLUSIVE MODE; SELECT 1")
            moving = pool.submit(archiving.archive, box.outbox.database, box.folder / "archive", 0)
            until(lambda: box.value("SELECT count(*) FROM oncebox.archive_mark"))
            assert box.outbox.record(connection, "charge", "K-2", {"n": 2}).id == 2
            assert not moving.done()
        assert (moving.result().effects, box.counts()) == (5, {"done": 1})
    box.record_numbered("charge", 6)
    box.drain()
    assert (len(provider.effects), verified(box)) == (6, "intact")


def test_redeliveries_that_race_with_it(box, provider, monkeypatch):
    box.apply(charge=http_kind("at_most_once"))
    box.record_numbered("charge", 40)
    box.drain()
    monkeypatch.setattr(archiving, "BATCH", 10)
    moved = []

    def redeliver(step):
        for number in count(0, step):
            if len(moved) == 4:
                return number
            own = number % 40 + 1
            assert box.record(key=f"K-{own}", payload={"n": own}).id == own
            box.sql("SELECT pg_sleep(0.02)")

    with ThreadPoolExecutor(3) as pool:
        racing = [pool.submit(redeliver, step) for step in (1, 3, 7)]
        try:
            while len(moved) < 4:
                moved.append(archive(box)["effects"])
        finally:
            moved += [0] * (4 - len(moved))
    assert all(each.result() for each in racing)
    box.drain()
    assert (sum(moved) > 10, len(provider.effects), verified(box)) == (True, 40, "intact")


# Each commit, each flush to disk and each rename is a step. The process dies just before one of them.
DYING = """
import os, signal, sys, sqlalchemy
from oncebox_core import archiving
from oncebox_service import cli

def run(steps_left):
    def step(*_):
        nonlocal steps_left
        if (steps_left := steps_left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
    for name in ("fsync", "replace"):
        setattr(os, name, lambda *given, real=getattr(os, name): (step(), real(*given)))
    sqlalchemy.event.listen(sqlalchemy.Engine, "commit", step)
    archiving.BATCH = 3
    cli.main()

for line in sys.stdin:
    if not os.fork():
        os.dup2(2, 1)
        run(int(line))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.thorough)])
def test_killed_at_any_step_and_run_again_it_loses_nothing(box, provider, stride):
    box.apply(charge=http_kind("at_most_once"))
    arguments = [
        "archive",
        box.folder / "archive",
        "--older-than",
        "1ms",
        "--database-url",
        box.url,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DYING, *arguments], **pipes) as dying:
        for step in count():
            for number in range(4):
                box.cli("cancel", box.record(key=f"K-{step}-{number}").id)
            print(step * stride, file=dying.stdin, flush=True)
            code = int(dying.stdout.readline())
            assert verified(box) == "intact"
            archive(box)
            assert [each["id"] for each in sorted(archived(box), key=lambda e: e["id"])] == list(
                range(1, 4 * step + 5)
            )
            assert box.counts() == {}
            if code != -signal.SIGKILL:
                break
    assert (code, step * stride > 20, verified(box)) == (0, True, "intact")
    assert box.record(key="K-2-1").state == "cancelled"


def rewrite(path, old, new):
    text = gzip.decompress(path.read_bytes())
    assert old in text
    path.write_bytes(gzip.compress(text.replace(old, new, 1)))


def test_an_altered_missing_or_foreign_file_fails_the_audit(sent):
    box = sent
    archive(box)
    (path,) = files(box)
    whole = path.read_bytes()
    rewrite(path, b'"n": 3', b'"n": 4')
    assert f"{path} is altered" in verified(box)
    path.unlink()
    assert f"{path} is missing" in verified(box)
    (moved := box.folder / "moved").mkdir()
    (moved / path.name).write_bytes(whole)
    assert verified(box, "--archive", moved) == "intact"
    (moved / path.name.replace("-2", "-1", 1)).write_bytes(whole)
    assert "does not know the file" in verified(box, "--archive", moved)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (b'"n": 3', b'"n": 4', "The payload of effect 3"),
        (b'"event": "confirmed"', b'"event": "refused"', "is altered"),
    ],
)
def test_a_file_that_is_altered_together_with_its_digests_fails_the_audit(sent, old, new, fault):
    box = sent
    archive(box)
    rewrite(path := files(box)[0], old, new)
    box.sql("UPDATE oncebox.archive_file SET digest = sha256(%s)", path.read_bytes())
    assert "not one that the history names" in verified(box)
    box.sql(
        """INSERT INTO oncebox.history (effect_id, revision, attempt, event, actor, payload_digest)
           SELECT 0, 0, 0, 'archived', 'eve', digest FROM oncebox.archive_file"""
    )
    assert fault in verified(box)


def test_a_folder_that_cannot_take_the_file_leaves_everything_where_it_was(sent):
    box = sent
    (taken := box.folder / "taken").write_text("")
    refused = box.cli("archive", taken / "archive", "--older-than", "1ms")
    assert (refused.code, f"Cannot write to {taken}/archive: Not a directory" in refused.err) == (
        1,
        True,
    )
    # A limit on the size of files fails a write halfway, as a full disk does.
    full = subprocess.run(
        [*COMMAND, "archive", box.folder / "archive", "--older-than", "1ms"],
        env=os.environ | {"ONCEBOX_DATABASE_URL": box.url},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (full.returncode, "File too large. Nothing has left" in full.stderr) == (1, True)
    assert (files(box), box.counts(), verified(box)) == ([], {"done": 6}, "intact")
    assert archive(box)["effects"] == 6


def test_erasure_offboarding_and_keep_for_reach_the_files(box, provider):
    kinds = {
        "charge": http_kind(notify=[{"on": "done", "kind": "tell"}]),
        "tell": http_kind(),
        "reply": tenant_kind(),
        "brief": http_kind(),
    }
    box.apply(**kinds)
    for kind, key, tenant in (
        ("charge", "erased", None),
        ("charge", "kept", None),
        ("reply", "acme", "acme"),
        ("reply", "beta", "beta"),
        ("brief", "aged", None),
    ):
        box.record(kind, key, {"text": f"of-{key}"}, tenant=tenant)
    box.drain()
    archive(box)

    def texts():
        everything = json.dumps(archived(box)) + dump(box.url)
        assert verified(box) == "intact"
        return [k for k in ("erased", "kept", "acme", "beta", "aged") if f"of-{k}" in everything]

    (folder := box.folder / "archive").rename(moved := box.folder / "moved")
    unreached = box.cli("erase", "erased")
    assert (unreached.code, "still hold what is to be erased" in unreached.err) == (1, True)
    assert "still holds what has been erased" in box.cli("doctor").out
    moved.rename(folder)
    assert "Rewrote 1 file" in box.cli("erase", "erased").out
    assert texts() == ["kept", "acme", "beta", "aged"]
    assert "0 effects, plus 1 in the archive" in box.cli("offboard", "acme", "--dry-run").out
    assert box.record("reply", "acme", {"text": "of-acme"}, tenant="acme").outcome == "duplicate"
    assert box.cli("offboard", "acme", "--dry-run", "--json").json["archived"] == 1
    assert "acme" in texts()
    assert box.cli("offboard", "acme").code == 0
    assert texts() == ["kept", "beta", "aged"]
    box.apply(**kinds | {"brief": http_kind(keep_for="1ms")})
    archive(box)
    assert texts() == ["kept", "beta"]
    assert box.record("charge", "erased", {"text": "of-erased"}).outcome == "duplicate"


def test_a_kind_with_archived_effects_keeps_the_shape_of_its_keys(sent):
    archive(sent)
    with pytest.raises(oncebox.OnceboxError, match="one_per"):
        sent.apply(charge=http_kind("at_most_once", one_per=["n"]))


def test_an_effect_that_comes_after_an_archived_one(box, provider):
    box.apply(
        charge=http_kind(),
        mail=http_kind(after=["charge"]),
        receipt=http_kind(http={"json": {"id": "{{ results.charge.id }}"}}, after=["charge"]),
    )
    box.record("charge")
    box.drain()
    archive(box)
    mail, receipt = box.record("mail"), box.record("receipt")
    box.drain()
    assert (box.get(mail).state, box.get(receipt).state) == ("done", "waiting")
    assert "results.charge" in box.get(receipt).reason
