import pytest

from oncebox_core.stats import measures, tally
from oncebox_migrations import upgrade
from tests.support import busy_day
from tests.support.box import Box
from tests.support.http_provider import answer
from tests.support.kinds import charge_kind, http_kind


def report(box, *flags):
    return box.cli("report", "--json", *flags).json


def test_the_six_measures(box, provider, api):
    busy_day.play(box, provider, other=http_kind())
    found = report(box, "--since", "7d")
    assert found["human_intervention"] == {"rate": 2 / 6, "count": 2, "of": 6}
    assert found["rejection"] == {"rate": 2 / 6, "count": 2, "of": 6}
    assert found["first_attempt_success"] == {"rate": 0.75, "count": 3, "of": 4}
    assert found["duplicates"] == {
        "absorbed": 2,
        "reworded": 1,
        "conflicts": 1,
        "possible_duplicates": 0,
    }
    assert list(found["cost"].values()) == [None, 1.0, 2.0, 2, 4]
    assert [list(each.values()) for each in found["workflows"]] == [
        ["triage", 0.5, 1.0, 2, 3],
        ["refunds", None, 1.0, 0, 1],
    ]
    assert found["business_outcomes"] == [
        {"outcome": "stockout_avoided", "count": 2, "value": 320.5}
    ]
    assert report(box, "--since", "10m") | {"since": ""} == found | {"since": ""}
    assert api.client("viewer").get("/v1/report?since=7d").json() | {"since": ""} == found | {
        "since": ""
    }
    printed = " ".join(box.cli("report").out.split())
    assert "Human intervention rate 33.3% 2 of 6" in printed
    assert "stockout_avoided: 2 (worth 320.50)" in printed

    limited = api.client("viewer", kinds=["other"])
    theirs = limited.get("/v1/report").json()
    assert (theirs["rejection"]["of"], theirs["cost"], theirs["business_outcomes"]) == (0, None, [])
    assert limited.get("/v1/report?kind=charge").status_code == 403
    assert report(box, "--since", "2999-01-01")["rejection"] == {"rate": None, "count": 0, "of": 0}
    box.cli("erase", "A")
    box.outbox.note("rerun", step="late")
    assert report(box) | {"since": ""} == found | {"since": ""}


@pytest.mark.parametrize("since", ["7", "yesterday", "0001-01-01T00:00+10:00", "2026-03-01T09:30"])
def test_a_bad_since_names_the_forms(box, api, since):
    assert "takes a duration (2h)" in box.cli("report", "--since", since).err
    assert api.client("viewer").get("/v1/report", params={"since": since}).status_code == 400


def test_each_row_counts_once_whenever_it_commits(box, monkeypatch):
    def recorded():
        return report(box)["rejection"]["of"]

    box.apply(charge=charge_kind())
    slow, undone = box.connect(), box.connect()
    box.outbox.record(slow, "charge", "slow", {"amount": 1})
    box.outbox.record(undone, "charge", "undone", {"amount": 1})
    for count in range(1, 5):
        box.record(key=count)
        assert recorded() == count
    slow.commit()
    undone.rollback()
    box.record_numbered("charge", 12_000)
    assert recorded() == recorded() == 12_005
    for count in range(2):
        box.record(key=f"more-{count}")
        recorded()
    assert box.value("SELECT count(*) FROM oncebox.tally_cursor, unnest(uncounted)") == 1


def test_a_run_is_complete_only_while_all_its_effects_are_done(box, provider):
    box.apply(charge=http_kind())
    box.record(key=1, run={"id": "r", "cost": 2})
    box.drain()
    assert report(box)["cost"]["cost_per_complete_workflow"] == 2
    provider.then(answer(400))
    failed = box.record(key=2, run={"id": "r", "cost": 3})
    box.drain()
    assert report(box)["cost"]["complete"] == 0
    box.cli("retry", failed.id)
    box.drain()
    found = report(box)
    assert (found["cost"]["cost_per_complete_workflow"], found["cost"]["runs"]) == (3, 1)
    assert found["human_intervention"]["count"] == 1


def test_outcomes_past_the_limit_share_one_label_in_metrics(box):
    for number in range(tally.MOST_OUTCOMES + 10):
        box.outbox.note("r", outcome=f"order-{number}")
    assert len(report(box)["business_outcomes"]) == tally.MOST_OUTCOMES + 10
    labels = box.outbox.database.run(measures.all_time)["outcome"]
    assert (len(labels), labels[tally.OTHER_OUTCOMES]) == (tally.MOST_OUTCOMES + 1, 10)


def test_history_from_before_the_tally_is_counted(empty_url, tmp_path):
    with Box(empty_url, tmp_path) as box:
        upgrade(box.engine, "0004")
        box.sql(
            """INSERT INTO oncebox.catalog VALUES (1, '{}', now(), 'test');
               INSERT INTO oncebox.kind_version VALUES ('charge', 1, '{}');
               INSERT INTO oncebox.kind VALUES ('charge', 1, '{}', '{}', '{}', false, '{}')"""
        )
        for _ in range(2):
            box.record_numbered("charge", 3)
        box.sql("""SELECT oncebox.try_note('r', '{"outcome": "won"}', NULL)""")
        assert box.cli("migrate").code == 0
        found = report(box)
        assert (found["rejection"]["of"], found["duplicates"]["absorbed"]) == (3, 3)
        assert found["business_outcomes"][0]["outcome"] == "won"
