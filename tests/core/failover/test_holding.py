"""What holds after a rewind, and what a person can do about it."""

from oncebox_dispatcher import heartbeat
from oncebox_service.metrics import OutboxCollector
from tests.support.box import Box
from tests.support.http_provider import answer
from tests.support.kinds import KEYED, http_kind
from tests.support.waiting import until


def move_to_another_cluster(box):
    box.sql("UPDATE oncebox.lineage SET identity = '1' || identity")


def test_only_kinds_whose_repeat_is_surely_harmless_go_on(box, provider, api):
    allow = {"name": "rest", "then": "allow"}
    review = {"name": "large", "when": "payload.amount > 100", "then": "review"}
    going = {
        "keyed": http_kind(
            several=1,
            undo={"kind": "reversal", "payload": {}},
            notify=[{"on": "failed", "kind": "told"}],
        ),
        "upsert": http_kind("upsert", several=1),
        "allowed": http_kind(policy=[allow], several=1),
    }
    held = {
        "keyless": http_kind("at_most_once", several=1),
        "forgetful": http_kind(KEYED | {"remembered_for": "1h"}, several=1),
        "reviewed": http_kind(policy=[review, allow], several=1),
        "corrected": http_kind(may_correct=True, several=1),
        "several": http_kind(several=2),
        "further": http_kind(),
        "reversal": http_kind(several=1),
        "told": http_kind(several=1),
    }
    box.apply(**going, **held)
    box.drain()
    box.sql("UPDATE oncebox.lineage SET quiet_since = now() - interval '2h'")
    box.sql("UPDATE oncebox.witness SET at = now() - interval '2h'")
    move_to_another_cluster(box)
    for name in going | held:
        box.record(name)
    box.drain()
    assert {
        kind for (kind,) in box.sql("SELECT kind FROM oncebox.effects WHERE state = 'done'")
    } == set(going)
    assert "oncebox_rewound" in [
        f.name for f in OutboxCollector(box.url).collect() if f.samples[:1] and f.samples[0].value
    ]
    assert "another cluster" in box.cli("recover").out
    assert box.cli("recover", "--nothing-lost").code == 0
    box.drain()
    assert (box.counts(), len(provider.effects)) == ({"done": 11}, 11)
    assert "no sign" in box.cli("recover", "--doubt").err


def test_a_restore_that_cannot_be_noticed_is_declared_and_a_retry_is_doubted_too(box, provider):
    box.apply(charge=http_kind("at_most_once"), keyed=http_kind(KEYED | {"remembered_for": "1h"}))
    provider.then(answer(402))
    failed = box.record(key="failed")
    box.drain()
    box.record(), box.record("keyed")
    box.sql("UPDATE oncebox.lineage SET quiet_since = now() - interval '2h'")
    box.sql("UPDATE oncebox.witness SET at = now() - interval '2h'")
    assert "held" in box.cli("recover", "--rewound").out
    box.drain(on_rewind="continue")
    assert "Put 1 effect in doubt" in box.cli("recover", "--doubt").out
    assert box.get(failed).state == "failed"
    box.cli("retry", failed.id)
    box.drain()
    assert (box.counts(), provider.effects) == ({"in_doubt": 3}, [])
    box.cli("resolve", failed.id, "--as", "not-sent")
    box.drain()
    assert (box.get(failed).state, len(provider.effects)) == ("done", 1)


def test_continue_holds_nothing(box, provider):
    box.apply(charge=http_kind("at_most_once"))
    box.drain()
    move_to_another_cluster(box)
    effect = box.record()
    box.spawn("dispatch", ONCEBOX_ON_REWIND="continue")
    box.reaches(effect, "done")


def test_a_retry_that_was_lost_keeps_its_provider_key(site, provider, tmp_path):
    box = site.open(tmp_path)
    box.apply(charge=http_kind())
    provider.then(answer(402))
    effect = box.record()
    box.dispatch()
    box.reaches(effect, "failed")
    go_back = site.dump()
    box.cli("retry", effect.id)
    box.reaches(effect, "done")
    go_back()
    until(lambda: box.cli("recover", "--json").json["lost"])
    box.cli("recover", "--doubt")
    assert (box.get(effect).state, box.get(effect).provider_key) == (
        "in_doubt",
        provider.effects[0].key,
    )
    box.cli("resolve", effect.id, "--as", "not-sent")
    box.reaches(effect, "done")
    assert len(provider.effects) == 1


def test_past_the_bound_of_its_memory_an_account_is_partial(site, provider, tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "MOST_CALLS", 3)
    box = site.open(tmp_path)
    box.apply(charge=http_kind("at_most_once", slots=2))
    box.dispatch()
    box.reaches(box.record(payload={"n": 0}), "done")
    go_back = site.dump()
    box.record_numbered("charge", 8)
    until(lambda: len(provider.effects) == 9)
    go_back()
    until(lambda: box.cli("recover", "--json").json["gap"]["is_partial"])
    box.record_numbered("charge", 8)
    box.cli("recover", "--doubt")
    assert (box.counts(), provider.numbers()) == ({"done": 1, "in_doubt": 8}, list(range(9)))


def test_a_dispatcher_that_started_after_a_restore_is_no_witness_of_it(box, provider):
    box.apply(charge=http_kind("at_most_once"), other=http_kind())
    box.dispatch(kinds=["other"])
    box.reaches(box.record("other"), "done")
    effect = box.record()
    box.cli("recover", "--rewound")
    until(lambda: not box.cli("recover", "--json").json["gap"]["owing"])
    box.cli("recover", "--doubt")
    assert box.get(effect).state == "in_doubt"


def test_an_accepted_effect_may_have_failed_and_been_retried_in_the_gap(box, provider):
    later = {"replies": [{"when": "true", "then": "accepted"}]}
    box.apply(charge=http_kind("at_most_once", later, accepted={"reference": "{{ key }}"}))
    effect = box.record(key="P-1")
    box.drain()
    box.cli("recover", "--rewound", "--doubt")
    box.sql("SELECT oncebox.settle('charge', 'P-1', 'failed')")
    box.drain()
    assert box.cli("retry", effect.id).code == 0
    box.drain()
    assert (box.get(effect).state, len(provider.effects)) == ("in_doubt", 1)


def test_nothing_can_be_decided_during_a_hold_by_any_way_in(box, provider, api):
    box.apply(refund=http_kind("at_most_once", policy=[]))
    effect = box.record("refund")
    box.drain()
    move_to_another_cluster(box)
    operator = api.client("operator", "approver")
    for verb in ("approve", "reject", "cancel"):
        assert "oncebox recover" in box.cli(verb, effect.id).err
        assert operator.post(f"/v1/effects/{effect.id}/{verb}").status_code == 409
    assert "oncebox recover" in box.cli("undo", "ORD-1").err
    with box.engine.begin() as connection:
        assert box.outbox.cancel(connection, "refund", "ORD-1") == "too_late"
    assert box.get(effect).state == "awaiting_approval"
    assert box.cli("recover", "--doubt").code == 0
    assert box.get(effect).state == "in_doubt"


def test_neons_own_timeline_shows_a_restore_and_its_settings_are_no_fault(
    own_cluster, provider, tmp_path
):
    """Neon cannot run here. Its documented setting stands in for it."""
    with Box(own_cluster.url, tmp_path) as box:

        def on_timeline(name):
            box.sql(
                f"ALTER DATABASE {box.value('SELECT current_database()')} SET neon.timeline_id = '{name}'"
            )
            box.engine.dispose()

        box.apply(mail=http_kind("at_most_once"))
        assert "fsync" in box.cli("doctor").out
        on_timeline("first")
        box.drain()
        box.cli("recover", "--nothing-lost")
        assert "fsync" not in box.cli("doctor").out
        on_timeline("restored")
        effect = box.record("mail")
        box.drain()
        assert ("oncebox recover" in box.get(effect).reason, provider.requests) == (True, [])
