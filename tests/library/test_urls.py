"""Whatever libpq takes as a URL works everywhere."""

import pytest
from psycopg.conninfo import conninfo_to_dict

import oncebox
from oncebox.shared.database import parse_url, render_url
from oncebox_service.postgres import free_port
from tests.support.box import Box, run_cli
from tests.support.kinds import http_kind
from tests.support.waiting import until


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://",
        "postgres://ana@h1:5432,h2:5433/shop?target_session_attrs=read-write",
        "postgresql://ana:p%40ss%20w+rd@[::1]:5432,h2/my%20db?options=-c%20search_path%3Da",
        "postgresql://%2Fvar%2Frun%2Fpostgresql/shop",
        "postgresql:///shop?host=/tmp&port=5433&password=a+b",
        "postgresql://h:5432/shop?user=ana%40corp&sslmode=verify-full",
        "postgresql://[::1]:5432/db?user=a@b.com",
        "postgresql://h:5432/my@db",
        "postgresql://h/my@db?options=-c%20timezone%3DEtc/GMT+5",
        "host=h1,h2 port=5432 user=ana password='a b'",
    ],
)
def test_a_url_is_read_as_libpq_reads_it(url):
    assert parse_url(url) == conninfo_to_dict(url) == conninfo_to_dict(render_url(parse_url(url)))


@pytest.mark.parametrize(
    ("url", "parameters"),
    [
        ("postgresql+asyncpg://h/d?ssl=require", {"sslmode": "require"}),
        ("postgresql+psycopg2://u@srv:p w/?#%@h/d", {"user": "u@srv", "password": "p w/?#%"}),
        ("postgresql:///d?host=a:1&host=b:2", {"host": "a,b", "port": "1,2"}),
        ("postgresql://h/d?options=-c+a%3D1", {"options": "-c a=1"}),
        ("postgresql://h:5432/d?user=ana@corp", {"host": "h", "user": "ana@corp"}),
    ],
)
def test_so_are_sqlalchemys_forms(url, parameters):
    assert parameters.items() <= parse_url(url).items()


@pytest.mark.parametrize(
    "url",
    ["mysql://u:secret@h", "postgresql://u:s@secret@h", "postgresql://u:secret@h?no=1", "secret"],
)
def test_a_bad_one_is_refused_without_its_password(url):
    with pytest.raises(oncebox.InvalidInput, match="database URL") as refusal:
        oncebox.Outbox(url)
    assert "secret" not in str(refusal.value)


def test_the_library_commands_and_nudges_all_use_one(box, provider):
    role, given = box.new_role()[0], parse_url(box.url)
    box.sql(f"ALTER ROLE {role} SUPERUSER PASSWORD 'a b'")
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{given['port']}"
    url = f"postgresql+asyncpg://{role}:a b@{hosts}/{given['dbname']}?options=-c%20work_mem%3D5MB"
    with Box(url, box.folder) as other:
        other.apply(charge=http_kind(facts={"f": {"sql": "select 1", "database": "${FACTS}"}}))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FACTS", url)
            other.dispatch()
            assert other.settles(other.record()).state == "done"
        listening = "SELECT count(*) FROM pg_stat_activity WHERE usename = %s AND query ~ '^LISTEN'"
        until(lambda: box.value(listening, role))
        assert (other.value("SHOW work_mem"), run_cli("migrate", url=url).code) == ("5MB", 0)
