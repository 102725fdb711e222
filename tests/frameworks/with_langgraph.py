"""A graph written by hand, around LangGraph's own ToolNode."""

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from tests.frameworks.with_langchain import both_ways, heard, scripted


def _graph(tools, turns):
    node = ToolNode(tools)
    model = scripted(turns).bind_tools(node.tools_by_name.values())
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", node).add_edge(START, "model").add_edge("tools", "model")
    return graph.add_conditional_edges("model", tools_condition).compile(), model


def run(tools, turns):
    graph, model = _graph(list(map(both_ways, tools)), turns)
    *_, last = graph.stream({"messages": ["Go"]}, stream_mode="values")
    return heard(last), model.shown


async def run_async(tools, turns):
    graph, model = _graph(tools, turns)
    return heard(await graph.ainvoke({"messages": ["Go"]})), model.shown
