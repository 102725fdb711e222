import os

from tests.support.api import new_token
from tests.support.mcp import node_folder, run_node
from tests.support.paths import EXAMPLES


def test_both_agents_charge_their_order_once(box, api, mail, provider):
    node_folder(box.folder, *EXAMPLES.glob("typescript/*.ts"), *EXAMPLES.glob("typescript/*.json"))
    run_node("npm", "run", "build", cwd=box.folder)
    env = os.environ | {"ONCEBOX_URL": api.url, "ONCEBOX_TOKEN": new_token(box, "agent")}
    box.dispatch()
    said = [
        run_node("node", f"dist/by_{way}.js", cwd=box.folder, env=env) for way in ("mcp", "sql")
    ]
    outcomes = [[line.partition(":")[0] for line in each.splitlines()] for each in said]
    assert outcomes == [["created", "duplicate"], ["rolled back", "created", "duplicate"]]
    assert box.comes_to_rest() == {"done": 2}
    assert [each.json["customer_id"] for each in provider.requests] == ["CUST-118"] * 2
    assert box.sql("SELECT id FROM triaged_orders") == [("ORD-2042",)]
