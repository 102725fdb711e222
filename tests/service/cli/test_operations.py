import pytest

from tests.support.http_provider import act_then, answer
from tests.support.kinds import charge_kind
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def catalog(box, provider):
    box.apply(charge=charge_kind(retry={"first": "9m"}), once=charge_kind(repeat="at_most_once"))


@pytest.fixture
def attempted(box, provider):
    def attempted(kind, behaviour, key="ORD-1"):
        provider.then(behaviour)
        effect = box.record(kind, key)
        box.drain()
        return effect.id

    return attempted


def test_record_prints_a_receipt_and_a_conflict_exits_with_1(box, tmp_path):
    def record(payload, *more):
        return box.cli("record", "charge", "--key", "K", "--payload", payload, *more)

    (tmp_path / "payload.json").write_text('{"amount": 5.00}', encoding="utf-16")
    first = record('{"amount": 5}', "--json", "--run-at", "2h").json
    assert (first["outcome"], first["ok"], first["state"]) == ("created", True, "proposed")
    assert record(f"@{tmp_path}/payload.json").out.startswith("duplicate: charge was already")
    conflict = record('{"amount": 6}')
    assert (conflict.code, "different amount" in conflict.err) == (1, True)
    for payload, message in [
        ("{amount: 5}", "line 1, column 2"),
        ('{"amount": 1, "amount": 2}', "twice"),
        ('{"amount": NaN}', "NaN"),
        ('{"amount": 5,}', "comma after the last"),
        ("```json\n{}\n```", "Markdown fence"),
        ("// why\n{}", "no comments"),
        ("", "it is empty"),
        ("[" * 100_000, "nested too deeply"),
        ("@missing.json", "Cannot read missing.json"),
    ]:
        assert message in record(payload).err
    assert "time zone" in record("{}", "--run-at", "2030-01-01T09:00").err


def test_retry_uses_a_new_provider_key_and_may_correct_a_field(box, provider, attempted):
    effect = attempted("charge", answer(402, {"error": "declined"}))
    assert box.record().reply == {"status": 402, "body": {"error": "declined"}}
    assert "is not of type" in box.cli("retry", effect, "--set", "amount=lots").err
    changes = ["--set", "amount=3", "--set", "customer=007"]
    assert box.cli("retry", effect, *changes, "--by", "ops", "--reason", "smaller").code == 0
    box.drain()
    first, second = provider.requests
    assert (first.key != second.key, second.json) == (True, {"amount": 3, "customer": "007"})
    (retried,) = [entry for entry in box.history(effect) if entry.event == "retried"]
    assert (retried.actor, retried.reason) == ("user:ops", "Retried by user:ops: smaller.")
    assert retried.detail["previous_payload"] == {"amount": 5}
    assert box.record().outcome == box.record(payload=second.json).outcome == "duplicate"
    assert "effect 1 is done" in box.cli("retry", effect).err


def test_cancel_ends_what_was_not_sent_and_leaves_doubt_otherwise(box, provider, attempted):
    unsent, doubtful = attempted("charge", answer(429), "A"), attempted("charge", answer(500), "B")
    states = [
        box.cli("cancel", effect, "--json").json["state"] for effect in (unsent, doubtful, unsent)
    ]
    assert states == ["cancelled", "in_doubt", "cancelled"]
    assert box.events(unsent).count("cancelled") == 1
    assert "then resolve it" in box.cli("retry", doubtful).err


def test_a_running_effect_cannot_be_cancelled(box, provider):
    provider.holding = True
    effect = box.record()
    box.dispatch()
    until(lambda: provider.requests)
    assert "is running" in box.cli("cancel", effect.id).err
    provider.holding = False


def test_resolve_as_done_or_failed_sends_nothing(box, provider, attempted):
    done, failed = (attempted("once", act_then("close"), key) for key in "AB")
    assert box.cli("resolve", done, "--as", "done", "--result", '{"id": 7}').code == 0
    assert box.cli("resolve", failed, "--as", "failed").code == 0
    box.drain()
    assert (box.get(done).result, box.get(failed).state, len(provider.requests)) == (
        {"id": 7},
        "failed",
        2,
    )
    assert "Only an effect in doubt" in box.cli("resolve", done, "--as", "not-sent").err


def test_resolve_as_not_sent_clears_doubt_and_keeps_the_provider_key(box, provider, attempted):
    effect = attempted("charge", answer(500))
    box.sql("UPDATE oncebox.effect SET doubt_since = now() - interval '2d', due_at = now()")
    box.drain()
    assert box.get(effect).state == "in_doubt"
    box.apply("a-new-namespace", charge=charge_kind())
    box.cli("resolve", effect, "--as", "not-sent")
    provider.then(answer(400))
    box.drain()
    assert (box.get(effect).state, len({request.key for request in provider.requests})) == (
        "failed",
        1,
    )


def test_pause_holds_a_kind_and_resume_frees_it(box, provider):
    assert box.cli("pause", "charge", "--by", "ops", "--reason", "outage").code == 0
    assert "already" in box.cli("pause", "charge").out
    held, free = box.record("charge"), box.record("once")
    box.drain()
    assert box.get(held).reason == "The kind charge is paused by user:ops: outage."
    assert (box.get(free).state, len(provider.requests)) == ("done", 1)
    box.cli("resume", "charge")
    box.drain()
    assert box.get(held).state == "done"
    assert box.sql("SELECT event, reason FROM oncebox.kind_history") == [
        ("paused", "outage"),
        ("resumed", None),
    ]
    assert "Did you mean charge?" in box.cli("pause", "chrage").err


def test_bulk_filters_and_dry_run(box, provider):
    provider.default = answer(400)
    for number in range(150):
        box.record("charge", number)
    other = box.record("once")
    box.drain()
    box.sql("UPDATE oncebox.intent SET created_at = now() - interval '3h' WHERE id <= 10")
    filters = ["--kind", "charge", "--state", "failed", "--since", "2h"]
    assert "Would retry 140 effects" in box.cli("retry", *filters, "--dry-run").out
    assert "would be proposed" in box.cli("retry", other.id, "--dry-run").out
    assert box.counts() == {"failed": 151}
    assert box.cli("retry", *filters).out == "Changed 140 effects.\n"
    assert box.cli("cancel", "--key", "77", "--json").json == {"changed": [78], "skipped": {}}
    assert box.counts() == {"failed": 11, "proposed": 139, "cancelled": 1}
    assert "at least one filter" in box.cli("cancel").err
    assert "not both" in box.cli("cancel", 1, "--kind", "charge").err
    assert "not done" in box.cli("retry", "--state", "done").err


def test_list_filters_and_says_when_there_is_more(box):
    ids = [box.record("charge", key).id for key in ("A", "A-2", "B")] + [box.record("once", "A").id]
    assert [e["id"] for e in box.cli("list", "--json").json] == ids[::-1]
    assert [e["id"] for e in box.cli("list", "--key", "A", "--json").json] == [ids[3], ids[0]]
    assert box.cli("list", "--state", "done").out == "No effects match.\n"
    short = box.cli("list", "--kind", "charge", "--limit", 2)
    assert (len(short.out.splitlines()), "more than these 2" in short.err) == (3, True)


def test_show_is_a_timeline_that_says_what_the_effect_waits_for(box, provider, attempted):
    key = "[red]K[/red]\x1b[2J"
    effect = attempted("once", act_then("close"), key)
    box.record("once", key, {"amount": 5, "note": "again"})
    out = box.cli("show", effect).out
    story = [
        "[red]K[/red]\\x1b[2J",
        f"oncebox resolve {effect} --as",
        "Recorded by",
        "Attempt 1 started",
    ]
    story += ["Attempt 1 has an unknown outcome", 'absorbed. It had note = "again"']
    places = [out.index(part) for part in story]
    assert places == sorted(places)
    waiting = box.cli("show", box.record().id, "--json").json
    assert waiting["waiting_for"].startswith("A dispatcher: none is running for charge")
    assert [entry["event"] for entry in waiting["history"]] == ["recorded"]
    assert "no effect 99999999999999999999" in box.cli("show", "9" * 20).err


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:hunter2@127.0.0.1:{port}/db",
        "mysql://u:hunter2@127.0.0.1/db",
        "postgres://u:a@hunter2@127.0.0.1/db",
        "hunter2",
    ],
)
def test_a_bad_database_url_is_explained_without_its_password(box, url):
    ran = box.cli("list", "--database-url", url.format(port=box.engine.url.port))
    assert (ran.code, "URL" in ran.err, "hunter2" in ran.err) == (1, True, False)


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg"])
def test_each_url_scheme_works(box, scheme):
    assert box.cli("list", "--database-url", box.url.replace("postgresql", scheme, 1)).code == 0


def test_a_bad_setting_names_its_flag(box):
    assert (
        "--lease or ONCEBOX_LEASE is not valid. Write a number with"
        in box.cli("dispatch", "--lease", "30").err
    )


def test_an_order_that_meets_a_lock_says_to_repeat_it(box):
    locker = box.connect()
    locker.execute("SELECT FROM oncebox.lineage FOR UPDATE")
    refused = box.cli("recover")
    assert (refused.code, "Run the command again" in refused.err) == (1, True)
    locker.rollback()
    assert box.cli("recover").code == 0
