"""One shop's ticket from start to end, and two of other shops. The model is scripted, so this needs no key."""

import desk
import helpdesk
from pydantic_ai import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import oncebox

TICKET = {"id": "TICKET-1042", "customer_id": "CUST-118", "shop": "teapots"}
FIRST = {"id": "MSG-1", "text": "My teapot came chipped. Can I have 25.00 back?"}
SECOND = {"id": "MSG-2", "text": "Hello? About that 25.00 for the teapot."}
REFUND = {"charge": "ch_1", "cents": 2500, "currency": "USD"}


def first_answer(opening, closing):
    return [
        ("reply", {"text": opening}),
        ("refund", {"charge": "ch_1", "cents": 2500}),
        ("refund", REFUND),
        ("reply", {"text": closing}),
        ("schedule_reminder", {"text": "Has the refund arrived?", "hours": 72}),
    ]


SCENES = [
    ("A message arrives", "teapots", FIRST, first_answer("Let me look.", "I have refunded 25.00.")),
    (
        "It is delivered again",
        "teapots",
        FIRST,
        first_answer("One moment.", "25.00 is on its way."),
    ),
    ("The customer asks again", "teapots", SECOND, [("refund", REFUND)]),
    ("Another shop has the same ids", "lamps", FIRST, [("refund", REFUND)]),
    ("A large refund needs its manager", "lamps", SECOND, [("refund", REFUND | {"cents": 6000})]),
    ("A third shop's budget is too small", "stamps", FIRST, [("refund", REFUND)]),
]


def scripted_model(calls):
    turns = iter([*(ToolCallPart(*call) for call in calls), TextPart("Done.")])
    return FunctionModel(lambda messages, info: ModelResponse(parts=[next(turns)]))


def play(outbox):
    for title, shop, message, calls in SCENES:
        print(f"{title} ({shop}): {message['text']}")
        result = desk.handle(outbox, TICKET | {"shop": shop}, message, scripted_model(calls))
        for part in (part for each in result.all_messages() for part in each.parts):
            if part.part_kind == "tool-return":
                print(f"  {part.tool_name} -> {part.content}")
    print("The ticket closes. Cancelling its reminder:", *desk.close(outbox, TICKET))
    print("The provider's own ledger:", *helpdesk.entries(), sep="\n  ")


if __name__ == "__main__":
    play(oncebox.Outbox())
