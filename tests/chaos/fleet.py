"""The campaign's servers and processes."""

import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress

import psutil

from oncebox_service.postgres import provision
from oncebox_service.postgres.cluster import Cluster
from tests.chaos import catalog
from tests.chaos.provider import Provider
from tests.support.box import COMMAND, Box
from tests.support.paths import ROOT
from tests.support.processes import Process
from tests.support.proxies import Link
from tests.support.redis_server import RedisServer


class Member:
    """A process that is started again whenever it is killed. It reaches PostgreSQL by its own link."""

    def __init__(self, fleet, name, command, **variables):
        self.name = name
        self.link = fleet.enter_context(Link(fleet.cluster.url))
        self.lives = []
        self._folder, self._command = fleet.folder, [*map(str, command)]
        self._variables = os.environ | {"ONCEBOX_DATABASE_URL": self.link.url} | variables
        self._busy = threading.Lock()
        self._start()
        fleet.callback(lambda: self.lives[-1].destroy())

    def _start(self):
        log = self._folder / f"{self.name}-{len(self.lives)}.log"
        self.lives.append(Process(self._command, log, env=self._variables, cwd=ROOT))

    def kill_one(self, dice):
        """In a pool, that is often a worker alone, which its supervisor must replace."""
        with self._busy, suppress(psutil.NoSuchProcess):
            children = psutil.Process(self.lives[-1].pid).children()
            workers = [each for each in children if "spawn_main" in " ".join(each.cmdline())]
            if workers and dice.random() < 0.7:
                dice.choice(workers).kill()
            else:
                self.lives[-1].destroy()
                self._start()

    def freeze(self, seconds):
        with self._busy:
            os.killpg(self.lives[-1].pid, signal.SIGSTOP)
            time.sleep(seconds)
            os.killpg(self.lives[-1].pid, signal.SIGCONT)
            time.sleep(1)  # So that two freezes never add up to one.

    def open_sockets(self, port):
        with suppress(psutil.NoSuchProcess):
            leader = psutil.Process(self.lives[-1].pid)
            sockets = [each for p in (leader, *leader.children()) for each in p.net_connections()]
            return sum(each.raddr[1:] == (port,) for each in sockets)
        return 0

    def has_crashed(self):
        return any("Traceback" in life.log for life in self.lives)


class Fleet(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.one_at_a_time = threading.Lock()
        self.agents, self.relays = [], []

    def start(self, mode, seed, without):
        self.cluster = self.enter_context(Cluster(self.folder / "postgres"))
        self.provider = self.enter_context(Provider(seed))
        provision.migrate(self.cluster.url)
        self.box = self.enter_context(Box(self.cluster.url, self.folder))
        self.box.sql(catalog.TABLES)
        self.apply(edition=0)
        command = [sys.executable, "-m", "tests.chaos.sabotage", without] if without else COMMAND
        variables = {"PROVIDER_URL": self.provider.url, "ONCEBOX_LOG_LEVEL": "warning"}
        sizes = [1, 1, 1]
        if mode == "dramatiq":
            self.redis = self.enter_context(RedisServer())
            variables["ONCEBOX_REDIS_URL"] = self.redis.url
            self.relays = [
                Member(self, f"relay{n}", [*COMMAND, "relay"], **variables) for n in range(2)
            ]
            sizes = sizes if without else [1, 2]
        dispatch = [*command, "dispatch", "--lease", f"{catalog.LEASE}s", "--processes"]
        self.dispatchers = [
            Member(self, f"dispatcher{n}", [*dispatch, size], **variables)
            for n, size in enumerate(sizes)
        ]

    def add_agent(self, *arguments):
        command = [sys.executable, "-m", "tests.chaos.agent", *arguments]
        self.agents.append(Member(self, arguments[0], command))

    def apply(self, edition):
        self.box.apply(**catalog.kinds(edition))

    @property
    def connected_dispatchers(self):
        """One that is cut off must live to hand in its old reports."""
        return [each for each in self.dispatchers if each.link.is_down_for < -2] or self.dispatchers

    @property
    def members(self):
        return [*self.dispatchers, *self.relays, *self.agents]
