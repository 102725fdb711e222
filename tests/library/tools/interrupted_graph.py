"""LangGraph runs an interrupted node again from its start."""

import json
import sys

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

import oncebox


def charge(state):
    tools = oncebox.Outbox().tools(
        state["order_id"], {"customer_id": "C"}, kinds=["charge_customer"], wait=0
    )
    receipt = tools.call("charge_customer", {"amount": 5, "currency": "USD"}).receipt
    print(json.dumps([receipt.id, receipt.outcome]))
    interrupt("Go on?")
    return state


with SqliteSaver.from_conn_string(sys.argv[1]) as checkpoints:
    graph = StateGraph(dict).add_node(charge).add_edge(START, "charge").compile(checkpoints)
    given = {"order_id": "ORD-1"} if sys.argv[2] == "start" else Command(resume=True)
    graph.invoke(given, {"configurable": {"thread_id": "1"}})
