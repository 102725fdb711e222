"""One outbox database, and the ways in which tests drive it."""

import asyncio
import io
import json
import os
import secrets
import sys
import threading
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from unittest.mock import patch

import psycopg
from sqlalchemy import make_url

from oncebox import Outbox
from oncebox_core import publishing
from oncebox_core.catalog.loading import load_catalog
from oncebox_core.effects import history
from oncebox_dispatcher.dispatcher import Dispatcher
from oncebox_dispatcher.relay import Relay
from oncebox_service import cli
from tests.support.processes import Forked, Process
from tests.support.waiting import PATIENCE_SECONDS, until

COMMAND = [sys.executable, "-m", "oncebox_service"]


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def run_cli(*arguments, url=None):
    """The real entry point, in this process, which saves a second of imports."""
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8"), io.StringIO()
    code = 0
    with (
        patch.dict(os.environ, {"ONCEBOX_DATABASE_URL": url} if url else {}),
        patch.object(sys, "argv", ["oncebox", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            code = int(stop.code or 0)
    out.seek(0)
    return Ran(code, out.read(), err.getvalue())


def with_url(url, **changes):
    return make_url(url).set(**changes).render_as_string(hide_password=False)


class PartThread(threading.Thread):
    """Runs a dispatcher or a server in this process."""

    def __init__(self, part):
        super().__init__(daemon=True)
        self._loop = asyncio.new_event_loop()
        self._part = part
        self._error = None
        self.start()

    def run(self):
        try:
            self._loop.run_until_complete(self._part.run())
        except BaseException as error:
            self._error = error

    def stop(self):
        self._loop.call_soon_threadsafe(self._part.stop)
        self.finish()

    def finish(self):
        self.join(PATIENCE_SECONDS)
        assert not self.is_alive()
        if self._error:
            raise self._error


class Box(ExitStack):
    def __init__(self, url, folder):
        super().__init__()
        self.url = url
        self.folder = folder
        self.was_tampered_with = False
        self.outbox = Outbox(url)
        self.engine = self.outbox.engine
        self.callback(self.engine.dispose)

    def apply(self, namespace="", limits=(), plain=(), connections=(), webhooks=(), **kinds):
        path = self.folder / "catalog.yaml"
        top = {"namespace": namespace, "limits": dict(limits), "plain": list(plain)}
        top |= {"connections": connections} if connections else {}
        top |= {"webhooks": webhooks} if webhooks else {}
        path.write_text(json.dumps(top | {"kinds": kinds}))
        return self.outbox.database.run(
            publishing.apply, load_catalog(path), "test", may_loosen=True
        )

    def record(self, kind="charge", key="ORD-1", payload=None, **options):
        with self.engine.begin() as connection:
            payload = {"amount": 5} if payload is None else payload
            return self.outbox.record(connection, kind, key, payload, **options)

    def record_raw(self, kind, key, payload):
        """Through SQL, which does not validate the schema."""
        return self.value(
            "SELECT id FROM oncebox.record(%s, %s, %s::jsonb)", kind, key, json.dumps(payload)
        )

    def record_numbered(self, kind, count):
        self.sql(
            """SELECT count(*) FROM generate_series(1, %s) n,
               oncebox.record(%s, 'K-' || n, jsonb_build_object('n', n))""",
            count,
            kind,
        )

    def connect(self, url=None, **options):
        connection = psycopg.connect(url or self.url, **options)
        self.callback(connection.close)
        return connection

    def sql(self, statement, *params):
        with self.engine.begin() as connection:
            cursor = connection.connection.driver_connection.execute(statement, params or None)
            return cursor.fetchall() if cursor.description else None

    def value(self, statement, *params):
        return self.sql(statement, *params)[0][0]

    def rewrite_function(self, name, old, new):
        """Take a safeguard out of an SQL function, to show that a test would notice."""
        source = self.value("SELECT pg_get_functiondef(%s::regproc)", f"oncebox.{name}")
        assert old in source
        self.sql(source.replace(old, new))

    def new_role(self):
        """A login with no rights, and its URL."""
        name = f"agent_{secrets.token_hex(4)}"
        self.sql(f"CREATE ROLE {name} LOGIN PASSWORD 'agent-password'")
        return name, with_url(self.url, username=name, password="agent-password")

    def cli(self, *arguments):
        return run_cli(*arguments, url=self.url)

    @cached_property
    def _redis_url(self):
        """In Dramatiq mode, the first dispatcher brings a relay with it."""
        if url := os.environ.get("ONCEBOX_REDIS_URL"):
            self.callback(PartThread(Relay(self.url, url)).stop)
        return url

    def _dispatcher(self, **options):
        return Dispatcher(self.url, **{"redis_url": self._redis_url} | options)

    def dispatch(self, **options):
        """A dispatcher in this process, until the test ends."""
        thread = PartThread(self._dispatcher(**options))
        self.callback(thread.stop)
        return thread

    def drain(self, **options):
        PartThread(self._dispatcher(until_idle=True, **options)).finish()

    def spawn(self, *arguments, prefix=(), **variables):
        words, log = (
            [*map(str, arguments)],
            self.folder / f"{arguments[0]}-{secrets.token_hex(3)}.log",
        )
        options = {
            "env": os.environ | {"ONCEBOX_DATABASE_URL": self.url} | variables,
            "cwd": self.folder,
        }
        is_plain = not (
            prefix or "--processes" in words or "OTEL_EXPORTER_OTLP_ENDPOINT" in options["env"]
        )
        if words[0] in ("dispatch", "relay", "serve", "migrate", "gateway") and is_plain:
            process = Forked(words, log, **options)
        else:
            process = Process([*prefix, *COMMAND, *words], log, **options)
        self.callback(process.destroy)
        return process

    def spawn_dispatcher(self, *arguments, lease="2s", **options):
        redis = ["--redis-url", self._redis_url] if self._redis_url else []
        process = self.spawn("dispatch", "--lease", lease, *redis, *arguments, **options)
        return process.await_log("dispatcher started")

    def get(self, effect):
        return self.outbox.get(effect)

    def reaches(self, effect, state):
        def there():
            current = self.get(effect)
            return current if current.state == state else None

        return until(there, lambda: f"Not {state}: {self.get(effect)}")

    def settles(self, effect):
        return self.outbox.wait(effect, timeout=PATIENCE_SECONDS)

    def history(self, effect):
        return self.outbox.database.run(history.read, self.get(effect).id)

    def events(self, effect):
        return [entry.event for entry in self.history(effect)]

    def counts(self):
        return dict(self.sql("SELECT state, count(*) FROM oncebox.effect GROUP BY state"))

    def comes_to_rest(self):
        busy = {"proposed", "ready", "running"}
        until(lambda: not busy & self.counts().keys(), self.counts, patience=2 * PATIENCE_SECONDS)
        return self.counts()

    def make_due(self):
        self.sql("UPDATE oncebox.effect SET due_at = now() WHERE state <> 'running'")

    def legal_moves(self):
        return set(
            self.sql(
                """SELECT nullif(source, 'new'), event, target
                   FROM oncebox.transition, unnest(sources) source, unnest(targets) target"""
            )
        )

    def illegal_moves(self):
        """Moves in the history that the state machine lacks."""
        made = self.sql(
            """SELECT DISTINCT lag(state) OVER (PARTITION BY effect_id ORDER BY id), event, state
               FROM oncebox.history WHERE state IS NOT NULL"""
        )
        return set(made) - self.legal_moves()

    def everything_stored(self):
        tables = self.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'oncebox'")
        return str([self.sql(f"SELECT t::text FROM oncebox.{name} t") for (name,) in tables])
