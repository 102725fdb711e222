import gc
import os

import pytest
from hypothesis import settings

from oncebox_dispatcher.logs import configure_logs
from oncebox_service import provision
from tests.support.box import Box
from tests.support.http_provider import HttpProvider
from tests.support.redis_server import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
configure_logs("info")  # Or dispatchers in this process would write into a command's output.


def pytest_collection_finish():
    """The libraries that tests import make every full collection slow."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("ONCEBOX_", "OTEL_"))]:
        if name != "ONCEBOX_POSTGRES_BIN":
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def server_url():
    with provision.throwaway_cluster() as cluster:
        yield cluster.url


@pytest.fixture(scope="session")
def template_url(server_url):
    with provision.throwaway_database(server_url) as url:
        provision.migrate(url)
        yield url


@pytest.fixture
def empty_url(server_url):
    with provision.throwaway_database(server_url) as url:
        yield url


@pytest.fixture
def box(server_url, template_url, tmp_path):
    with provision.throwaway_database(server_url, template_url) as url, Box(url, tmp_path) as box:
        yield box


@pytest.fixture
def own_cluster():
    """For tests that crash or reconfigure the server."""
    with provision.throwaway_cluster() as cluster:
        provision.migrate(cluster.url)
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
def api(box):
    from tests.support.api import Api

    return Api(box)
