"""One ticket, from start to end. The model is scripted, so this needs no key."""

import desk
import helpdesk
from pydantic_ai import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import oncebox

TICKET = {"id": "TICKET-1042", "customer_id": "CUST-118"}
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
    ("A message arrives", FIRST, first_answer("Let me look.", "I have refunded 25.00.")),
    ("It is delivered again", FIRST, first_answer("One moment.", "25.00 is on its way.")),
    ("The customer asks again", SECOND, [("refund", REFUND)]),
]


def scripted_model(calls):
    turns = iter([*(ToolCallPart(*call) for call in calls), TextPart("Done.")])
    return FunctionModel(lambda messages, info: ModelResponse(parts=[next(turns)]))


def play(outbox):
    for title, message, calls in SCENES:
        print(f"{title}: {message['text']}")
        result = desk.handle(outbox, TICKET, message, scripted_model(calls))
        for part in (part for each in result.all_messages() for part in each.parts):
            if part.part_kind == "tool-return":
                print(f"  {part.tool_name} -> {part.content}")
    print("The ticket closes. Cancelling its reminder:", *desk.close(outbox, TICKET))
    print("The provider's own ledger:", *helpdesk.entries(), sep="\n  ")


if __name__ == "__main__":
    play(oncebox.Outbox())
