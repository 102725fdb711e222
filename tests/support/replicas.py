"""Copies of a cluster that can take its place."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from oncebox_service.postgres import Cluster, find_programs, free_port
from tests.support.box import with_url
from tests.support.proxies import Link
from tests.support.waiting import until


def ask(cluster, statement):
    with psycopg.connect(cluster.url, autocommit=True) as connection:
        return connection.execute(statement).fetchone()[0]


def _hand_over(data, cluster):
    owner = (cluster.folder / "data").stat()
    for path in (data, *data.rglob("*")):
        os.chown(path, owner.st_uid, owner.st_gid)


@contextmanager
def base_backup(cluster, **settings):
    """The cluster as it is now, not started. Started as it is, it looks like one that had crashed."""
    with (cluster.folder / "data/pg_hba.conf").open("a") as rules:
        rules.write("host replication all 127.0.0.1/32 scram-sha-256\n")
    ask(cluster, "SELECT pg_reload_conf()")
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "data")
        command = [find_programs() / "pg_basebackup", "-d", cluster.url, "-D", data]
        subprocess.run(
            [*command, "--checkpoint=fast", "--no-sync"], check=True, capture_output=True
        )
        for signal in ("standby.signal", "recovery.signal"):
            (data / signal).unlink(missing_ok=True)
        _hand_over(data, cluster)
        Path(name, "url").write_text(with_url(cluster.url, port=free_port()))
        yield Cluster(
            Path(name),
            {"fsync": "off", "max_connections": "300", "wal_keep_size": "256MB"} | settings,
        )


class Standby:
    """A streaming replica, which can be made to lag."""

    def __init__(self, stack, primary):
        self._primary, self._link = primary, stack.enter_context(Link(primary.url))
        self.cluster = stack.enter_context(base_backup(primary, primary_conninfo=self._link.url))
        (self.cluster.folder / "data/standby.signal").touch()
        stack.enter_context(self.cluster)

    def catch_up(self):
        written = ask(self._primary, "SELECT pg_current_wal_flush_lsn()")
        until(lambda: ask(self.cluster, f"SELECT pg_last_wal_replay_lsn() >= '{written}'"))

    def fall_behind(self):
        self.catch_up()
        self._link.cut(3600)

    def promote(self):
        assert ask(self.cluster, "SELECT pg_promote()")
        return self.cluster


class PointInTime:
    """A backup, and a moment after it to which it can be recovered from the primary's log."""

    def __init__(self, stack, primary):
        self._stack, self._primary = stack, primary
        recovery = {"restore_command": "cp archive/%f %p", "recovery_target_action": "promote"}
        self._copy = stack.enter_context(
            base_backup(primary, **recovery, recovery_target_name="then")
        )

    def mark(self):
        ask(self._primary, "SELECT pg_create_restore_point('then')")

    def recover(self):
        data = self._copy.folder / "data"
        shutil.copytree(self._primary.folder / "data/pg_wal", data / "archive")
        (data / "recovery.signal").touch()
        _hand_over(data, self._primary)
        self._stack.enter_context(self._copy)
        until(lambda: not ask(self._copy, "SELECT pg_is_in_recovery()"))
        return self._copy
