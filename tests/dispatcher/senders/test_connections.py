"""OAuth2, private authorities, client certificates, proxies and signatures."""

import base64
import ssl
import subprocess
from urllib.parse import parse_qs

import pytest
import trustme
from standardwebhooks import Webhook, WebhookVerificationError

from oncebox_service.postgres import free_port
from tests.support.http_provider import HttpProvider, answer
from tests.support.kinds import KEYED, http_kind, kind
from tests.support.mail_server import MailServer
from tests.support.waiting import until

both_transports = pytest.mark.parametrize("repeat", [KEYED, "at_most_once"])
OAUTH2 = {
    "token_url": "${PROVIDER_URL}/token",
    "client_id": "shop",
    "client_secret": "${CLIENT_SECRET}",
}


@pytest.fixture
def token_requests(provider, monkeypatch):
    monkeypatch.setenv("CLIENT_SECRET", "client-secret")
    asked = []

    def issue(request):
        asked.append(parse_qs(request.body.decode()) | {"login": request.headers["authorization"]})
        tokens = {"access_token": f"access-{len(asked)}", "refresh_token": f"refresh-{len(asked)}"}
        return tokens | {"token_type": "Bearer", "expires_in": 3600}

    provider.routes["/token"] = answer(body=issue, acts=False)
    return asked


def test_one_token_serves_many_calls_and_a_401_fetches_another(box, provider, token_requests):
    provider.default = answer(body=lambda request: request.headers["authorization"])
    provider.routes["/fact"] = answer(
        body=lambda request: [request.headers["authorization"]], acts=False
    )
    facts = {"f": {"http": {"url": "${PROVIDER_URL}/fact", "oauth2": OAUTH2}}}
    box.apply(charge=http_kind(http={"oauth2": OAUTH2}, facts=facts))
    box.record_numbered("charge", 20)
    box.dispatch()
    box.comes_to_rest()
    login = f"Basic {base64.b64encode(b'shop:client-secret').decode()}"
    assert token_requests == [{"grant_type": ["client_credentials"], "login": login}]
    provider.then(answer(401))
    box.settles(box.record())
    assert provider.effects[-1].headers["authorization"] == "Bearer access-2"
    assert "access-" not in box.everything_stored()


def test_a_rotated_refresh_token_is_used_next(box, provider, token_requests, monkeypatch):
    monkeypatch.setenv("REFRESH", "refresh-0")
    box.apply(charge=http_kind(http={"oauth2": OAUTH2 | {"refresh_token": "${REFRESH}"}}))
    provider.then(answer(401))
    box.dispatch()
    box.settles(box.record())
    assert [asked["refresh_token"] for asked in token_requests] == [["refresh-0"], ["refresh-1"]]


def test_no_token_means_not_sent(box, provider, token_requests):
    provider.routes["/token"] = answer(400, {"error": "invalid_client"})
    box.apply(charge=http_kind("at_most_once", {"oauth2": OAUTH2}, retry={"first": "9m"}))
    effect = box.record()
    box.drain()
    assert (box.get(effect).state, "invalid_client" in box.get(effect).reason) == ("ready", True)


@pytest.fixture
def mutual_tls(tmp_path, monkeypatch):
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    client = authority.issue_cert("dispatcher.example")
    pems = {
        "ca": authority.cert_pem,
        "cert": client.cert_chain_pems[0],
        "key": client.private_key_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    with HttpProvider(context) as provider:
        monkeypatch.setenv("PROVIDER_URL", provider.url)
        yield provider, {name: str(tmp_path / name) for name in pems}


@both_transports
def test_a_client_certificate_through_a_proxy(box, mutual_tls, repeat, tmp_path):
    provider, tls = mutual_tls
    port = free_port()
    box.apply(charge=http_kind(repeat, {"tls": tls, "proxy": f"http://127.0.0.1:{port}"}))
    effect = box.record()
    box.dispatch()
    until(lambda: "not_sent" in box.events(effect))
    assert provider.connections == 0
    (tmp_path / "proxy.conf").write_text(f"Port {port}\nListen 127.0.0.1\nLogLevel Connect\n")
    with subprocess.Popen(
        ["tinyproxy", "-d", "-c", tmp_path / "proxy.conf"], stdout=subprocess.PIPE, text=True
    ) as proxy:
        try:
            assert box.settles(effect).state == "done"
        finally:
            proxy.kill()
        assert f"CONNECT 127.0.0.1:{provider.port}" in proxy.stdout.read()
    assert set(box.events(effect)) == {"recorded", "claimed", "not_sent", "confirmed"}


def test_signatures_verify_under_the_old_and_the_new_secret(box, provider, monkeypatch):
    old, new, other = (f"whsec_{base64.b64encode(bytes([n]) * 32).decode()}" for n in range(3))
    monkeypatch.setenv("OLD", old)
    monkeypatch.setenv("NEW", new)
    box.apply(charge=http_kind("at_most_once", {"sign": ["${NEW}", "${OLD}"]}))
    provider.then(answer(429))
    box.dispatch()
    box.settles(box.record(payload={"text": "ñ"}))
    first, request = provider.requests
    assert first.headers["webhook-id"] == request.headers["webhook-id"]
    for secret in (old, new):
        assert Webhook(secret).verify(request.body, request.headers) == {"text": "ñ"}
    with pytest.raises(WebhookVerificationError):
        Webhook(other).verify(request.body, request.headers)


def test_a_token_request_carries_its_audience(box, provider, token_requests):
    more = {"audience": "https://api.example/", "params": {"resource": "orders"}}
    box.apply(charge=http_kind(http={"oauth2": OAUTH2 | more}))
    box.record()
    box.drain()
    assert (token_requests[0]["audience"], token_requests[0]["resource"]) == (
        ["https://api.example/"],
        ["orders"],
    )


def test_every_sender_trusts_the_systems_store_and_the_variable_together(
    box, tmp_path, monkeypatch
):
    system = ssl.get_default_verify_paths()._replace(openssl_cafile=str(tmp_path / "system"))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: system)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "variable"))
    kinds = {}
    for name in ("system", "variable", "stranger"):
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.cert_pem.write_to_path(tmp_path / name)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        url = box.enter_context(HttpProvider(context)).url
        mails = box.enter_context(MailServer(tls_context=context))
        smtp = {"url": f"smtp+starttls://127.0.0.1:{mails.port}", "subject": "s", "text": "t"}
        smtp |= dict.fromkeys(("from", "to"), "a@example.com")
        kinds[f"{name}_keyed"] = http_kind(KEYED, {"url": url})
        kinds[f"{name}_keyless"] = http_kind("at_most_once", {"url": url})
        kinds[f"{name}_mail"] = kind("at_most_once", smtp=smtp)
    box.apply(**{name: each | {"retry": {"first": "9m"}} for name, each in kinds.items()})
    effects = [box.record(name) for name in kinds]
    box.drain()
    assert [box.get(each).state for each in effects] == ["done"] * 6 + ["ready"] * 3


def test_processes_share_a_refresh_token_that_works_only_once(box, provider, monkeypatch):
    issued = ["refresh-0"]

    async def rotate(provider, request, writer):
        if f"refresh_token={issued[-1]}" not in request.body.decode():
            return await answer(400, {"error": "invalid_grant"})(provider, request, writer)
        issued.append(f"refresh-{len(issued)}")
        tokens = {"access_token": f"access-{len(issued)}", "refresh_token": issued[-1]}
        return await answer(body=tokens, acts=False, delay=0.2)(provider, request, writer)

    provider.routes["/token"] = rotate
    monkeypatch.setenv("REFRESH", issued[0])
    monkeypatch.setenv("CLIENT_SECRET", "client-secret")
    kind = http_kind(http={"oauth2": OAUTH2 | {"refresh_token": "${REFRESH}"}})
    box.apply(a=kind, b=kind, later=kind)
    effects = [box.record("a"), box.record("b")]
    for name in "ab":
        box.spawn("dispatch", "--kind", name)
    assert [box.settles(each).attempt for each in effects] == [1, 1]
    provider.then(answer(401))
    box.dispatch(kinds=["later"])
    assert (box.settles(box.record("later")).state, len(issued)) == ("done", 3)
    assert "refresh-" not in box.everything_stored()
