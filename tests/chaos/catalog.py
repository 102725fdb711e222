"""The campaign's kinds, and the times that its verdicts rest on."""

LEASE = 2
WINDOW = 7
LONGEST_FREEZE = 4
# A frozen dispatcher may still send when it thaws. That is a stated limit, so nobody declares an
# effect not sent, and no provider forgets a key, until it must have thawed.
MARGIN = LONGEST_FREEZE + 5
KEYED = {"key_header": "Idempotency-Key", "remembered_for": f"{WINDOW}s"}
SEARCH = {"url": "${PROVIDER_URL}/search", "query": {"id": "{{ kind }}:{{ payload.event }}"}}
LOOKUP = {
    "http": SEARCH,
    "found": "answer.hits.exists(hit, hit.ended)",
    "absent_after": f"{MARGIN}s",
}
# A model asks for these: through dispatchers, through a guard, and through the gateway.
RECORDED, IN_PLACE = ("payback", "goodwill"), ("voucher", "upgrade", "labels_label")
# A dispatcher that was cut off hands in its reports before their effects are this old.
ARCHIVED_AFTER = 30
TENANTS = ("acme", "birch", "cedar")
HELPDESK = {
    "sql": "select account, 'token-of-' || tenant as token from accounts where tenant = :tenant",
    "params": {"tenant": "{{ tenant }}"},
    "secret": ["token"],
    "valid_for": "1s",
}
POLICY = [
    {"name": "absurd", "when": "payload.amount > facts.caps.deny_above", "then": "deny"},
    {"name": "small", "when": "payload.amount <= facts.caps.review_above", "then": "allow"},
]
TABLES = f"""
    CREATE TABLE accounts AS SELECT unnest(ARRAY{list(TENANTS)}) AS tenant, 1 AS account;
    CREATE TABLE corrections (key text NOT NULL);
    CREATE TABLE to_undo (key text PRIMARY KEY, at timestamptz DEFAULT now());
    CREATE TABLE decisions (key text PRIMARY KEY, effects jsonb NOT NULL);
    CREATE TABLE caps AS SELECT 900.0 AS review_above, 990.0 AS deny_above;
    CREATE TABLE bookings (key text PRIMARY KEY, amount numeric, writes integer DEFAULT 1);
    CREATE FUNCTION count_write() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN NEW.writes := OLD.writes + 1; RETURN NEW; END';
    CREATE TRIGGER counted BEFORE UPDATE ON bookings FOR EACH ROW EXECUTE FUNCTION count_write()"""


def make(edition):
    """Each edition changes the bytes of the requests."""
    server = {"url": "${TRACKER_URL}"}
    return {
        "include": ["tests.chaos.tools"],
        "connections": {"helpdesk": HELPDESK},
        "mcp_servers": {"tracker": server, "labels": server | {"offer": "all"}},
        "kinds": _kinds(edition),
    }


def _kinds(edition):
    timing = {
        "may_differ": ["wording"],
        "timeout": "1500ms",
        "retry": {"first": "200ms", "max": "1s"},
    }
    fields = {"amount": {"type": "number"}, "wording": {}, "account": {}, "event": {}, "line": {}}
    shared = timing | {"schema": {"properties": fields, "additionalProperties": True}}
    breaker = {"breaker": {"pause": "200ms", "max_pause": "1s"}}
    body = {"kind": "{{ kind }}", "key": "{{ payload.event }}", "amount": "{{ payload.amount }}"}

    def http(repeat, request=(), **keys):
        whole = {"url": "${PROVIDER_URL}/act", "json": body | {"edition": edition}} | dict(request)
        return shared | breaker | {"repeat": repeat, "http": whole} | keys

    reply = {
        "json": body | {"kind": "reply{{ payload.line }}", "edition": edition},
        "headers": {"X-Token": "{{ connection.token }}", "X-Account": "{{ connection.account }}"},
    }
    payout = {"json": body, "replies": [{"when": "reply.status == 202", "then": "accepted"}]}
    arguments = {"event": "{{ payload.event }}", "amount": "{{ payload.amount }}"}
    ticket = {"server": "tracker", "tool": "ticket", "arguments": arguments}
    notice = {"on": "done", "kind": "notice", "payload": arguments}
    booking = {
        "table": "bookings",
        "key_column": "key",
        "columns": {"amount": "{{ payload.amount }}"},
    }
    letter = {
        "url": "${SMTP_URL}",
        "from": "shop@example.com",
        "to": "{{ payload.event }}@example.com",
        "subject": "{{ payload.amount }}",
        "text": f"Edition {edition}",
    }
    asked_by_a_model = http(KEYED) | {"schema": {"properties": fields}, "may_differ": []}
    return {
        "charge": http(KEYED),
        "receipt": http("at_most_once", after=["charge"]),
        "points": http(KEYED),
        "profile": http("upsert"),
        "booking": shared | {"repeat": "upsert", "sql": booking, "slots": 2},
        "purchase": http(KEYED, facts={"caps": {"sql": "select * from caps"}}, policy=POLICY),
        "refund": http(KEYED, subject="{{ payload.account }}"),
        "text": http("at_most_once", lookup=LOOKUP),
        "payout": http(
            "at_most_once", payout, lookup=LOOKUP, accepted={"reference": "{{ reply.body.id }}"}
        ),
        "ticket": shared | breaker | {"repeat": "at_most_once", "mcp": ticket, "lookup": LOOKUP},
        "coupon": timing | breaker | {"lookup": LOOKUP},
        "credit": http(KEYED, may_correct=True, lookup=LOOKUP),
        "reply": http(KEYED, reply, per_tenant=True, connection="helpdesk", several=4),
        "seat": http(KEYED, undo={"kind": "release", "payload": arguments}, notify=[notice]),
        "notice": http(KEYED),
        "release": http(KEYED),
        "letter": shared | breaker | {"repeat": "at_most_once", "smtp": letter},
        **dict.fromkeys(RECORDED, asked_by_a_model),
    }
