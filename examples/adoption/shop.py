"""The agent's tools and its scripted model, which know nothing of Oncebox."""

from pathlib import Path

from pydantic_ai import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

INBOX = {
    "MSG-1": {"order_id": "ORD-1", "cents": 500},
    "MSG-2": {"order_id": "ORD-2", "cents": 90000},
}


class Shop:
    """Its ledger stands in for a payment provider."""

    def __init__(self, ledger="ledger.txt"):
        self.ledger = Path(ledger)

    def refund(self, order_id: str, cents: int) -> str:
        """Refund part of an order."""
        with self.ledger.open("a") as ledger:
            ledger.write(f"{order_id} {cents}\n")
        return f"Refunded {cents} cents of {order_id}."


def answer(messages, info):
    """It refunds what the message asks for, and then repeats what the tool said."""
    last = messages[-1].parts[-1]
    if last.part_kind == "user-prompt":
        return ModelResponse([ToolCallPart("refund", INBOX[last.content])])
    return ModelResponse([TextPart(last.content)])


model = FunctionModel(answer)
