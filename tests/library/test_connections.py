import asyncio
import os
import subprocess
import sys

import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import oncebox
from oncebox import AsyncOutbox, Intent, Outbox
from oncebox._postgres import nudge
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
    monkeypatch.setattr(nudge, "QUIET_SECONDS", 0)
    listener = box.connect(autocommit=True)
    listener.execute("LISTEN oncebox")
    with box.engine.connect() as connection:
        box.outbox.record(connection, "charge", "K", {"amount": 1})
        connection.commit()
        assert list(listener.notifies(timeout=0.2)) == []
    assert len(list(listener.notifies(timeout=30, stop_after=1))) == 1


def test_the_nudge_never_commits_an_abandoned_transaction(box, monkeypatch):
    monkeypatch.setattr(nudge, "QUIET_SECONDS", 0)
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
    assert "oncebox.try_record(" in caplog.text
