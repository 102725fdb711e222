import base64
import json
import ssl
from decimal import Decimal
from urllib.parse import parse_qsl

import pytest
import trustme

from tests.support.http_provider import HttpProvider, answer
from tests.support.kinds import KEYED, http_kind

both_transports = pytest.mark.parametrize("repeat", [KEYED, "at_most_once"])


@pytest.fixture
def send(box, provider):
    def send(http, payload, repeat=KEYED, key="ORD-1", **keys):
        box.apply(charge=http_kind(repeat, http, **keys))
        receipt = box.record(key=key, payload=payload)
        box.drain()
        return box.get(receipt)

    return send


@both_transports
def test_a_payload_sent_as_it_is_keeps_every_digit(send, provider, repeat):
    payload = {
        "a": Decimal("1780.00"),
        "b": Decimal("0.1234567890123456789012"),
        "c": 10**30,
        "d": "ñ",
    }
    send({}, payload, repeat)
    (request,) = provider.requests
    assert json.loads(request.body, parse_float=str) == payload | {k: str(payload[k]) for k in "ab"}
    assert (request.method, request.headers["content-type"]) == ("POST", "application/json")


def test_templates_keep_types_and_convert_money_exactly(send, provider):
    fields = {"amount": {"type": "number"}, "count": {"type": "integer"}, "tags": {}, "id": {}}
    body = {
        "cents": "{{ minor_units(payload.amount, 2) }}",
        "total": "{{ minor_units(payload.amount * double(payload.count), 2) }}",
        "half": "{{ payload.count / 2 }}",
        "id": "{{ payload.id }}",
        "tags": "{{ payload.tags }}",
        "text": "${{ payload.amount }} for {{ key }} $${HOME}",
        "map": "{{ {'b': {'c': '}}'}, 'a': payload.count > 2.5} }}",
        "fixed": [1, True, None],
    }
    payload = {"amount": 19.99, "count": Decimal("3.0"), "tags": ["a"], "id": 10**25 + 1}
    send({"json": body}, payload, schema={"type": "object", "properties": fields})
    assert provider.requests[0].json == {
        "cents": 1999,
        "total": 5997,
        "half": 1,
        "id": 10**25 + 1,
        "tags": ["a"],
        "text": "$19.99 for ORD-1 ${HOME}",
        "map": {"a": True, "b": {"c": "}}"}},
        "fixed": [1, True, None],
    }


def test_a_fraction_of_a_cent_is_rejected_not_rounded(send, provider):
    effect = send({"json": {"cents": "{{ minor_units(payload.amount, 2) }}"}}, {"amount": 19.999})
    assert (effect.state, effect.correctable, provider.requests) == ("rejected", True, [])


def test_a_form_uses_stripes_brackets_and_carries_the_key_field(send, provider):
    repeat = {"key_field": "idempotency_key", "remembered_for": "1d"}
    payload = {"items": [{"price": "p&1"}], "metadata": {"k": "ñ v"}, "capture": True, "none": None}
    effect = send({"form": "{{ payload }}"}, payload | {"idempotency_key": "the model's"}, repeat)
    assert sorted(parse_qsl(provider.requests[0].body.decode())) == [
        ("capture", "true"),
        ("idempotency_key", effect.provider_key),
        ("items[0][price]", "p&1"),
        ("metadata[k]", "ñ v"),
    ]


def test_key_field_and_key_value_in_a_json_body(send, provider):
    repeat = {"key_field": "ref", "key_value": "{{ kind }}:{{ key }}", "remembered_for": "1d"}
    send({}, {"amount": Decimal("5.10")}, repeat)
    assert provider.requests[0].body == b'{"amount":5.10,"ref":"charge:ORD-1"}'


@both_transports
def test_payload_text_stays_text(send, provider, repeat, monkeypatch):
    monkeypatch.setenv("HIDDEN", "do-not-send")
    text = "../a/b?c=d#e %2F ñ ${HIDDEN} {{ key }}"
    http = {
        "method": "get",
        "url": "${PROVIDER_URL}/items/{{ payload.text }}?fixed=1",
        "query": {"q": "{{ payload.text }}", "tag": ["x", "y"]},
        "headers": {"X-Note": "{{ payload.text }}", "accept": "text/plain"},
    }
    send(http, {"text": text}, repeat)
    (request,) = provider.requests
    path, query = request.target.split("?")
    assert (
        path
        == "/items/..%2Fa%2Fb%3Fc%3Dd%23e%20%252F%20%C3%B1%20%24%7BHIDDEN%7D%20%7B%7B%20key%20%7D%7D"
    )
    assert parse_qsl(query) == [("fixed", "1"), ("q", text), ("tag", "x"), ("tag", "y")]
    assert (request.method, request.body) == ("GET", b"")
    assert (request.headers["x-note"], request.headers["accept"]) == (text, "text/plain")


def test_text_that_would_break_its_place_is_rejected(box, provider):
    http = {
        "url": "${PROVIDER_URL}/items/{{ payload.path }}/x",
        "headers": {"X-Note": "{{ payload.note }}"},
        "form": {"metadata": "{{ payload.more }}"},
    }
    box.apply(charge=http_kind(http=http))
    wrongs = [{"path": path} for path in ("", ".", "..", "x" * 20_000)]
    wrongs += [{"note": "a\r\nX-Admin: 1"}, {"note": "a\n"}, {"more": {"a][b": 1}}]
    for number, wrong in enumerate(wrongs):
        box.record(key=number, payload={"path": "p", "note": "n", "more": {}} | wrong)
    box.drain()
    assert (box.counts(), provider.requests) == ({"rejected": len(wrongs)}, [])


def test_a_variable_cannot_leave_the_host_to_the_payload(send, provider, monkeypatch):
    monkeypatch.setenv("BASE", "http:/")
    effect = send({"url": "${BASE}/{{ payload.host }}"}, {"host": "127.0.0.1"})
    assert (effect.state, "choose the host" in effect.reason) == ("waiting", True)


@both_transports
def test_no_cookie_outlives_an_attempt(send, provider, repeat):
    provider.then(answer(429, headers={"Set-Cookie": "session=abc"}))
    provider.default = answer(headers={"Set-Cookie": "session=abc"})
    for key in "AB":
        send({"url": f"http://localhost:{provider.port}/"}, {}, repeat, key)
    assert len(provider.requests) >= 2
    assert not any("cookie" in request.headers for request in provider.requests)


@both_transports
def test_tls_is_verified(box, repeat, monkeypatch, tmp_path):
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with HttpProvider(context) as provider:
        monkeypatch.setenv("PROVIDER_URL", provider.url)
        box.apply(charge=http_kind(repeat, retry={"first": "9m"}))
        effect = box.record()
        box.drain()
        assert (box.events(effect)[-1], provider.requests) == ("not_sent", [])
        assert "issuer" in box.get(effect).reason.lower()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        box.sql("UPDATE oncebox.effect SET due_at = now()")
        box.drain()
        assert box.get(effect).state == "done"


@both_transports
def test_no_secret_reaches_a_log_or_a_stored_row(box, provider, repeat, tmp_path):
    token_file = tmp_path / "token"
    token_file.write_text("first-token/+\n")
    http = {
        "url": "${SECRET_URL}",
        "query": {"api_key": "${API_KEY}"},
        "headers": {"X-Token": f"Token ${{file:{token_file}}}"},
    }
    box.apply(charge=http_kind(repeat, http))
    variables = {
        "SECRET_URL": f"http://user:url%40password@127.0.0.1:{provider.port}/hooks/webhook-path-secret-1",
        "API_KEY": 'query secret"&',
    }

    def echo(request):
        token_file.write_text("second-token")
        return {"target": request.target, "headers": request.headers, "key": variables["API_KEY"]}

    provider.then(answer(401, body=echo), answer(body=echo))
    dispatcher = box.spawn_dispatcher("--log-level", "debug", lease="30s", **variables)
    effect = box.settles(box.record())
    dispatcher.stop()
    basic = base64.b64encode(b"user:url@password").decode()
    assert provider.requests[0].headers["authorization"] == f"Basic {basic}"
    assert [r.headers["x-token"] for r in provider.requests] == [
        "Token first-token/+",
        "Token second-token",
    ]
    assert effect.result["key"] == "${API_KEY}"
    seen = box.everything_stored() + dispatcher.log
    for secret in (
        "first-token",
        "second-token",
        "path-secret",
        "query secret",
        "query+secret",
        basic,
    ):
        assert secret not in seen


@both_transports
def test_a_missing_certificate_file_holds_the_effect(send, provider, repeat, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "/no/such/file")
    monkeypatch.setenv("PROVIDER_URL", provider.url.replace("http", "https"))
    effect = send({}, {}, repeat)
    assert (effect.state, "SSL_CERT_FILE" in effect.reason) == ("waiting", True)


def test_long_numbers_reach_the_provider_exactly_from_payloads_and_facts(box, provider):
    fact = {
        "sql": "select 12345678901234567890123::numeric as id, '[0.12345678901234567891]'::jsonb as j"
    }
    body = ["{{ payload.lines[0].id }}", "{{ facts.f.id }}", "{{ facts.f.j[0] }}"]
    doubled = {"json": "{{ payload.lines[0].id * 2.0 }}"}
    box.apply(
        charge=http_kind(http={"json": body}, facts={"f": fact}), double=http_kind(http=doubled)
    )
    effects = [
        box.record(name, payload={"lines": [{"id": 1234567890123456789}]})
        for name in ("charge", "double")
    ]
    box.drain()
    (request,) = provider.requests
    assert request.body == b"[1234567890123456789,12345678901234567890123,0.12345678901234567891]"
    assert "would round" in box.get(effects[1]).reason
