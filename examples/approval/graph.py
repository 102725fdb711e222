"""A LangGraph run that pauses for approval, and resumes in another process.

python graph.py start EVT-9     records the order and pauses
oncebox approve 1               the order is sent, then resume_workflow calls your webhook
python graph.py resume EVT-9    what that webhook's handler does
"""

import sys

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

import oncebox

ENDED = ("done", "failed", "rejected", "cancelled")
outbox = oncebox.Outbox()


def order_stock(state):
    # LangGraph runs this node again when it resumes. Recording again only reads the state.
    while True:
        with outbox.engine.begin() as connection:
            payload = {"sku": "ABC-123", "quantity": 500}
            receipt = outbox.record(connection, "create_purchase_order", state["event"], payload)
        if receipt.state in ENDED:
            return {"outcome": receipt.state.value}
        interrupt(receipt.id)


if __name__ == "__main__":
    step, event = sys.argv[1:]
    with SqliteSaver.from_conn_string("checkpoints.sqlite") as checkpoints:
        graph = StateGraph(dict).add_node(order_stock).add_edge(START, "order_stock")
        given = {"event": event} if step == "start" else Command(resume=True)
        state = graph.compile(checkpoints).invoke(given, {"configurable": {"thread_id": event}})
    paused = state.get("__interrupt__")
    print(f"paused on effect {paused[0].value}" if paused else f"finished: {state['outcome']}")
