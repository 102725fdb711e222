"""What is sent is what was declared, shown and judged."""

import pytest

import oncebox
from oncebox.client import Client
from tests.support.api import new_token, post
from tests.support.kinds import http_kind
from tests.support.mcp import calls, over_http

LINE = {"type": "object", "properties": {"sku": {"type": "string"}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "cents": {"type": "integer"},
        "currency": {"type": "string", "default": "EUR"},
        "note": {"type": ["string", "null"], "default": None},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
        "metadata": {"type": "object"},
    },
    "$defs": {"line": LINE},
}


@pytest.mark.parametrize(
    ("extra", "field"),
    [({"amount": 900000}, "amount"), ({"lines": [{"sku": "A", "price": 0}]}, "lines.0.price")],
)
def test_a_field_that_nobody_declared_is_refused_by_every_way_in(box, api, provider, extra, field):
    box.apply(charge=http_kind(schema=SCHEMA))
    payload = {"cents": 5} | extra
    with pytest.raises(oncebox.InvalidInput, match=f"{field}: is not a field"):
        box.record(payload=payload)
    assert field in post(api.client("agent"), payload=payload).text
    with box.outbox.tools("M-1") as tools:
        assert field in str(tools.call("charge", payload))
    by_sql = box.record_raw("charge", "by SQL", payload)
    box.drain()
    assert (box.counts(), field in box.get(by_sql).reason) == ({"rejected": 1}, True)
    assert provider.requests == []


def test_a_schema_can_say_that_it_is_open_and_one_that_lists_nothing_is(box, provider):
    box.apply(
        charge=http_kind(schema=SCHEMA | {"additionalProperties": True}),
        own=http_kind(schema=SCHEMA),
    )
    box.record(payload={"amount": 1})
    box.record("own", payload={"metadata": {"any": 1}})
    box.drain()
    assert len(provider.effects) == 2


def test_a_default_is_judged_and_sent_but_a_null_one_clears_nothing(box, provider):
    euros = [{"that": "payload.currency == 'EUR'", "else": "Only euros."}]
    box.apply(charge=http_kind(schema=SCHEMA, checks=euros))
    box.record(payload={"cents": 5})
    box.drain()
    assert provider.effects[0].json == {"cents": 5, "currency": "EUR"}


def test_money_is_computed_in_decimals(box, provider):
    fits = [{"that": "payload.net + payload.tax <= 3.30 && 0.3 - 0.1 == 0.2", "else": "Too much."}]
    body = {"json": {"total": "{{ 3.0 * payload.net }}", "text": "Pay {{ payload.tax / 0.1 }} now"}}
    box.apply(charge=http_kind(http=body, checks=fits))
    box.record(payload={"net": 1.10, "tax": 2.20})
    box.drain()
    assert provider.effects[0].body == b'{"total":3.3,"text":"Pay 22 now"}'


@pytest.mark.parametrize(
    "key", ["None", "None-refund", "order-null", "order-", "{{ id }}", "${id}"]
)
def test_a_key_that_is_no_key_is_refused_by_every_way_in(box, api, key):
    box.apply(charge=http_kind())
    client = Client(api.url, token := new_token(box, "agent"))
    for attempt in (
        lambda: box.record(key=key),
        lambda: box.record(run={"conversation": key}),
        lambda: box.outbox.commit_decision(key, [], "default", None),
        lambda: box.outbox.tools(key),
        lambda: box.outbox.plan(key),
        lambda: client.tools(key),
        lambda: box.record_raw("charge", key, {}),
    ):
        with pytest.raises(Exception, match="found nothing"):
            attempt()
    assert "found nothing" in post(api.client(token=token), key=key).text
    assert box.counts() == {}


def test_a_kind_that_only_oncebox_should_record_is_offered_only_by_name(box, api, provider):
    box.apply(
        charge=http_kind(
            undo={"kind": "reverse", "payload": {}}, notify=[{"on": "done", "kind": "tell"}]
        ),
        reverse=http_kind(),
        tell=http_kind(),
    )
    token = new_token(box, "agent")
    for outbox in (box.outbox, Client(api.url, token)):
        with outbox.tools("M-1", wait=0) as tools:
            assert [each.name for each in tools] == ["charge"]
            assert tools.call("reverse", {}).receipt is None
    (listed,) = calls(over_http(f"{api.url}/mcp", token), None)
    assert {each.name for each in listed} == {"charge", "oncebox_status"}
    assert post(api.client(token=token), "reverse").status_code == 403
    role, url = box.new_role()
    box.cli("grant", role)
    with pytest.raises(Exception, match=f"grant {role} --kind reverse"):
        box.connect(url).execute("SELECT oncebox.record('reverse', 'K', '{}')")
    assert box.counts() == {}

    box.cli("grant", role, "--kind", "reverse")
    box.connect(url, autocommit=True).execute("SELECT oncebox.record('reverse', 'K', '{}')")
    assert post(api.client("agent", kinds=["reverse"]), "reverse").status_code == 201
    with box.outbox.tools("M-2", kinds=["reverse"], wait=0) as tools:
        assert tools.call("reverse", {}).receipt.created
    box.drain()
    assert len(provider.effects) == 3
