import signal
from contextlib import ExitStack, suppress

import psycopg
import pytest

from oncebox.shared.database import DATABASE_ERRORS
from oncebox_service import postgres
from tests.support.box import Box, with_url
from tests.support.dumps import dump
from tests.support.proxies import Link, pgbouncer
from tests.support.replicas import PointInTime, Standby, base_backup
from tests.support.waiting import until


class Site(ExitStack):
    """An outbox whose owner is no superuser, at an address that can be led to another server.

    Each way of going back notes the moment to go back to, and returns what then does it.
    """

    def open(self, folder, *, is_pooled=False):
        self.cluster = self.enter_context(postgres.throwaway_cluster())
        with psycopg.connect(self.cluster.url, autocommit=True) as admin:
            admin.execute("CREATE ROLE owner LOGIN PASSWORD 'owner-password'")
            admin.execute("CREATE DATABASE shop OWNER owner")
        self._direct = with_url(
            self.cluster.url, username="owner", password="owner-password", database="shop"
        )
        postgres.migrate(self._direct)
        self.link = self.enter_context(Link(self._direct))
        self.replicas = self.enter_context(ExitStack())
        url = self.enter_context(pgbouncer(self.link.url)) if is_pooled else self.link.url
        self.box = self.enter_context(Box(url, folder))
        return self.box

    def switch(self, successor, how=signal.SIGQUIT):
        self.cluster.stop(how)
        self.cluster = successor()
        self.link.lead_to(self.cluster.url)
        until(self._answers)

    def _answers(self):
        with suppress(*DATABASE_ERRORS):
            return self.box.value("SELECT true")

    def standby(self):
        standby = Standby(self.replicas, self.cluster)
        standby.fall_behind()
        return lambda: self.switch(standby.promote)

    def point_in_time(self):
        backup = PointInTime(self.replicas, self.cluster)
        backup.mark()
        return lambda: self.switch(backup.recover, signal.SIGINT)

    def snapshot(self):
        copy = self.replicas.enter_context(base_backup(self.cluster))
        return lambda: self.switch(lambda: self.replicas.enter_context(copy))

    def dump(self):
        saved = dump(self._direct)

        def restore():
            self.link.cut(3600)
            with psycopg.connect(self._direct) as connection:
                connection.execute(f"DROP SCHEMA oncebox CASCADE; {saved}")
            self.link.mend()
            until(self._answers)

        return restore


@pytest.fixture
def site():
    with Site() as site:
        yield site
        assert site.box.illegal_moves() == set()
