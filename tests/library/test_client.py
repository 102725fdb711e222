from datetime import UTC, datetime
from decimal import Decimal

import pytest

import oncebox
from oncebox.client import Client
from oncebox_service.postgres import free_port
from tests.support.api import new_token
from tests.support.kinds import charge_kind
from tests.support.proxies import Link


@pytest.fixture
def token(box, provider):
    box.apply(charge=charge_kind(bound=["customer"]), refund=charge_kind())
    return new_token(box, "agent", kinds=["charge"])


def test_it_records_reads_and_raises_what_the_library_does(box, api, token):
    box.dispatch()
    with Client(api.url, token) as client:
        receipt = client.record(
            "charge", ' ñ "K" ', {"amount": Decimal("5.10")}, run={"cost": 1}, wait=60
        )
        assert (receipt.created, receipt.state, receipt.result) == (True, "done", {"id": 1})
        assert client.get(receipt) == client.get(kind="charge", key=' ñ "K" ') == box.get(receipt)
        later = client.record("charge", "L", {"amount": 1}, run_at=datetime(2999, 1, 1, tzinfo=UTC))
        assert (client.get(later).run_at.year, client.get(999), client.decision("none")) == (
            2999,
            None,
            None,
        )
        with pytest.raises(oncebox.Conflict) as conflict:
            client.record("charge", "L", {"amount": 2})
        with pytest.raises(oncebox.InvalidPayload) as invalid:
            client.record("charge", "M", {})
        with pytest.raises(oncebox.Forbidden):
            client.record("refund", "M", {"amount": 1})
    assert (conflict.value.fields, invalid.value.fields) == (["amount"], {"amount": "is required"})


def test_it_gives_plans_and_tools(box, api, token):
    with Client(api.url, token) as client:
        plan = client.plan("A", {"customer": "C"}, run={"id": "r"})
        plan.call("charge", {"amount": 1})
        assert plan.record().effects[0].id == client.decision("A").effects[0].id
        assert client.tools("B", {"customer": "C"}, wait=0).call("charge", {"amount": 2}).ok
    assert box.outbox.get(kind="charge", key="B").payload == {"amount": 2, "customer": "C"}


def test_it_repeats_a_call_whose_reply_was_lost(box, api, token):
    with (
        Link(api.url).drop_ack(b"POST", b"HTTP/1.1 201") as proxy,
        Client(proxy.url, token) as client,
    ):
        assert client.record("charge", "K", {"amount": 1}).outcome == "duplicate"
    assert box.counts() == {"proposed": 1}


def test_it_gives_up_with_advice(token):
    client = Client(f"http://127.0.0.1:{free_port()}", token, tries=2)
    with pytest.raises(oncebox.Unavailable, match="under the same key"):
        client.record("charge", "K", {"amount": 1})
