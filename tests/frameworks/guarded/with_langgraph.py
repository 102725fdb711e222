"""A graph written by hand, around LangGraph's own ToolNode."""

from functools import partial

from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from tests.frameworks.guarded import with_langchain


def build(model, tools, guard, checkpoints):
    node = ToolNode(tools, awrap_tool_call=guard and guard.awrap_tool_call)
    model.bind_tools(node.tools_by_name.values())
    graph = StateGraph(with_langchain.State)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", node).add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", tools_condition).compile(checkpoints)


run = partial(with_langchain.run, build=build)
