"""Migrate a million effects from the last release, while a caller records by SQL."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.contenders import charge_kind
from benchmarks.history import multiply, record
from benchmarks.rig import ONCEBOX, running, sql
from oncebox_service import postgres

RELEASE, EFFECTS = "d2a3f1d", 1_000_000
CALLER = """
import itertools, sys, time, psycopg
connection = psycopg.connect(sys.argv[1], autocommit=True, prepare_threshold=None)
payload = '{"customer_id": "C", "amount": 1, "currency": "MXN"}'
for number in itertools.count():
    began = time.monotonic()
    for tries_left in (2, 1, 0):
        try:
            connection.execute("SELECT id FROM oncebox.record('charge', %s, %s)", [str(number), payload])
            break
        except psycopg.ProgrammingError:
            print("  A record failed, and was made again", flush=True)
            assert tries_left
    with open(sys.argv[2], "a") as log:
        print(began, time.monotonic() - began, file=log)
    time.sleep(0.01)
"""


def released_source(folder):
    """The variables under which Python runs the release, which is taken from this checkout's history."""
    folder.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parent.parent)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    parts = (
        str(folder / each) for each in ("library", "core", "dispatcher", "service", "migrations")
    )
    return {"PYTHONPATH": os.pathsep.join(parts)}


def open_old_outbox(url, catalog, old):
    """Returns the id of its one effect, which is done."""

    def command(*words):
        subprocess.run([*ONCEBOX, *words], env=os.environ | old, check=True, capture_output=True)

    command("migrate")
    command("apply", catalog)
    first = record(url, "charge", "first", run="""'{"id": "run"}'""")
    command("dispatch", "--until-idle")
    return first


def run(rig, repeats, count):
    old, catalog, log = (
        released_source(rig.folder / RELEASE),
        rig.folder / "old.yaml",
        rig.folder / "records",
    )
    catalog.write_text(
        json.dumps({"kinds": {"charge": charge_kind(f"{rig.provider_url}/instant")}})
    )
    with rig.database() as url:
        old["ONCEBOX_DATABASE_URL"] = url
        first = open_old_outbox(url, catalog, old)
        multiply(url, first, EFFECTS, "OLD")
        sql(url, "VACUUM ANALYZE", "CHECKPOINT")
        rig.clear_ledger()
        log.write_text("")
        with running([sys.executable, "-c", CALLER, url, log]) as caller:
            time.sleep(2)
            began = time.monotonic()
            postgres.migrate(url, drain=True)
            ended = time.monotonic()
            time.sleep(2)
            assert caller.poll() is None, "a record failed"
        drain = [*ONCEBOX, "dispatch", "--until-idle", "--database-url", url]
        subprocess.run(drain, check=True, capture_output=True)
        time.sleep(0.2)
        keys = [key for *_, key in rig.ledger()]
        assert (
            len(keys)
            == len(set(keys))
            == sql(url, "SELECT count(*) FROM oncebox.effect") - EFFECTS - 1
        )
    records = [tuple(map(float, line.split())) for line in log.read_text().splitlines()]
    during = sorted(took * 1000 for at, took in records if at <= ended and at + took >= began)
    print(f"Migrating {EFFECTS:,} effects took {ended - began:.1f} s")
    print(f"  {len(during):,} records: median {median(during):.1f} ms, longest {during[-1]:.0f} ms")
    print(f"  Each of {len(keys):,} was sent once")
