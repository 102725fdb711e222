import pytest

import oncebox
from tests.library.conversations.desk import Desk
from tests.support.http_provider import answer
from tests.support.waiting import PATIENCE_SECONDS


@pytest.fixture
def desk(box, provider):
    return Desk(box, provider)


@pytest.fixture(params=["erase", "archive"])
def forget(request, box):
    """Takes the words of these events out of the database."""

    def forget(*events):
        box.comes_to_rest()
        if request.param == "erase":
            for event in events:
                box.cli("erase", event)
        else:
            box.cli("dismiss", "--state", "failed")
            box.cli("archive", box.folder / "archive", "--older-than", "1ms")
        left = "SELECT count(payload) FROM oncebox.intent WHERE event_key = ANY (%s)"
        assert box.value(left, list(events)) == 0

    return forget


@pytest.fixture
def call(box, provider):
    """Records a refund and lets it be sent. The provider refuses any of more than 100."""

    async def judge(provider, request, writer):
        refusal = answer(422, {"error": "At most 100"})
        return await (refusal if request.json.get("n", 0) > 100 else answer())(
            provider, request, writer
        )

    def call(n, execution="x", key="M-1", kind="refund", conversation="T-1", **more):
        run = {"execution": execution, "conversation": conversation}
        intent = oncebox.Intent(kind, {"n": n, **more}, key, run)
        try:
            return box.outbox.commit_and_wait(intent, PATIENCE_SECONDS)
        except oncebox.Conflict as conflict:
            return conflict.receipt

    provider.default = judge
    box.dispatch()
    return call
