"""Each contender fills a database with a backlog, and gives the command that drains it."""

import asyncio
import sys
from importlib import import_module

from benchmarks.rig import ONCEBOX, sql

IN_FLIGHT = 500
PEERS = ["PgQueuer", "Procrastinate", "DBOS"]
KEYED = {"key_header": "Idempotency-Key", "remembered_for": "24h"}
PAYLOAD = "jsonb_build_object('customer_id', 'CUST-' || n, 'amount', 1780, 'currency', 'MXN')"
SCHEMA = {
    "type": "object",
    "properties": {
        "customer_id": {"type": "string"},
        "amount": {"type": "number", "exclusiveMinimum": 0},
        "currency": {"enum": ["MXN", "USD"]},
    },
    "required": ["customer_id", "amount", "currency"],
    "additionalProperties": False,
}


def charge_kind(target, **keys):
    return {"schema": SCHEMA, "repeat": KEYED, "http": {"url": target}, "slots": IN_FLIGHT} | keys


def record_backlog(url, count, prefix="ORD"):
    sql(
        url,
        f"""SELECT count(*) FROM generate_series(1, {count}) n,
            oncebox.record('charge', '{prefix}-' || n, {PAYLOAD})""",
    )


def oncebox(rig, url, target, count, **keys):
    rig.outbox(url, charge=charge_kind(target, **keys))
    record_backlog(url, count)
    return [*ONCEBOX, "dispatch", "--database-url", url, "--log-level", "warning"]


def peer(name, in_flight=IN_FLIGHT, lease=30):
    def contender(rig, url, target, count):
        asyncio.run(import_module(f"benchmarks.peers.{name.lower()}").fill(url, count))
        arguments = name.lower(), url, target, str(in_flight), str(lease)
        return [sys.executable, "-m", "benchmarks.peers", *arguments]

    return contender
