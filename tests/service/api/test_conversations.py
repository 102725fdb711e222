from oncebox.client import Client
from tests.support.api import new_token, post
from tests.support.http_provider import answer
from tests.support.kinds import http_kind


def test_headers_name_the_execution_and_the_conversation(box, api, provider):
    box.apply(reply=http_kind(several=2, may_differ=["text"]))
    agent = api.client("agent")

    def reply(text, key="M-1", **headers):
        return post(agent, "reply", key, {"text": text}, X_Agent_Conversation="T-1", **headers)

    first = [reply(text, X_Agent_Execution="one").status_code for text in "abc"]
    assert first == [201, 201, 422]
    reworded = reply("A", X_Agent_Execution="two").json()
    assert (reworded["outcome"], reworded["stands"]) == ("duplicate", {"payload": {"text": "a"}})
    assert "X-Agent-Execution" in reply("z").json()["detail"]
    assert reply("z", X_Agent_Execution="undefined").status_code == 400
    reply("d", "M-2"), post(agent, "reply", "M-3", {"text": "e"})
    box.drain()
    assert sorted(each.json["text"] for each in provider.effects) == list("abde")
    with Client(api.url, new_token(box, "viewer")) as client:
        keys = [each.idempotency_key for each in client.effects(conversation="T-1")]
    assert keys == ["M-1", "M-1#2", "M-2"]


def test_a_refusal_is_corrected_by_a_second_post(box, api, provider):
    box.apply(charge=http_kind(may_correct=True))
    provider.then(answer(422, {"error": "At most 4"}))
    box.dispatch()
    agent = api.client("agent")
    refused = post(agent, Prefer="wait=60").json()
    assert (refused["correctable"], "At most 4" in refused["message"]) == (True, True)
    corrected = post(agent, payload={"amount": 4}, Prefer="wait=60")
    assert (corrected.status_code, corrected.json()["state"]) == (201, "done")
    assert [each.json for each in provider.effects] == [{"amount": 4}]
