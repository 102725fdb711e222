"""A durable transaction with one `record`, against one with a plain INSERT, on one engine."""

import itertools
import json
import time

from sqlalchemy import create_engine, text
from sqlalchemy.orm import sessionmaker

import oncebox
from benchmarks.contenders import charge_kind
from benchmarks.peers import payload
from benchmarks.rig import spread, sql

INSERT = text("INSERT INTO plain (key, payload) VALUES (:key, CAST(:payload AS jsonb))")
BY_SQL = text("SELECT id FROM oncebox.record('charge', :key, CAST(:payload AS jsonb))")
TURNS, PER_TURN = 30, 50


def run(rig, repeats, count):
    with rig.database() as url:
        rig.outbox(url, charge=charge_kind(rig.provider_url))
        sql(url, "CREATE TABLE plain (id bigserial PRIMARY KEY, key text UNIQUE, payload jsonb)")
        engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        outbox, numbers = oncebox.Outbox(engine), itertools.count()

        def running(statement):
            return lambda to, n: to.execute(
                statement, {"key": f"K-{n}", "payload": json.dumps(payload(n))}
            )

        ways = {
            "A plain INSERT": running(INSERT),
            "outbox.record": lambda to, n: outbox.record(to, "charge", f"K-{n}", payload(n)),
            "SELECT oncebox.record": running(BY_SQL),
        }

        def microseconds(begin):
            """The ways take short turns, so that the disk's moods hit all alike."""
            spent = dict.fromkeys(ways, 0)
            for _, (name, write) in itertools.product(range(TURNS), ways.items()):
                began = time.perf_counter()
                for number in itertools.islice(numbers, PER_TURN):
                    with begin() as transaction:
                        write(transaction, number)
                spent[name] += (time.perf_counter() - began) / TURNS / PER_TURN * 1e6
            return spent

        for handle, begin in (
            ("Session", sessionmaker(engine).begin),
            ("Connection", engine.begin),
        ):
            _warm_up, *runs = (microseconds(begin) for _ in range(repeats + 1))
            print(f"One transaction on a {handle}")
            for name in ways:
                ratios = spread([each[name] / each["A plain INSERT"] for each in runs], 2)
                print(
                    f"  {name}: {spread([each[name] for each in runs])} µs, {ratios} times the INSERT"
                )
        engine.dispose()
