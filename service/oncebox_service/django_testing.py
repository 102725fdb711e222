"""Give Django's test databases an outbox, and a fresh one whenever Django empties them."""

from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models.signals import post_migrate
from django.test.runner import DiscoverRunner

from oncebox.errors import OnceboxError
from oncebox.shared.database import render_url
from oncebox_service import postgres
from oncebox_service.testing import ThrowawayOutbox

_PARAMETERS = {
    "NAME": "dbname",
    "USER": "user",
    "PASSWORD": "password",
    "HOST": "host",
    "PORT": "port",
}


class Runner(DiscoverRunner):  # type: ignore[misc]
    """Name this as `TEST_RUNNER`."""

    def setup_databases(self, **options: Any) -> Any:
        keep_outbox_fresh()
        return super().setup_databases(**options)


def keep_outbox_fresh() -> None:
    """Django sends `post_migrate` when it has made a test database, and after each flush."""
    post_migrate.connect(_reset, dispatch_uid=__name__)


def database_url(alias: str = DEFAULT_DB_ALIAS) -> str:
    """The URL of the database that Django is using now, which is the test database in a test."""
    given = connections[alias].settings_dict
    return render_url({ours: str(given[name]) for name, ours in _PARAMETERS.items() if given[name]})


def _reset(app_config: Any, using: str, **_: Any) -> None:
    # The signal comes once for each app that has models, and once is enough.
    first = next(app for app in app_config.apps.get_app_configs() if app.models_module)
    if app_config is not first or using != getattr(settings, "ONCEBOX_DATABASE", DEFAULT_DB_ALIAS):
        return
    given = connections[using].settings_dict
    if not (given["NAME"].startswith("test_") or given["NAME"] == given["TEST"]["NAME"]):
        raise OnceboxError(f"{given['NAME']} is no test database, so its outbox is left as it is.")
    with connections[using].cursor() as cursor:
        cursor.execute("DROP SCHEMA IF EXISTS oncebox CASCADE")
    postgres.migrate(url := database_url(using))
    ThrowawayOutbox(
        url, Path(getattr(settings, "ONCEBOX_CATALOG", "oncebox.yaml"))
    ).engine.dispose()
