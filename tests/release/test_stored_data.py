"""A database that a release wrote opens whole, and its open effects go out as they would have."""

import json
import re
from pathlib import Path

import psycopg
import pytest

import oncebox
from tests.release import conversations, story
from tests.release.revisions import revision_digests
from tests.support.api import Api, post
from tests.support.box import Box
from tests.support.http_provider import HttpProvider
from tests.support.kinds import order
from tests.support.mail_server import MailServer

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/dump.sql"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


@pytest.fixture
def box(release, empty_url, tmp_path, monkeypatch):
    monkeypatch.setenv("PGTZ", "UTC")
    with psycopg.connect(empty_url) as connection:
        if not connection.execute("SELECT to_regrole(%s)", [story.AGENT_ROLE]).fetchone()[0]:
            connection.execute(f"CREATE ROLE {story.AGENT_ROLE}")
        connection.execute((release / "dump.sql").read_text())
    with Box(empty_url, tmp_path) as box:
        assert box.cli("migrate").code == 0
        yield box


def only_what_was_there(now, then):
    """A later release may add fields."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: only_what_was_there(now[name], then[name]) for name in then.keys() & now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(only_what_was_there, now, then))
    return now


def test_everything_is_whole(box, expected):
    shown = expected["shown"]
    assert len({effect["state"] for effect in shown["effects"]}) >= 10
    # The reason of an effect that waits says whether any dispatcher is running now.
    seen = re.sub(r'(Waiting for a dispatcher\.)[^"]*', r"\1", json.dumps(story.observe(box)))
    assert only_what_was_there(json.loads(seen), shown) == shown
    assert "intact" in box.cli("audit", "verify", "--head", expected["head"]).out
    assert len(box.outbox.decision("erased").effects) == 1


def test_repeats_are_still_told_from_conflicts_also_after_erasure(box):
    for key in ("done", "erased"):
        assert box.record("charge", key, story.CHARGE).outcome == "duplicate"
        with pytest.raises(oncebox.Conflict):
            box.record("charge", key, story.CHARGE | {"amount": 1})


def test_tokens_grants_and_budgets_hold(box, expected):
    box.cli("recover", "--nothing-lost")
    api = Api(box)
    bot, gone = (api.client(token=expected["secrets"][name]) for name in ("bot", "gone"))
    assert [post(bot).status_code, post(bot, "text").status_code] == [201, 403]
    assert gone.get("/v1/effects").status_code == 401
    with box.engine.begin() as connection:
        connection.exec_driver_sql(f"SET LOCAL ROLE {story.AGENT_ROLE}")
        assert box.outbox.record(connection, "charge", "by-role", {"amount": 1}).created
        assert box.outbox.cancel(connection, "charge", "by-role") == "changed"
        with pytest.raises(oncebox.Forbidden):
            box.outbox.record(connection, "text", "by-role", {})
    explained = box.cli("explain", "order", "--payload", json.dumps(order(1)), "--json").json
    assert explained["budgets"] == [{"name": "purchasing", "amount": 1, "left": 2000 - 50 - 900}]


def test_open_effects_are_sent_under_the_same_keys_and_bytes(box, release, expected, monkeypatch):
    box.cli("recover", "--nothing-lost")  # A dump has been restored, so its kinds hold.
    with HttpProvider(port=story.provider_port(release)) as provider, MailServer() as mail:
        monkeypatch.setenv("PROVIDER_URL", provider.url)
        monkeypatch.setenv("SMTP_URL", f"smtp://127.0.0.1:{mail.port}")
        assert story.finish(box, provider, mail) == expected["sent"]
    box.cli("audit", "head")
    assert "intact" in box.cli("audit", "verify", "--head", expected["head"]).out


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_corrected_numbered_and_erased_calls_are_recognised_in_any_order(box, provider):
    before = box.value("SELECT count(*) FROM oncebox.effect")
    stops = {
        (event, order, each.receipt.conflict_cause)
        for event in conversations.EVENTS
        for order in (1, -1)
        for each in conversations.deliver(box, event, conversations.CALLS[::order])
        if each.receipt.outcome != "duplicate"
    }
    # Backwards, an effect is asked for again after erased ones that may have reversed it.
    assert stops == {("MSG-erased", -1, "other_choice")}
    assert box.value("SELECT count(*) FROM oncebox.effect") == before
    most = dict(box.sql("SELECT name, most_effects FROM oncebox.kind"))
    assert [most[name] for name in conversations.KINDS] == [5, 1000, 1000, 2, 1]


@pytest.mark.parametrize("release", RELEASES[2:], ids=lambda folder: folder.name)
def test_a_guarded_call_gives_its_result_and_does_not_run_again(box):
    box.cli("recover", "--nothing-lost")
    assert conversations.guarded_call(box, ["L-2"]) == {"label": "L-1"}


def test_no_released_revision_was_edited(release):
    assert {*(release / "revisions.sha256").read_text().splitlines()} <= {*revision_digests()}
