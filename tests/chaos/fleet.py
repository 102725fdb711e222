"""The campaign's servers and processes."""

import json
import os
import random
import re
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress

import psutil

from oncebox_core import publishing
from oncebox_core.catalog.loading import load_catalog
from oncebox_service import postgres
from oncebox_service.postgres import Cluster, free_port
from tests.chaos import catalog, sabotage
from tests.chaos.people import People, insist
from tests.chaos.provider import Mail, Provider
from tests.support.api import new_token
from tests.support.box import COMMAND, Box
from tests.support.paths import ROOT
from tests.support.processes import Process
from tests.support.proxies import Link
from tests.support.redis_server import RedisServer


def _lasting_port():
    """It is below those that the system lends to connections, so none takes it while its server is down."""
    return free_port(random.randrange(20_000, 30_000))


class Member:
    """A process that is started again whenever it is killed. It reaches PostgreSQL by its own link."""

    def __init__(self, fleet, name, command, **variables):
        self.name = name
        self.link = fleet.enter_context(Link(fleet.cluster.url))
        self.lives = []
        self._folder, self._command = fleet.folder, [*map(str, command)]
        self._variables = os.environ | {"ONCEBOX_DATABASE_URL": self.link.url} | variables
        self._busy = threading.Lock()
        fleet.links.append(self.link)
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
        """A tool's own exception is logged with its traceback inside one line, and is no crash."""
        crash = re.compile(r'^Traceback|"unexpected error"', re.MULTILINE)
        return any(crash.search(life.log) for life in self.lives)


class Agent(Member):
    def __init__(self, fleet, module, name, seed, events, gap):
        self.events, self._diary = events, fleet.folder / f"{name}.diary"
        self._diary.touch()
        command = [
            sys.executable,
            "-m",
            f"tests.chaos.{module}",
            name,
            seed,
            events,
            gap,
            self._diary,
        ]
        super().__init__(fleet, name, command, **fleet.for_callers)

    def acknowledged(self):
        return self._diary.read_text().split()

    def redeliver_after(self, keys, gap=None):
        """Its source delivers every later event again, as the runbook asks after a failover."""
        with self._busy:
            self.lives[-1].destroy()
            self._command[-3:-1] = str(self.events), str(gap or self._command[-2])
            self._diary.write_text("".join(f"{key}\n" for key in keys))
            self._start()


class Fleet(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.one_at_a_time = threading.Lock()
        self.agents, self.callers, self.relays, self.links = [], [], [], []
        # When the campaign itself did each of the things that may leave doubt to a person.
        self.upheavals = {"failover": [], "catalog": [], "accounts": []}

    def start(self, mode, seed, without):
        self._servers = ExitStack()
        self.callback(lambda: self._servers.close())
        first = Cluster(self.folder / "postgres", {"wal_keep_size": "256MB"})
        self.cluster = self._servers.enter_context(first)
        self.provider = self.enter_context(Provider(seed))
        postgres.migrate(self.cluster.url)
        self.links.append(self.enter_context(Link(self.cluster.url)))
        self.box = self.enter_context(Box(self.links[0].url, self.folder))
        self.box.sql(catalog.TABLES)
        self.apply(edition=0)
        self.people = People(self.box.outbox, self.provider)
        command = COMMAND
        if without:
            sabotage.weaken_the_database(self.box, without)
            command = [sys.executable, "-m", "tests.chaos.sabotage", without]
        variables = {"PROVIDER_URL": self.provider.url, "ONCEBOX_LOG_LEVEL": "warning"}
        tracker = [sys.executable, "-m", "tests.chaos.mcp_server", port := _lasting_port()]
        self.tracker = Member(self, "tracker", tracker, **variables)
        variables["TRACKER_URL"] = f"http://127.0.0.1:{port}/mcp"
        variables["SMTP_URL"] = f"smtp://127.0.0.1:{self.enter_context(Mail(self.provider)).port}"
        gateway = [*COMMAND, "gateway", "labels", "--port", port := _lasting_port()]
        self.gateway = Member(self, "gateway", gateway, **variables)
        self.for_callers = {
            "PROVIDER_URL": self.provider.url,
            "GATEWAY_URL": f"http://127.0.0.1:{port}/mcp",
            "GATEWAY_TOKEN": new_token(self.box, "agent"),
        }
        archiver = [sys.executable, "-m", "tests.chaos.archiver", self.folder / "archive"]
        self.archiver = Member(self, "archiver", archiver)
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

    def apply(self, edition):
        (path := self.folder / "catalog.yaml").write_text(json.dumps(catalog.make(edition)))
        insist(self.box.outbox.database.run, publishing.apply, load_catalog(path), "test")
        self.upheavals["catalog"].append(time.time())

    def move_to(self, cluster, servers):
        """`servers` is what closes the new cluster."""
        self.upheavals["failover"].append(time.time())
        for link in self.links:
            link.lead_to(cluster.url)
        former, self._servers, self.cluster = self._servers, servers, cluster
        former.close()

    @property
    def connected_dispatchers(self):
        """One that is cut off must live to hand in its old reports."""
        return [each for each in self.dispatchers if each.link.is_down_for < -2] or self.dispatchers

    @property
    def sources(self):
        return self.agents + self.callers

    @property
    def members(self):
        return [*self.dispatchers, *self.relays, *self.sources, self.gateway, self.archiver]
