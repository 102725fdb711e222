import gc
import os
import sys
import types

import psycopg
import pytest
import trustme
from hypothesis import settings

from oncebox.guarding import kinds
from oncebox_dispatcher.telemetry import configure_logs
from oncebox_service import postgres
from tests.support.box import Box
from tests.support.http_provider import HttpProvider
from tests.support.kinds import purchase_kind
from tests.support.mail_server import MailServer
from tests.support.paths import EXAMPLES
from tests.support.redis_server import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
configure_logs("info")  # Or dispatchers in this process would write into a command's output.


def pytest_collection():
    """The libraries that tests import make many objects and no garbage, so collecting them is wasted."""
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.fixture(scope="session")
def few_authorities(tmp_path_factory):
    """Loading the usual authorities takes longer than many a test, and no test needs them."""
    path = tmp_path_factory.mktemp("tls") / "authorities.pem"
    trustme.CA().cert_pem.write_to_path(path)
    return str(path)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, few_authorities, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", few_authorities)
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Loading a catalog may add its folder.
    for name in [name for name in os.environ if name.startswith(("ONCEBOX_", "OTEL_"))]:
        if name != "ONCEBOX_POSTGRES_BIN":
            monkeypatch.delenv(name)
    kinds.alive.clear()  # An earlier test's guards may not have been collected yet.
    monkeypatch.setenv("ONCEBOX_STATE_DIR", str(tmp_path / ".state"))


@pytest.fixture(scope="session")
def server_url():
    with postgres.throwaway_cluster() as cluster:
        # SCRAM is slow by design, and the tests open thousands of connections.
        (cluster.folder / "data/pg_hba.conf").write_text("host all all 127.0.0.1/32 md5\n")
        with psycopg.connect(cluster.url, options="-c password_encryption=md5") as connection:
            connection.execute(f"ALTER ROLE postgres PASSWORD '{connection.info.password}'")
            connection.execute("SELECT pg_reload_conf()")
        yield cluster.url


@pytest.fixture(scope="session")
def template_url(server_url):
    with postgres.throwaway_database(server_url) as url:
        postgres.migrate(url)
        yield url


@pytest.fixture
def empty_url(server_url):
    with postgres.throwaway_database(server_url) as url:
        yield url


@pytest.fixture
def box(server_url, template_url, tmp_path):
    with postgres.throwaway_database(server_url, template_url) as url, Box(url, tmp_path) as box:
        yield box
        assert box.was_tampered_with or box.illegal_moves() == set()


@pytest.fixture
def own_cluster():
    """For tests that crash or reconfigure the server."""
    with postgres.throwaway_cluster() as cluster:
        postgres.migrate(cluster.url)
        yield cluster


@pytest.fixture
def provider(monkeypatch):
    with HttpProvider() as provider:
        monkeypatch.setenv("PROVIDER_URL", provider.url)
        yield provider


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def sdk(monkeypatch):
    """A module for `python: sdk:NAME`. A test gives it its functions."""
    monkeypatch.setitem(sys.modules, "sdk", module := types.SimpleNamespace())
    return module


@pytest.fixture
def api(box):
    from tests.support.api import Api

    return Api(box)


@pytest.fixture
def shop(box, provider):
    """A purchase order under 10,000 from an active supplier is allowed. Others are reviewed."""
    box.sql(
        """CREATE TABLE suppliers (id text, active boolean, price numeric);
           INSERT INTO suppliers VALUES ('SUP-42', true, 38)"""
    )
    box.apply(order=purchase_kind())
    return box


@pytest.fixture
def mail(box, provider, monkeypatch):
    """The order-triage example's catalog, with its providers."""
    assert box.cli("apply", EXAMPLES / "order_triage/oncebox.yaml").code == 0
    with MailServer() as server:
        monkeypatch.setenv("SMTP_URL", f"smtp://127.0.0.1:{server.port}")
        monkeypatch.setenv("GATEWAY_URL", provider.url)
        monkeypatch.setenv("GATEWAY_TOKEN", "gateway-token")
        monkeypatch.setenv("ONCEBOX_DATABASE_URL", box.url)
        yield server


@pytest.fixture(params=["postgres", "dramatiq"])
def mode(request, clean_environment, monkeypatch):
    """Runs a test in both dispatch modes. With Redis, a box starts a relay beside its dispatcher."""
    return _enter_mode(request, monkeypatch)


@pytest.fixture(params=["postgres", pytest.param("dramatiq", marks=pytest.mark.thorough)])
def mode_if_thorough(request, clean_environment, monkeypatch):
    """The modes differ only in how work is found, so most tests of a call need Redis only now and then."""
    return _enter_mode(request, monkeypatch)


def _enter_mode(request, monkeypatch):
    if request.param == "dramatiq":
        monkeypatch.setenv("ONCEBOX_REDIS_URL", request.getfixturevalue("redis_server").url)
    return request.param


@pytest.fixture
def tracker(box):
    from tests.support.mcp import Tracker

    return Tracker(box)
