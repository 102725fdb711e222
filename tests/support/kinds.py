"""Kinds that many tests share."""

from tests.support.http_provider import answer

KEYED = {"key_header": "Idempotency-Key", "remembered_for": "24h"}
QUICK = {"first": "20ms", "max": "50ms"}
CHARGE_SCHEMA = {
    "type": "object",
    "properties": {
        "customer": {"type": "string"},
        "amount": {"type": "number", "exclusiveMinimum": 0},
        "note": {"type": "string"},
    },
    "required": ["amount"],
    "additionalProperties": False,
}


def kind(repeat=KEYED, **keys):
    return {"schema": {"type": "object"}, "repeat": repeat, "retry": QUICK, "breaker": False} | keys


def http_kind(repeat=KEYED, http=(), **keys):
    return kind(repeat, http={"url": "${PROVIDER_URL}/charges"} | dict(http), **keys)


def charge_kind(**keys):
    return http_kind(**{"schema": CHARGE_SCHEMA, "may_differ": ["note"]} | keys)


SMALL = {
    "name": "small",
    "when": "double(payload.quantity) * facts.supplier.price < 10000.0",
    "then": "allow",
}


def purchase_kind(**keys):
    fields = {"quantity": {"type": "integer", "minimum": 1}, "supplier": {"type": "string"}}
    supplier = {
        "sql": "select active, price from suppliers where id = :id -- not :this",
        "params": {"id": "{{ payload.supplier }}"},
        "stable": True,
    }
    active = {
        "that": "facts.supplier != null && facts.supplier.active",
        "else": "No active supplier {{ payload.supplier }}.",
    }
    gate = {"facts": {"supplier": supplier}, "checks": [active], "policy": [SMALL]}
    return http_kind(**{"schema": {"type": "object", "properties": fields}} | gate | keys)


def order(quantity, supplier="SUP-42"):
    return {"quantity": quantity, "supplier": supplier}


REFERENCE = {"headers": {"X-Reference": "{{ provider_key }}"}}


def ledger_lookup(provider, **keys):
    """Lets the provider be searched for the reference that was sent with an effect."""

    def search(request):
        wanted = request.target.partition("=")[2]
        found = [
            n for n, e in enumerate(provider.effects, 1) if e.headers.get("x-reference") == wanted
        ]
        return {"data": [{"id": number} for number in found]}

    provider.routes["/search"] = answer(body=search, acts=False)
    http = {"url": "${PROVIDER_URL}/search", "query": {"reference": "{{ provider_key }}"}}
    return {"http": http, "found": "size(answer.data) > 0", "result": "{{ answer.data[0] }}"} | keys
