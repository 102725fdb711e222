"""No reply can stop an effect from being settled."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oncebox.shared.jsontext import encode
from oncebox.shared.replies import MAX_STORED_BYTES, read_body, stored_reply
from tests.support.http_provider import answer, stream
from tests.support.kinds import KEYED, http_kind

pytestmark = pytest.mark.usefixtures("mode_if_thorough")

OK = b"HTTP/1.1 200 OK\r\n"
GZIP = {"Content-Encoding": "gzip"}
AWKWARD = {
    "empty": (answer(body=b""), None),
    "nul": (answer(body=b'{"a\\u0000": "b\\u0000"}'), {"a\ufffd": "b\ufffd"}),
    "raw-nul": (answer(body=b"a\0b"), "a\ufffdb"),
    "surrogate": (answer(body=b'["\\ud800"]'), ["\ufffd"]),
    "not-utf8": (answer(body=b"caf\xe9"), "caf\ufffd"),
    "bom": (answer(body=b'\xef\xbb\xbf{"a": 1}'), {"a": 1}),
    "not-a-number": (
        answer(body=b"[NaN, 1e999999, 0e-99999]"),
        ["NaN", *["(a number out of range)"] * 2],
    ),
    "exponent": (answer(body=b"1e99999999999999999999"), "1e99999999999999999999"),
    "gzip": (answer(body=gzip.compress(b'{"a": 1}'), headers=GZIP), {"a": 1}),
    "bad-gzip": (answer(body=b"plain", headers=GZIP), "plain"),
    "odd-header": (answer(body=b"1", headers={"X-Name": "ñ" * 10_000}), 1),
    "cut-off": (stream(OK + b"Content-Length: 99\r\n\r\n", b"{", 0.1, 1), "{"),
    "long-number": (answer(body=b"9" * 10_000), ...),
    "deep": (answer(body=b"[" * 200_000 + b"]" * 200_000), ...),
    "fairly-deep": (answer(body=b"[" * 500 + b"]" * 500), ...),
    "large": (answer(body={"rows": ["x" * 100] * 5000}), ...),
    "controls": (answer(body=b"\x01" * 200_000), ...),
    "bomb": (answer(body=gzip.compress(b"0" * 10**8), headers=GZIP), ...),
    "endless": (stream(OK + b"\r\n", b"x" * 65536, 0, 10**5), ...),
    "drip": (stream(OK + b"\r\n", b"x", 0.1, 1000), ...),
    "bad-chunks": (stream(OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n", b"", 0.2, 1), ...),
}
UNANSWERED = {
    "garbage": stream(b"\0\xff not HTTP\r\n\r\n"),
    "dripping-headers": stream(OK, b"X-More: 1\r\n", 0.1, 1000),
    "endless-headers": stream(OK, b"X-More: " + b"x" * 1000 + b"\r\n", 0, 10**4),
    "endless-continue": stream(b"", b"HTTP/1.1 102 Processing\r\n\r\n", 0.05, 1000),
}


@pytest.mark.parametrize("repeat", [KEYED, "at_most_once"])
def test_awkward_replies_are_all_settled(box, provider, repeat):
    url = {"url": "${PROVIDER_URL}/{{ key }}"}
    box.apply(charge=http_kind(repeat, url, timeout="8s", slots=50, retry={"first": "9m"}))
    provider.routes = {f"/{name}": behaviour for name, (behaviour, _) in AWKWARD.items()}
    provider.routes |= {f"/{name}": behaviour for name, behaviour in UNANSWERED.items()}
    effects = {name: box.record(key=name) for name in [*AWKWARD, *UNANSWERED]}
    box.drain()
    for name, (_, result) in AWKWARD.items():
        effect = box.get(effects[name])
        assert (name, effect.state) == (name, "done")
        assert result is ... or effect.result == result, name
        assert len(encode(effect.reply)) <= MAX_STORED_BYTES
    assert box.get(effects["large"]).reply["truncated"] is True
    assert {box.events(effects[name])[-1] for name in UNANSWERED} == {"unknown"}
    assert len(provider.requests) == len(effects)


def test_rules_come_before_the_defaults_and_an_error_means_unknown(box, provider):
    replies = [
        {"when": "reply.body.error == 'ratelimited'", "then": "retry"},
        {
            "when": "reply.body.error == 'no_channel' && reply.headers['x-final'] == '1'",
            "then": "failed",
        },
        {"when": "reply.body.ok", "then": "done"},
    ]
    box.apply(charge=http_kind("at_most_once", {"replies": replies}, slots=1))
    box.dispatch()
    for number, (answers, state) in enumerate(
        [
            ([{"error": "ratelimited"}, {"error": "", "ok": True}], "done"),
            ([{"error": "no_channel"}], "failed"),
            ([{"ok": True}], "in_doubt"),
            ([{"error": "", "ok": "yes"}], "in_doubt"),
            ([b"<html>"], "in_doubt"),
        ]
    ):
        provider.then(*(answer(body=body, headers={"X-Final": 1}) for body in answers))
        assert box.settles(box.record(key=number)).state == state


def test_a_rule_never_judges_half_a_body(box, provider):
    replies = [{"when": "reply.body.contains('error')", "then": "failed"}]
    box.apply(charge=http_kind("at_most_once", {"replies": replies}))
    provider.then(stream(OK + b"Content-Length: 99\r\n\r\n", b"an err", 0.1, 1))
    box.dispatch()
    assert box.settles(box.record()).state == "in_doubt"


def test_a_result_is_taken_from_a_reply_too_large_to_store(box, provider):
    result = {"id": "{{ reply.body.id }}", "where": "{{ reply.headers['location'] }}"}
    box.apply(charge=http_kind(result=result))
    body = json.dumps({"pad": "x" * 500_000, "id": 2**70}).encode()
    provider.then(answer(body=body, headers={"Location": "/c/1"}), answer(body={}))
    box.dispatch()
    assert box.settles(box.record()).result == {"id": 2**70, "where": "/c/1"}
    lacking = box.settles(box.record(key="other"))
    assert (lacking.state, lacking.result) == ("done", None)
    assert "result could not be made" in lacking.reason


def test_one_row_that_cannot_be_stored_fails_no_batch(box, provider):
    box.apply(charge=http_kind())
    box.sql("""ALTER TABLE oncebox.effect ADD CHECK (result <> '{"id": 7}')""")
    box.record_numbered("charge", 20)
    box.drain()
    assert (box.counts(), len(provider.requests)) == ({"done": 20}, 20)


@given(
    st.binary(max_size=60) | st.text('[]{}",:\\ud80e1.- ', max_size=30).map(str.encode),
    st.sampled_from([1, 30_000]),
)
def test_any_body_fits_once_stored(content, times):
    body = read_body((content * times).decode(errors="replace"))
    stored = encode(stored_reply({"status": 200, "body": body}, str))
    assert len(stored) <= MAX_STORED_BYTES
    assert b"\\u0000" not in stored.replace(b"\\\\", b"")


WAITS = [
    (429, {"Retry-After": "600.5"}, {}),
    (429, {"Retry-After": "600, 600"}, {}),
    (429, {"Retry-After": "10m"}, {}),
    (429, {"Retry-After-Ms": "600000"}, {}),
    (429, {"RateLimit": '"default";r=0;t=600'}, {}),
    (429, {"Retry-After": "1700000600", "Date": "Tue, 14 Nov 2023 22:13:20 GMT"}, {}),
    (
        429,
        {
            "X-RateLimit-Remaining-Tokens": "0",
            "X-RateLimit-Reset-Requests": "1s",
            "X-RateLimit-Reset-Tokens": "10m0s",
        },
        {},
    ),
    (429, {}, {"retry_after": 600.2}),
    (429, {}, {"parameters": {"retry_after": 600}}),
    (403, {"Retry-After": "600"}, {}),
    (400, {"Retry-After": "600"}, {}),
    (
        403,
        {
            "X-RateLimit-Remaining": "0",
            "X-RateLimit-Reset": "1700000600",
            "Date": "Tue, 14 Nov 2023 22:13:20 GMT",
        },
        {},
    ),
]


def test_a_wait_is_heeded_however_it_is_asked_for(box, provider):
    box.apply(charge=http_kind("at_most_once", {"url": "${PROVIDER_URL}/{{ key }}"}))
    others = [(403, {"X-RateLimit-Reset": "600"}, {}), (503, {"Retry-After": "600"}, {})]
    others += [(429, {"Retry-After": "999999"}, {}), (301, {"Location": "/v2?token=t"}, {})]
    for number, (status, headers, body) in enumerate([*WAITS, *others], 1):
        provider.routes[f"/{number}"] = answer(status, body, headers)
        box.record(key=number)
    box.drain()
    *waiting, refused, doubted, too_long, moved = map(box.get, range(1, number + 1))
    for effect in waiting:
        assert effect.reason.endswith("Next try after 10m, as the provider asks."), effect
    assert [each.state for each in (refused, doubted, too_long)] == ["failed", "in_doubt", "failed"]
    assert "asks for a wait of 11.6d, past give_up_after" in too_long.reason
    assert "301, a redirect to " in moved.reason
    assert f"{provider.url}/v2. " in moved.reason
