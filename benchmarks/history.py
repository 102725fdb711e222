"""Fill an outbox with a great many effects quickly, by copying rows that the product wrote."""

import subprocess

from benchmarks.contenders import PAYLOAD
from benchmarks.rig import ONCEBOX, sql

_COLUMNS = """SELECT string_agg(attname, ', ' ORDER BY attnum) FROM pg_attribute
    WHERE attrelid = 'oncebox.{}'::regclass AND attnum > 0 AND NOT attisdropped"""


def multiply(url, original, count, prefix, days=0):
    """Copies of an effect and its history, spread over `days`. Each has its own key, customer and result."""
    first = sql(url, "SELECT last_value FROM oncebox.intent_id_seq")
    earlier = f" - interval '{days} days' * (1 - n / {count}.0)"
    key, run = f"'{prefix}-' || n", f"'run-{prefix}-' || n"
    changes = {
        "intent": {
            "id": f"{first} + n",
            "idempotency_key": key,
            "event_key": key,
            "payload": PAYLOAD,
            "created_at": f"created_at{earlier}",
            "run": f"CASE WHEN run IS NOT NULL THEN run || jsonb_build_object('id', {run}) END",
        },
        "effect": {
            "id": f"{first} + n",
            "finished_at": f"finished_at{earlier}",
            "result": "jsonb_set(result, '{id}', to_jsonb('ch_' || n), false)",
        },
        "history": {
            "id": "nextval('oncebox.history_id_seq')",
            "effect_id": f"{first} + n",
            "at": f"at{earlier}",
            "run_id": f"CASE WHEN run_id IS NOT NULL THEN {run} END",
        },
    }
    for table, changed in changes.items():
        columns = sql(url, _COLUMNS.format(table)).split(", ")
        where = f"{'effect_id' if table == 'history' else 'id'} = {original}"
        sql(
            url,
            f"""INSERT INTO oncebox.{table} ({", ".join(columns)}) OVERRIDING SYSTEM VALUE
                SELECT {", ".join(changed.get(name, name) for name in columns)}
                FROM generate_series(1, {count}) n,
                     LATERAL (SELECT * FROM oncebox.{table} WHERE {where} AND n > 0 ORDER BY id) o""",
        )
    sql(url, f"SELECT setval('oncebox.intent_id_seq', {first + count})")


def record(url, kind, key, run="NULL", run_at="NULL"):
    return sql(
        url,
        f"SELECT id FROM (SELECT 0 AS n) n, oncebox.record('{kind}', '{key}', {PAYLOAD}, {run}, {run_at})",
    )


def command(url, *arguments):
    ran = subprocess.run(
        [*ONCEBOX, *arguments, "--database-url", url], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.strip()


def settle_down(url):
    """As it would be had it grown slowly: counted, sealed and vacuumed."""
    sql(url, "VACUUM ANALYZE")
    command(url, "report")
    command(url, "audit", "head")
    sql(url, "VACUUM ANALYZE", "CHECKPOINT")
