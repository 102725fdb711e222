"""A call that was stopped can be seen wherever its event can."""

from oncebox_service.metrics import OutboxCollector
from tests.support.browsing import examine, words
from tests.support.kinds import http_kind
from tests.support.waiting import until


def stops_counted(box):
    (family,) = (
        each for each in OutboxCollector(box.url).collect() if "stopped_calls" in each.name
    )
    return {each.labels["kind"]: each.value for each in family.samples}


def test_stopped_calls_are_shown_counted_and_put_beside_their_twins(box, provider, api, sign_in):
    box.apply(refund=http_kind(), credit=http_kind())
    box.dispatch()
    first, rerun = (box.outbox.tools("M-1", wait=60) for _ in range(2))
    for cents in (2511, 2622, 2622):
        first.call("refund", {"order": "A-1", "cents": cents})
    rerun.call("credit", {"order": "A-1", "cents": 2733})

    shown = box.cli("show", 1).out.partition("STOPPED")[2]
    assert ("2622" in shown, "2733" in shown) == (True, True)
    story = api.client("viewer").get("/v1/effects/1").json()
    assert [each["cause"] for each in story["stopped_calls"]] == ["same_things", "other_choice"]
    until(lambda: stops_counted(box) == {"refund": 1, "credit": 1}, lambda: stops_counted(box))

    page = sign_in("approver", at="/effects/2")
    assert all(each in words(page) for each in ("2511", "2622", "names the same things"))
    assert "The two differ in: Cents." in words(page)
    examine(page, "twins")
    page.get_by_role("link", name="M-1", exact=True).first.click()
    assert all(each in words(page) for each in ("2733", "something else has been chosen"))
    examine(page, "stopped-calls")
    assert len(provider.effects) == 1


def test_a_runs_page_names_the_kind_of_a_call_that_another_kind_stopped(box, provider, sign_in):
    box.apply(refund=http_kind(), credit=http_kind())
    box.dispatch()
    box.outbox.tools("M-1", wait=60).call("refund", {"order": "A-1", "cents": 2511})
    rerun = box.outbox.tools("M-1", wait=60, run={"id": "R-2"})
    rerun.call("credit", {"order": "A-1", "cents": 2733})

    page = sign_in("approver", at="/run?id=R-2")
    assert "2733" in words(page).partition("It stopped this call of Credit:")[2]
    examine(page, "run-with-a-stopped-call")
    assert len(provider.effects) == 1
