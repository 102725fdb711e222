"""A working agent under each framework's Guard, with a scripted model and no tool changed."""

from collections import Counter

import pytest

from tests.frameworks.apart import play_apart
from tests.support.http_provider import answer


@pytest.mark.parametrize(
    "framework", ["adk", "langchain", "langgraph", "pydantic_ai", "openai_agents"]
)
def test_an_agent_is_unchanged_runs_each_write_once_and_resumes_elsewhere(box, provider, framework):
    provider.default = answer(body={"id": "cus_1"})
    box.dispatch()
    told = play_apart(framework, box, "-m", "tests.frameworks.guarded.play", framework, "start")

    assert "Wants money back" in str(told["plain"]["heard"][-1])
    assert told["guarded"] == told["observed"] == told["plain"]
    # A rerun gets the stored results, and the changes that the bodies made to memory are not replayed.
    assert told["again"]["heard"][:-1] == told["plain"]["heard"][:-1]
    for first, loop in (each["heard"] for each in told["keyed"]):
        assert ("Sent." in str(first), "Nothing was done again" in str(loop)) == (True, True)
    assert "no tool refnd to guard. Did you mean" in told["misspelt"]
    sent = {"/notes": 3, "/refunds": 3, "/replies": 4, "/v1/customers": 3}
    assert Counter(each.target for each in provider.effects) == sent

    assert (told["paused"]["is_paused"], told["own"]["is_paused"]) == (True, True)
    if framework in ("adk", "openai_agents"):  # These cannot pause a call that they have resumed.
        assert "once it is approved" in str(told["early"]["heard"][-1])
    else:
        assert told["early"]["is_paused"]
    waiting = box.value("SELECT min(id) FROM oncebox.effect WHERE state = 'awaiting_approval'")
    assert box.cli("approve", waiting, "--set", "cents=1500").code == 0
    told = play_apart(framework, box, "-m", "tests.frameworks.guarded.play", framework, "resume")

    assert [each["is_paused"] for each in told.values()] == [False] * 3
    assert "cents = 1500" in str(told["resumed"]["heard"][-1])
    assert "cents = 1500" in str(told["again"]["heard"][-1])
    late = [each.json for each in provider.effects[sum(sent.values()) :]]
    assert late == [{"order_id": "B-1", "cents": 1500}, {"account_id": "C-1"}]
    assert box.counts().keys() == {"done", "awaiting_approval"}
