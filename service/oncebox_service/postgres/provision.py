"""Get a database ready: migrate it, or make a throwaway one."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oncebox._postgres.database import connect
from oncebox._postgres.urls import parse_url, render_url
from oncebox.errors import OnceboxError
from oncebox_migrations import UnsuitableDatabase, upgrade
from oncebox_service.postgres.cluster import Cluster


def migrate(url: str, *, drain: bool = False) -> tuple[str | None, str | None]:
    """The schema's revision before and after."""
    engine = connect(url)
    try:
        return upgrade(engine, drain=drain)
    except UnsuitableDatabase as error:
        raise OnceboxError(str(error)) from None
    finally:
        engine.dispose()


@contextmanager
def throwaway_cluster() -> Iterator[Cluster]:
    settings = {"fsync": "off", "max_connections": "300"}
    with (
        tempfile.TemporaryDirectory(prefix="oncebox-") as folder,
        Cluster(Path(folder), settings) as cluster,
    ):
        yield cluster


@contextmanager
def throwaway_database(server_url: str, template_url: str | None = None) -> Iterator[str]:
    """The URL of a new database on that server, which is dropped afterwards."""
    name = f"oncebox_scratch_{secrets.token_hex(6)}"
    template = parse_url(template_url)["dbname"] if template_url else "template0"
    engine = connect(server_url).execution_options(isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name} TEMPLATE {template} ENCODING 'UTF8'")
    try:
        yield render_url(parse_url(server_url) | {"dbname": name})
    finally:
        with engine.connect() as connection:
            connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
        engine.dispose()
