import asyncio
import json
import os
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime

import asyncpg
import psycopg
import psycopg2
import pytest
from psycopg.rows import dict_row
from psycopg2.extras import RealDictCursor
from sqlalchemy import Update, create_engine, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Session

import oncebox
from oncebox import AsyncOutbox, Intent, Outbox
from oncebox.client import Client
from oncebox.shared import transactions
from tests.support.api import new_token
from tests.support.kinds import charge_kind


@pytest.fixture(autouse=True)
def catalog(box, provider):
    box.apply(charge=charge_kind())


def test_autocommit_is_refused_outside_a_transaction(box):
    raw = box.connect(autocommit=True, row_factory=dict_row)
    with box.engine.execution_options(isolation_level="AUTOCOMMIT").begin() as alchemy:
        for connection in (raw, alchemy, Session(alchemy)):
            with pytest.raises(oncebox.NoTransaction, match="autocommit"):
                box.outbox.record(connection, "charge", "K", {"amount": 1})
    with raw.transaction():
        assert box.outbox.record(raw, "charge", "K", {"amount": 1}).created


def test_an_engine_is_not_a_transaction(box):
    with pytest.raises(TypeError, match="your open transaction"):
        box.outbox.record(box.engine, "charge", "K", {"amount": 1})


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_the_async_outbox(box, provider, driver):
    async def scenario():
        engine = create_async_engine(make_url(box.url).set(drivername=f"postgresql+{driver}"))
        outbox = AsyncOutbox(engine)
        async with AsyncSession(engine) as session:
            await outbox.record(session, "charge", "rolled-back", {"amount": 9})
        async with AsyncSession(engine) as session, session.begin():
            one = await outbox.record(session, "charge", "A", {"amount": 1}, run={"id": "r"})
        async with engine.begin() as connection:
            (two,) = await outbox.record_many(connection, [Intent("charge", {"amount": 2}, "B")])
        async with await psycopg.AsyncConnection.connect(box.url) as raw:
            await outbox.decide(raw, "C", [Intent("charge", {"amount": 3})])
        (three,) = (await outbox.decision("C")).effects
        ended = await asyncio.gather(*(outbox.wait(each, 60) for each in (one, two, three)))
        assert (await outbox.get(one.id)).run == {"id": "r"}
        await engine.dispose()
        return [effect.state for effect in ended]

    box.dispatch()
    assert asyncio.run(scenario()) == ["done"] * 3
    assert sorted(effect.json["amount"] for effect in provider.effects) == [1, 2, 3]


def test_the_nudge_follows_the_commit_and_is_no_part_of_it(box, monkeypatch):
    monkeypatch.setattr(transactions, "QUIET_SECONDS", 0)
    listener = box.connect(autocommit=True)
    listener.execute("LISTEN oncebox")
    with box.engine.connect() as connection:
        box.outbox.record(connection, "charge", "K", {"amount": 1})
        connection.commit()
        assert list(listener.notifies(timeout=0.2)) == []
    assert len(list(listener.notifies(timeout=30, stop_after=1))) == 1


def test_the_nudge_never_commits_an_abandoned_transaction(box, monkeypatch):
    monkeypatch.setattr(transactions, "QUIET_SECONDS", 0)
    url = make_url(box.url).set(drivername="postgresql+psycopg")
    engine = create_engine(url, pool_reset_on_return=None)
    with engine.connect() as connection:
        Outbox(engine).record(connection, "charge", "K", {"amount": 1})
    engine.dispose()
    assert box.counts() == {}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_shares_no_connection(box):
    parent_backend = box.value("SELECT pg_backend_pid()")
    child = os.fork()
    if child == 0:
        os._exit(int(box.value("SELECT pg_backend_pid()") == parent_backend))
    assert os.waitpid(child, 0)[1] == 0
    assert box.value("SELECT pg_backend_pid()") == parent_backend


def test_importing_opens_no_socket_and_loads_no_web_framework():
    program = """
import sys
def watch(event, arguments):
    assert event not in ("socket.connect", "socket.bind"), event
sys.addaudithook(watch)
import oncebox
print(sorted({"fastapi", "starlette", "aiohttp", "django", "mcp", "alembic"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_echo_shows_the_outboxs_queries(box, caplog):
    engine = create_engine(make_url(box.url).set(drivername="postgresql+psycopg"), echo=True)
    with engine.begin() as connection:
        Outbox(engine).record(connection, "charge", "K", {"amount": 1})
    engine.dispose()
    assert "oncebox.try_call(" in caplog.text


class Base(DeclarativeBase):
    pass


def test_a_session_records_where_it_would_write(box):
    replica = box.engine.execution_options(postgresql_readonly=True)

    class Routing(Session):
        def get_bind(self, mapper=None, clause=None, bind=None, **_):
            return bind or (box.engine if isinstance(clause, Update) else replica)

    for number, session in enumerate([Session(binds={Base: box.engine}), Routing()]):
        with session:
            box.outbox.record(session, "charge", "rolled-back", {"amount": 1})
            session.rollback()
            box.outbox.record(session, "charge", number, {"amount": 1})
            session.commit()
    assert box.counts() == {"proposed": 2}


def test_a_session_that_cannot_say_where_it_writes_is_refused_with_the_fix(box):
    class OnlyFlushesWrite(Session):
        def get_bind(self, *_, bind=None, **__):
            return bind or box.engine.execution_options(postgresql_readonly=True)

    for session in (Session(), OnlyFlushesWrite()):
        with session:
            with pytest.raises(oncebox.InvalidInput, match="bind_arguments"):
                box.outbox.record(session, "charge", "K", {"amount": 1})
            advised = session.connection(bind_arguments={"bind": box.engine})
            assert box.outbox.record(advised, "charge", "K", {"amount": 1}).created


def test_raw_psycopg2_and_asyncpg_connections(box):
    with closing(psycopg2.connect(box.url, cursor_factory=RealDictCursor)) as raw:
        box.outbox.record(raw, "charge", "rolled-back", {"amount": 1})
        raw.rollback()
        with raw:
            box.outbox.record(raw, "charge", "100%", {"amount": 1}, run_at=datetime.now(UTC))
        raw.autocommit = True
        with pytest.raises(oncebox.NoTransaction):
            box.outbox.record(raw, "charge", "outside", {"amount": 1})

    async def scenario():
        outbox = AsyncOutbox(box.url)
        async with asyncpg.create_pool(box.url, min_size=1) as pool, pool.acquire() as raw:
            await raw.set_type_codec(
                "jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
            )
            with pytest.raises(oncebox.NoTransaction):
                await outbox.record(raw, "charge", "outside", {"amount": 1})
            async with raw.transaction():
                await outbox.record(raw, "charge", "A", {"amount": 1}, run={"id": "r"})
                await outbox.decide(raw, "B", [Intent("charge", {"amount": 1})])

    asyncio.run(scenario())
    assert box.counts() == {"proposed": 3}


def test_a_state_of_a_later_release_can_be_read_and_repeated(box, api):
    effect = box.record()
    box.sql("ALTER TABLE oncebox.effect DROP CONSTRAINT state_is_consistent")
    box.sql("UPDATE oncebox.effect SET state = 'snoozed'")
    client = box.enter_context(Client(api.url, new_token(box, "agent", "viewer")))
    found = [
        box.get(effect),
        box.record(),
        client.get(effect.id),
        client.record("charge", "ORD-1", {"amount": 5}),
    ]
    assert [(each.state, each.ok) for each in found] == [("snoozed", True)] * 4
    assert "snoozed" in box.cli("show", effect.id).out
    assert box.record(key="other").state is oncebox.State.PROPOSED
