"""The `outbox` fixture, for testing code that records effects.

pytest loads this wherever Oncebox is installed, so the heavy imports wait until a test asks.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from oncebox_service import needing_extra

if TYPE_CHECKING:
    from oncebox_service.testing import ThrowawayOutbox

_USUAL_CATALOG = "oncebox.yaml"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "oncebox_catalog",
        "The catalog or Python file for the outbox fixture.",
        default=_USUAL_CATALOG,
    )


@pytest.fixture
def oncebox_catalog(pytestconfig: pytest.Config) -> Path | None:
    """The catalog that `outbox` starts with. Override this fixture to use another. Guards need none."""
    path = pytestconfig.rootpath / (name := str(pytestconfig.getini("oncebox_catalog")))
    return None if name == _USUAL_CATALOG and not path.exists() else path


@pytest.fixture(scope="session")
def oncebox_template() -> Iterator[tuple[str, str]]:
    """A server, and a migrated database on it to copy. ONCEBOX_TEST_SERVER_URL names your own."""
    with needing_extra("The outbox fixture", "dispatch"):
        from oncebox_service import postgres

    with ExitStack() as stack:
        server = os.environ.get("ONCEBOX_TEST_SERVER_URL")
        server = server or stack.enter_context(postgres.throwaway_cluster()).url
        template = stack.enter_context(postgres.throwaway_database(server))
        postgres.migrate(template)
        yield server, template


@pytest.fixture
def outbox(
    oncebox_template: tuple[str, str], oncebox_catalog: Path | None, monkeypatch: pytest.MonkeyPatch
) -> Iterator["ThrowawayOutbox"]:
    """An empty outbox in a database of its own. `oncebox.Outbox()` finds it too."""
    from oncebox_service import postgres
    from oncebox_service.testing import ThrowawayOutbox

    with postgres.throwaway_database(*oncebox_template) as url:
        monkeypatch.setenv("ONCEBOX_DATABASE_URL", url)
        outbox = ThrowawayOutbox(url, oncebox_catalog)
        yield outbox
        outbox.engine.dispose()
