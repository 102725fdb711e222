"""Each contender fills a database with a backlog, and gives the command that drains it."""

import asyncio
import sys

from benchmarks import pgqueuer_worker
from benchmarks.rig import ONCEBOX, sql

IN_FLIGHT = 500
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


def record_backlog(url, count, prefix="ORD", run_at="NULL"):
    sql(
        url,
        f"""SELECT count(*) FROM generate_series(1, {count}) n,
            oncebox.record('charge', '{prefix}-' || n, {PAYLOAD}, run_at => {run_at})""",
    )


def oncebox(rig, url, target, count, **keys):
    rig.outbox(url, charge=charge_kind(target, **keys))
    record_backlog(url, count)
    return [*ONCEBOX, "dispatch", "--database-url", url, "--log-level", "warning"]


def pgqueuer(rig, url, target, count):
    asyncio.run(pgqueuer_worker.install(url))
    sql(
        url,
        f"""INSERT INTO pgqueuer (priority, entrypoint, payload, status)
            SELECT 0, 'charge', convert_to({PAYLOAD}::text, 'UTF8'), 'queued'
            FROM generate_series(1, {count}) n""",
    )
    return [sys.executable, "-m", "benchmarks.pgqueuer_worker", url, target, str(IN_FLIGHT)]
