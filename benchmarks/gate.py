"""A kind with one SQL fact and a policy, against one with neither."""

from benchmarks import contenders
from benchmarks.drain import compare, drain
from benchmarks.rig import sql

GATE = {
    "facts": {
        "customer": {
            "sql": "select credit from customers where id = :id",
            "params": {"id": "{{ payload.customer_id }}"},
        }
    },
    "policy": [{"name": "good", "when": "payload.amount < facts.customer.credit", "then": "allow"}],
}


def add_customers(url, count):
    sql(
        url,
        "CREATE TABLE customers (id text PRIMARY KEY, credit numeric)",
        f"INSERT INTO customers SELECT 'CUST-' || n, 5000 FROM generate_series(1, {count}) n",
    )


def gated(rig, url, target, count):
    add_customers(url, count)
    return contenders.oncebox(rig, url, target, count, **GATE)


def run(rig, repeats, count):
    compare(
        f"Drain {count:,} effects through the gate, each with a customer of its own",
        repeats,
        Gated=lambda: drain(rig, gated, "instant", count),
        Ungated=lambda: drain(rig, contenders.oncebox, "instant", count),
    )
