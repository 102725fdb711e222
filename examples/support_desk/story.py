"""One shop's ticket from start to end, and two of other shops. The model is scripted, so this needs no key."""

import os

import desk
import helpdesk
import inbox
import shops
from pydantic_ai import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import oncebox

TICKET = {"id": "TICKET-1042", "customer_id": "CUST-118", "shop": "teapots"}
FIRST = {"id": "MSG-1", "text": "My teapot came chipped. Can I have 25.00 back?"}
SECOND = {"id": "MSG-2", "text": "Hello? About that 25.00 for the teapot."}
THIRD = {"id": "MSG-3", "text": "The lid was chipped too. I paid for that by bank transfer."}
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
    ("A refund is only accepted", "teapots", THIRD, [("refund", REFUND | {"charge": "ch_2"})]),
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
    url = f"{os.environ['ONCEBOX_PUBLIC_URL']}/v1/webhooks/helpdesk/teapots"
    for answer in helpdesk.announce_transfers(shops.account({"tenant": "teapots"}), url):
        print("The provider's webhook says that the transfer has arrived:", answer["outcome"])
    print("The managers' mail:", *inbox.mails(), sep="\n  ")
    print("The provider's own ledger:", *helpdesk.entries(), sep="\n  ")


if __name__ == "__main__":
    with inbox.receiving():
        play(oncebox.Outbox())
