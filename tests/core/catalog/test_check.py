import pytest

from oncebox_core.catalog.loading import load_catalog
from tests.support.box import run_cli

GOOD = """\
kinds:
  charge:
    schema:
      type: object
      properties:
        amount: {type: number}
        count: {type: integer}
        due: {const: 2026-03-01}
        country: {enum: [NO, SE]}
      additionalProperties: false
    repeat: {key_header: Idempotency-Key, remembered_for: 24h}
    http:
      url: ${GATEWAY_URL}/charges
"""
REPEAT = "{key_header: Idempotency-Key, remembered_for: 24h}"
URL = "${GATEWAY_URL}/charges"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(content):
        (tmp_path / "c.yaml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return run_cli("check", "c.yaml")

    return check


def changed(old, new):
    assert old in GOOD
    return GOOD.replace(old, new)


def with_json(template):
    return GOOD + f'      json:\n        fine: 1\n        value: "{template}"\n'


MISTAKES = [
    (changed("repeat:", "repaet:"), 11, "Unknown key. Did you mean repeat?"),
    (changed("kinds:", "kind:"), 1, "Did you mean kinds?"),
    (changed("url:", "uri:"), 13, "Did you mean url?"),
    (changed("key_header", "keyheader"), 11, "Did you mean key_header?"),
    (GOOD + "    retry: {frist: 1s}\n", 14, "Did you mean first?"),
    (changed("additionalProperties", "additionalproperties"), 10, "mean additionalProperties?"),
    (changed("{type: integer}", "{type: integer, minimun: 1}"), 7, "Did you mean minimum?"),
    (changed("type: integer", "type: int"), 7, "Did you mean integer?"),
    (changed("{type: number}", "{type: string, format: e-mail}"), 6, "e-mail"),
    (changed("{type: number}", "{$ref: 'other.json'}"), 3, "other.json"),
    (changed(f"    repeat: {REPEAT}\n", ""), 2, "required. Say what a second call does"),
    (changed(REPEAT, "at-most-once"), 11, "Did you mean at_most_once?"),
    (changed(REPEAT, "{remembered_for: 24h}"), 11, "Say where the key goes"),
    (changed("24h", "24"), 11, "a number with its unit"),
    (changed("24h}", "24h, key_value: fixed}"), 11, "could share a provider key"),
    (GOOD + "    slots: 0\n", 14, "greater than or equal to 1"),
    (GOOD + "    bound: [amout]\n", 14, "Did you mean amount?"),
    (GOOD + "    one_per: [count]\n    may_differ: [count]\n", 14, "part of the key"),
    (GOOD + "    python: billing:charge\n", 14, "at most one of"),
    (GOOD + "    result: ${TOKEN}\n", 14, "is stored"),
    (GOOD + "      method: SEND\n", 14, "Unknown method"),
    (GOOD + "      json: {}\n      form: {}\n", 15, "one body"),
    (GOOD + "      headers: {idempotency-key: x}\n", 14, "repeat sets this header"),
    (GOOD + "      replies: [{when: reply.stauts == 1, then: done}]\n", 14, "Did you mean status?"),
    (GOOD + "      replies: [{when: '1 + 1', then: done}]\n", 14, "true or false"),
    (GOOD + "      replies: [{when: 'true', then: ok}]\n", 14, "'done', 'accepted'"),
    (changed(URL, '"https://{{ payload.amount }}/x"'), 13, "never chooses a host"),
    (changed(URL, '"${BASE}{{ payload.amount }}"'), 13, "never chooses a host"),
    (changed(URL, '"https://example.com{{ key }}"'), 13, "never chooses a host"),
    (changed(URL, "example.com/charges"), 13, "Start with http://"),
    (changed(URL, "${GATEWAY URL}"), 13, "Write ${NAME}"),
    (with_json("{{ payload.amout }}"), 16, "payload has no field amout. Did you mean amount?"),
    (with_json("{{ payload.count * payload.amount }}"), 16, "double(x)"),
    (with_json("{{ 'n' + payload.count }}"), 16, "string(x)"),
    (with_json("{{ paylod.count }}"), 16, "undeclared reference to 'paylod"),
    (with_json("{{ reply.status }}"), 16, "reply is not known at this point"),
    (with_json("{{ payload.?count }}"), 16, ".orValue("),
    (with_json("{{ payload.map(k, [k]) }}"), 16, "no fixed order"),
    (with_json("{{ payload.count"), 16, "no matching }}"),
    (with_json("{{ 1 + }}"), 16, "Syntax error"),
    (GOOD + "    result: {{ reply.body }}\n", 14, "in quotes"),
    (GOOD + "    repeat: upsert\n", 14, "duplicate key"),
    (GOOD + "\tslots: 1\n", 14, "spaces, not tabs"),
    (GOOD + "    timeout: .inf\n", 14, "JSON cannot hold"),
    (changed("charge:", "charge it:"), 2, "a tool's name"),
    (f"```yaml\n{GOOD}```", 1, "Markdown fence"),
    (changed("type: object", "type:\xa0object"), 5, "no-break spaces"),
    (changed("type: object", "type: Object"), 3, "not 'Object'"),
    ("- a list\n", 1, "must be a mapping"),
]


@pytest.mark.parametrize(("content", "line", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named_with_its_line(check, content, line, message):
    ran = check(content)
    assert ran.code == 1
    assert any(e.startswith(f"c.yaml:{line}: ") and message in e for e in ran.err.splitlines()), (
        ran.err
    )


@pytest.mark.parametrize(
    "template",
    [
        "{{ payload.amount > 100 && payload.count in [1.0] }}",
        "{{ has(payload.count) ? payload.count + 1 : 0 }}",
        "{{ payload.country.lowerAscii() + 'payload.nothing' }}",
        "{{ payload.map(k, k).sort().map(k, [k]) }}",
        "{{ payload['amount'] * 2.0 }}",
        "{{ [1, 2].map(reply_, reply_ * payload.count) }}",
    ],
)
def test_a_sound_expression_passes(check, template):
    assert check(with_json(template)).err == ""


def test_a_credential_in_the_file_is_refused_and_not_repeated(check):
    ran = check(GOOD + "      headers: {Authorization: Bearer sk_live_1}\n")
    assert (ran.code, "credential" in ran.err, "sk_live" in ran.err) == (1, True, False)


def test_two_kinds_at_one_provider_may_not_share_their_keys(check):
    one = changed("24h}", '24h, key_value: "{{ key }}"}').replace("  charge:", "  charge: &base")
    assert check(one).code == 0
    assert "Include {{ kind }}" in check(one + "  refund: {<<: *base}\n").err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "c.yaml"
    content = GOOD + "    description: |\n      Añejo\n      más\n"
    path.write_text(content, encoding=encoding, newline=newline)
    kind = load_catalog(path).definitions["charge"]
    assert kind["description"] == "Añejo\nmás\n"
    assert kind["schema"]["properties"]["due"] == {"const": "2026-03-01"}
    assert kind["schema"]["properties"]["country"] == {"enum": ["NO", "SE"]}


def test_a_file_that_cannot_be_read_says_why(check):
    bomb = "x-0: &a0 [1, 1]\n" + "".join(
        f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)
    )
    for content, message in [
        ("# señal\n".encode("latin-1"), "Save it as UTF-8"),
        ("", "is empty"),
        ("#" * 2_000_000, "larger than 1024 KiB"),
        (bomb, "too large or too deep"),
    ]:
        assert message in check(content).err
    assert "Cannot read missing.yaml" in run_cli("check", "missing.yaml").err


def test_anchors_share_a_definition(check, tmp_path):
    assert (
        check(changed("  charge:", "  charge: &base") + "  refund: {<<: *base, slots: 2}\n").code
        == 0
    )
    kinds = load_catalog(tmp_path / "c.yaml").definitions
    assert kinds["refund"] == kinds["charge"] | {"slots": 2}


def test_init_writes_a_valid_catalog_and_overwrites_nothing(check, tmp_path):
    assert run_cli("init").code == 0
    assert (run_cli("check").code, run_cli("check").err) == (0, "")
    (tmp_path / "oncebox.yaml").write_text("mine")
    assert (run_cli("init").code, (tmp_path / "oncebox.yaml").read_text()) == (1, "mine")


BROKEN_PROMISES = [
    ("namespace: support-${ENV}\n" + GOOD, 1, "${ENV} is not expanded"),
    (
        GOOD + '    policy: [{name: a, then: review, approvers: ["{{ payload.x }}"]}]\n',
        14,
        "not expanded",
    ),
    (
        GOOD + "    policy: [{name: a, then: allow, when: 'key == \"${ENV}\"'}]\n",
        14,
        "not expanded",
    ),
    (changed("[NO, SE]", "['${COUNTRY}']"), 9, "not expanded"),
    (GOOD + "    lookup: {http: '${GATEWAY_URL}/search'}\n", 14, "Without `found`"),
    (changed("24h}", '24h, key_value: "{{ payload.country }}"}'), 11, "Include {{ key }}"),
    (changed("24h}", "1s}"), 11, "no longer than the timeout"),
    ("plain: [GATEWAY_TOKEN]\n" + GOOD, 1, "is a secret"),
    (
        changed(REPEAT, "upsert").partition("    http")[0] + "    python: tools:charge\n",
        12,
        "takes amount",
    ),
    (GOOD + "    facts: {f: {python: 'tools:charge'}}\n", 14, "called with (params)"),
]


@pytest.mark.parametrize(("content", "line", "words"), BROKEN_PROMISES)
def test_a_promise_that_cannot_be_kept_is_an_error(check, tmp_path, content, line, words):
    (tmp_path / "tools.py").write_text("raise SystemExit\ndef charge(tenant, amount): ...")
    ran = check(content)
    (error,) = ran.err.splitlines()
    assert (ran.code, error.startswith(f"c.yaml:{line}: "), words in error) == (1, True, True), (
        error
    )
