"""Events whose calls were corrected, numbered, reworded and erased, for releases from 0.2.0 on."""

import oncebox
from tests.support.http_provider import answer
from tests.support.kinds import http_kind

SCHEMA = {
    "type": "object",
    "properties": {
        "charge": {"type": "string"},
        "cents": {"type": "integer"},
        "currency": {"type": "string", "default": "EUR"},
        "note": {"type": "string"},
    },
}
_KEYS = {"schema": SCHEMA, "fill_defaults": False, "may_differ": ["note"]}
KINDS = {
    "numbered": http_kind("at_most_once", **_KEYS, several=5, may_correct=True),
    "corrected": http_kind("at_most_once", **_KEYS, may_correct=True),
    "single": http_kind("at_most_once", **_KEYS),
    "line": http_kind("at_most_once", **_KEYS, one_per=["charge"], several=2),
    "keyed_row": http_kind("at_most_once", {"json": {"order": "{{ key }}"}}, **_KEYS),
}
MOST_CENTS = 5000
CALLS = [
    ("numbered", {"charge": "ch_1", "cents": 100, "note": "First"}),
    ("numbered", {"charge": "ch_2", "cents": 9000}),
    ("numbered", {"charge": "ch_2", "cents": 200}),
    ("numbered", {"charge": "ch_1", "cents": 300}),
    ("corrected", {"charge": "ch_typo", "cents": 9000}),
    ("corrected", {"charge": "ch_3", "cents": 400}),
    ("single", {"charge": "ch_4", "cents": 500, "note": "As first worded"}),
    ("single", {"charge": "ch_4", "cents": 500, "note": "Reworded"}),
    ("line", {"charge": "ch_5", "cents": 1}),
    ("line", {"charge": "ch_5", "cents": 2}),
    ("line", {"charge": "ch_6", "cents": 1}),
    ("keyed_row", {"charge": "ch_7", "cents": 1}),
]
EVENTS = ("MSG-kept", "MSG-erased")


def deliver(box, event, calls=CALLS):
    tools = box.outbox.tools(event, kinds=KINDS, run={"conversation": f"of {event}"}, wait=30)
    return [tools.call(*call) for call in calls]


def guarded_call(box, labels):
    """The tool takes one of the labels each time that it runs. Releases from 0.3.0 on have guards."""

    def buy_label(order: str):
        return {"label": labels.pop()}

    with box.outbox.tools("MSG-guarded"):
        return oncebox.guard(buy_label)("ORD-1")


def begin(box, provider):
    """A dispatcher is running."""

    async def judge(provider, request, writer):
        is_refused = request.json.get("cents", 0) > MOST_CENTS
        return await answer(422 if is_refused else 200)(provider, request, writer)

    usual, provider.default = provider.default, judge
    for event in EVENTS:
        deliver(box, event)
    provider.default = usual
    assert box.cli("erase", EVENTS[1]).code == 0
