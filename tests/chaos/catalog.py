"""The campaign's kinds, and the times that its verdicts rest on."""

LEASE = 2
WINDOW = 7
LONGEST_FREEZE = 4
# A frozen dispatcher may still send when it thaws. That is a stated limit, so nobody declares an
# effect not sent, and no provider forgets a key, until it must have thawed.
MARGIN = LONGEST_FREEZE + 5
KEYED = {"key_header": "Idempotency-Key", "remembered_for": f"{WINDOW}s"}
LOOKUP = {
    "http": {"url": "${PROVIDER_URL}/search", "query": {"id": "{{ kind }}:{{ key }}"}},
    "found": "answer.found",
    "absent_after": f"{MARGIN}s",
}
POLICY = [
    {"name": "absurd", "when": "payload.amount > facts.caps.deny_above", "then": "deny"},
    {"name": "small", "when": "payload.amount <= facts.caps.review_above", "then": "allow"},
]
TABLES = """
    CREATE TABLE decisions (key text PRIMARY KEY, effects jsonb NOT NULL);
    CREATE TABLE caps AS SELECT 900.0 AS review_above, 990.0 AS deny_above;
    CREATE TABLE bookings (key text PRIMARY KEY, amount numeric, writes integer DEFAULT 1);
    CREATE FUNCTION count_write() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN NEW.writes := OLD.writes + 1; RETURN NEW; END';
    CREATE TRIGGER counted BEFORE UPDATE ON bookings FOR EACH ROW EXECUTE FUNCTION count_write()"""


def kinds(edition):
    """Each edition changes the bytes of every request."""
    shared = {
        "schema": {
            "type": "object",
            "properties": {"amount": {"type": "number"}, "wording": {}, "account": {}},
        },
        "may_differ": ["wording"],
        "timeout": "1500ms",
        "retry": {"first": "200ms", "max": "1s"},
    }
    body = {"kind": "{{ kind }}", "key": "{{ key }}", "amount": "{{ payload.amount }}"}

    def http(repeat, **keys):
        request = {"url": "${PROVIDER_URL}/act", "json": body | {"edition": edition}}
        breaker = {"pause": "200ms", "max_pause": "1s"}
        return shared | {"repeat": repeat, "http": request, "breaker": breaker} | keys

    booking = {
        "table": "bookings",
        "key_column": "key",
        "columns": {"amount": "{{ payload.amount }}"},
    }
    return {
        "charge": http(KEYED),
        "receipt": http("at_most_once", after=["charge"]),
        "points": http(KEYED),
        "profile": http("upsert"),
        "booking": shared | {"repeat": "upsert", "sql": booking, "slots": 2},
        "purchase": http(KEYED, facts={"caps": {"sql": "select * from caps"}}, policy=POLICY),
        "refund": http(KEYED, subject="{{ payload.account }}"),
        "text": http("at_most_once", lookup=LOOKUP),
    }
