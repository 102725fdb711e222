import pytest

from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.mcp import create_kind
from tests.support.waiting import until

ENDINGS = {
    "": ("done", 1),
    "flood": ("done", 1),
    "huge": ("done", 1),
    "long": ("done", 1),
    "huge error": ("in_doubt", 1),
    "error": ("in_doubt", 1),
    "refuse": ("in_doubt", 0),
    "-32700": ("failed", 0),
    "-32600": ("failed", 0),
    "-32601": ("failed", 0),
    "-32602": ("in_doubt", 1),
    "-32603": ("in_doubt", 1),
    "garble": ("in_doubt", 1),
    "asks": ("in_doubt", 1),
    "asks in vain": ("in_doubt", 1),
}
# The SDK gives the first three of these the codes of a refusal.
OVER_HTTP = {
    **dict.fromkeys(("202", "303", "page", "424", "502"), ("in_doubt", 1)),
    **dict.fromkeys(("404 after", "429 after", "500 after"), ("in_doubt", 1)),
    **dict.fromkeys(("429", "403"), ("ready", 0)),
    "413": ("failed", 0),
}
SEARCH = {"server": "tracker", "tool": "search", "arguments": {"title": "{{ payload.title }}"}}
ONCE = {"first": "1h", "max": "1h"}


@pytest.fixture(params=["command", "url"])
def either(request, tracker):
    return tracker.listen() if request.param == "url" else tracker


def endings(box, tracker, hows):
    effects = {how: tracker.record(f"t {how}", how) for how in hows}
    box.drain()
    return {
        how: (box.get(e).state, tracker.titles().count(f"t {how}")) for how, e in effects.items()
    }


def test_each_answer_has_its_outcome(box, either):
    either.apply(create=create_kind(retry=ONCE, slots=1))
    expected = ENDINGS | (OVER_HTTP if "url" in either.section else {})
    assert endings(box, either, expected) == expected
    assert box.get(1).result["structuredContent"] == {"number": 1}
    assert "larger than the 4 MiB" in box.get(3).result["content"][0]["text"]
    assert box.get(4).result["content"][0]["text"].startswith("éé")


def test_errors_can_be_refusals_and_rules_tell_them_apart(box, tracker):
    rules = [
        {"when": "reply.is_error && reply.text.contains('mirror')", "then": "done"},
        {"when": "reply.code == -32603", "then": "failed"},
        {"when": "reply.structured != null && reply.structured.number > 99", "then": "unknown"},
    ]
    tracker.apply({"errors": "refused"}, create=create_kind(rules, result="{{ reply.text }}"))
    expected = {
        "refuse": ("failed", 0),
        "error": ("done", 1),
        "-32603": ("failed", 1),
        "": ("done", 1),
    }
    expected |= dict.fromkeys(("output", "-32602", "huge"), ("in_doubt", 1))
    assert endings(box, tracker, expected) == expected
    assert box.get(4).result == "Opened #3."


def test_an_answer_does_not_open_the_breaker_and_the_model_gets_its_text(box, tracker):
    tracker.apply(create=create_kind(breaker={"pause": "1h", "max_pause": "1h"}))
    box.dispatch()
    for how, words in (
        ("error", "The mirror is down."),
        ("-32603", "It broke."),
        ("-32601", "No."),
    ):
        assert words in str(
            box.outbox.tools(how, wait=60).call("create", {"title": "t", "how": how})
        )


@pytest.mark.parametrize("how", ["hang", "die"])
def test_a_server_that_hangs_or_dies_leaves_one_doubt_and_harms_no_other_kind(
    box, tracker, provider, how
):
    tracker.apply(create=create_kind(timeout="3s"), charge=http_kind())
    box.dispatch()
    lost = tracker.record("lost", how)
    until(tracker.titles)
    (first,) = (tracker.folder / "pids").read_text().split()
    later = tracker.record("later")
    assert box.settles(box.record()).state == "done"
    assert [box.settles(each).state for each in (lost, later)] == ["in_doubt", "done"]
    assert tracker.titles() == ["lost", "later"]
    assert int(first) not in [each.pid for each in tracker.processes()]


def test_a_server_that_died_or_restarted_between_calls_leaves_nothing_in_doubt(box, either):
    either.apply()
    box.dispatch()
    for title in "abc":
        assert box.settles(either.record(title)).state == "done"
        (process,) = either.processes()
        process.kill()
        if "url" in either.section:
            either.process.wait()
            either.listen()
        until(lambda: process.pid not in [each.pid for each in either.processes()])  # noqa: B023
    assert either.titles() == list("abc")


def test_a_server_that_cannot_be_reached_gets_nothing_and_the_reason_says_why(
    box, tracker, monkeypatch
):
    monkeypatch.setenv("PEM", "-----BEGIN KEY-----\nsecret one\nsecret two\n-----END KEY-----")
    printing = ["/bin/sh", "-c", 'echo "$KEY" >&2']
    complaining = ["/bin/sh", "-c", "echo Bad token $TOKEN >&2"]
    for server, why in [
        ({"command": ["no-such-server"]}, "There is no program no-such-server on the PATH."),
        ({"command": complaining, "env": {"TOKEN": "${PATH}"}}, 'last wrote: "Bad token ${PATH}"'),
        ({"command": printing, "env": {"KEY": "${PEM}"}}, 'wrote: "${PEM} ${PEM} ${PEM}"'),
        ({"command": ["/bin/sleep", "60"], "timeout": "200ms"}, "did not answer within 200ms"),
        ({"command": ["x"], "env": {"A": "${NOT_SET}"}}, "${NOT_SET} is not set"),
        (
            {"command": None, "url": f"http://127.0.0.1:{tracker._port}/mcp"},
            "Connection refused. Check",
        ),
    ]:
        tracker.apply(server, create=create_kind(retry=ONCE))
        effect = tracker.record(why.replace("$", ""))
        box.drain()
        assert (box.get(effect).doubt_since, why in box.get(effect).reason) == (None, True), (
            box.get(effect)
        )
        box.cli("cancel", effect.id)


def test_a_tool_that_is_no_longer_listed_holds_its_effects_until_it_is_back(box, either):
    either.apply()
    (either.folder / "tools").write_text("[]")
    box.dispatch()
    effect = either.record("a")
    assert "no longer lists the tool issues.create" in box.reaches(effect, "waiting").reason
    (either.folder / "tools").unlink()
    assert (box.settles(effect).state, either.titles()) == ("done", ["a"])


def test_writes_to_a_command_go_one_at_a_time_across_dispatchers_and_kinds(box, tracker):
    tracker.apply(create=create_kind(), other=create_kind())
    box.dispatch(), box.dispatch()
    for number in range(20):
        tracker.record(str(number), "slow", ["create", "other"][number % 2])
    assert box.comes_to_rest() == {"done": 20}
    assert (len(tracker.titles()), (tracker.folder / "overlapped").exists()) == (20, False)


def test_a_child_gets_only_the_catalogs_environment_and_no_secret_is_stored(
    box, tracker, monkeypatch
):
    monkeypatch.setenv("TOKEN", "tok_1234567890")
    facts = {"env": {"mcp": {"server": "tracker", "tool": "surroundings"}}}
    tracker.apply({"env": {"TRACKER_TOKEN": "${TOKEN}"}}, create=create_kind(facts=facts))
    (tracker.folder / "old").touch()
    effect = tracker.record("a", "echo")
    box.drain()
    assert box.get(effect).facts["env"][:-1] == "TRACKER_TOKEN=${TOKEN}"
    assert (box.get(effect).state, "tok_123" in box.everything_stored()) == ("done", False)


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_stubborn_child_and_its_own_end_with_their_dispatcher(box, tracker, ending):
    tracker.apply()
    (tracker.folder / "stubborn").touch()
    dispatcher = box.spawn_dispatcher(lease="30s")
    assert (box.settles(tracker.record("a")).state, len(tracker.processes())) == ("done", 2)
    getattr(dispatcher, ending)()
    until(lambda: not tracker.processes())


def test_a_lookup_settles_doubt_and_an_error_is_no_absence(box, either):
    lookup = {"mcp": SEARCH, "found": "size(answer.hits) > 0", "absent_after": "1ms"}
    facts = {"same": {"mcp": SEARCH}}
    checks = [{"that": "size(facts.same.hits) == 0", "else": "It exists."}]
    either.apply(create=create_kind(lookup=lookup), guarded=create_kind(facts=facts, checks=checks))
    (either.folder / "broken search").touch()
    box.dispatch()
    effect = either.record("a", "error")
    until(lambda: "The index is down" in str(box.get(effect).reason))
    (either.folder / "broken search").unlink()
    assert box.reaches(effect, "done").result == {"hits": [1]}
    assert (box.settles(either.record("a", kind="guarded")).reason, either.titles()) == (
        "It exists.",
        ["a"],
    )


def test_oauth2_and_a_rejected_token(box, tracker, provider):
    tokens = iter(["stale-token", "fresh-token"])
    provider.routes["/token"] = answer(body=lambda _: {"access_token": next(tokens)})
    (tracker.folder / "authorization").write_text("Bearer fresh-token")
    oauth2 = {"token_url": "${PROVIDER_URL}/token", "client_id": "a", "client_secret": "${HOME}"}
    tracker.listen().apply({"oauth2": oauth2})
    box.dispatch()
    assert (box.settles(tracker.record("a")).state, tracker.titles()) == ("done", ["a"])


def test_arguments_arrive_exactly_or_not_at_all(box, tracker):
    keyed = {"key_field": "request_id", "remembered_for": "1h"}
    tracker.apply(create=create_kind(schema={"type": "object"}) | {"repeat": keyed})
    exact = {"title": "a\n\u2028é", "id": 12345678901234567890123, "price": 19.99, "note": None}
    box.record_raw("create", "a", exact)
    box.sql(
        """SELECT oncebox.record('create', 'b', '{"title": "b", "n": 0.12345678901234567891}')"""
    )
    box.drain()
    assert tracker.written() == [exact | {"request_id": box.get(1).provider_key}]
    assert "more digits than MCP carries" in box.get(2).reason


def test_an_approval_lapses_when_the_server_is_another(box, tracker):
    kind = create_kind(policy=[{"name": "all", "then": "review"}])
    tracker.apply(create=kind)
    effect = tracker.record("a")
    box.drain()
    box.cli("approve", effect.id)
    tracker.listen().apply(create=kind)
    box.drain()
    assert (box.get(effect).reason[:23], tracker.titles()) == ("The approval has lapsed", [])


def test_tenants_share_no_child_process(box, tracker):
    tracker.apply(create=create_kind(per_tenant=True))
    box.dispatch()
    for tenant, key in (("acme", "1"), ("beta", "1"), ("acme", "2")):
        assert box.settles(box.record("create", key, {"title": key}, tenant=tenant)).state == "done"
    assert (tracker.titles(), len(tracker.processes())) == (["1", "1", "2"], 2)
