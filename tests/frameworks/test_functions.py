"""The same decorated functions under each real framework, with a scripted model."""

import pytest

from tests.frameworks import scenario
from tests.frameworks.apart import play_apart
from tests.support.http_provider import answer

CUSTOMERS = ["ANA", "BOB", "CYD", "DAN"]
SLOW = [pytest.param(each, marks=pytest.mark.thorough) for each in ("crewai", "adk", "langchain")]

ONE_CREW = """
import oncebox
from tests.frameworks import desk_tools, with_crewai

blocks = [oncebox.Outbox().tools(name, {"customer_id": name}, wait=60) for name in ("ANA", "BOB")]
with_crewai.run_one_crew([desk_tools.refund], [[("refund", {"charge": "ch_1", "cents": 5})]], blocks)
print("{}")
"""


@pytest.fixture(autouse=True)
def desk(box, provider, monkeypatch):
    monkeypatch.setenv("ONCEBOX_DATABASE_URL", box.url)
    (catalog := box.folder / "oncebox.yaml").write_text("include: [tests.frameworks.desk_tools]")
    assert box.cli("apply", catalog).code == 0
    box.dispatch()


@pytest.mark.thorough
def test_a_crews_cache_does_not_answer_one_customer_with_anothers_result(box, provider):
    play_apart("crewai", box, "-c", ONE_CREW)
    assert [each.json["to"] for each in provider.effects] == ["ANA", "BOB"]


@pytest.mark.parametrize("framework", [*SLOW, "langgraph", "pydantic_ai", "openai_agents"])
def test_each_customer_gets_one_refund_and_two_replies(box, provider, framework):
    async def refund(provider, request, writer):
        behave = (
            answer(422, {"error": "Only 600 are left"}) if request.json["cents"] > 600 else answer()
        )
        return await behave(provider, request, writer)

    provider.routes["/refunds"] = refund
    runs = (
        play_apart(framework, box, "-m", "tests.frameworks.scenario", framework)
        if framework in ("adk", "crewai")
        else scenario.play(framework)
    )

    sent = [
        {"charge": "ch_1", "cents": 500, "currency": "EUR"},
        {"text": "One moment."},
        {"text": "It is refunded."},
    ]
    expected = [{"to": name} | each for name in CUSTOMERS for each in sent]
    assert sorted((each.json for each in provider.effects), key=str) == sorted(expected, key=str)
    assert len(provider.requests) == len(expected) + len(CUSTOMERS)
    for place, (heard, shown) in enumerate(runs):
        assert "Only 600 are left" in heard
        assert [name for name in CUSTOMERS if name in heard] == [CUSTOMERS[place % 4]]
        assert ("cents" in shown, "customer_id" in shown, "M-" in heard) == (True, False, False)
