"""What every contender gets alike: one durable PostgreSQL and one nginx."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import trustme

from oncebox.shared.database import Database, connect
from oncebox_core import publishing
from oncebox_core.catalog.loading import load_catalog
from oncebox_service import postgres
from oncebox_service.postgres import Cluster, free_port

ONCEBOX = [sys.executable, "-m", "oncebox_service"]
NGINX = """
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr;
worker_rlimit_nofile 8192;
events {{ worker_connections 4096; }}
http {{
    log_format ledger '$msec $request_time $http_idempotency_key';
    access_log {folder}/ledger ledger buffer=64k flush=50ms;
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    keepalive_requests 10000000; default_type application/json;
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        listen 127.0.0.1:{tls_port} ssl backlog=4096;
        ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;
        location /instant {{ return 200 '{{"id": "ch_1"}}'; }}
        location /broken {{ return 503; }}
        location /missing {{ return 404; }}
        # These end a minute later, and would then enter the ledger of another measurement.
        location /hanging {{ access_log off; echo_sleep 60; }}
        location /100ms {{ echo_sleep 0.1; echo '{{"id": "ch_1"}}'; }}
    }}
}}
"""


class Rig(ExitStack):
    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        settings = {"shared_buffers": "512MB", "max_wal_size": "8GB", "max_connections": "200"}
        self.cluster = self.enter_context(Cluster(self.folder / "postgres", settings))
        port, tls_port, authority = free_port(), free_port(), trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            self.folder / "server.pem"
        )
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        os.environ["SSL_CERT_FILE"] = str(self.folder / "ca.pem")
        config = self.folder / "nginx.conf"
        config.write_text(NGINX.format(folder=self.folder, port=port, tls_port=tls_port))
        self.enter_context(running(["nginx", "-e", "stderr", "-c", config]))
        self.provider_url = f"http://127.0.0.1:{port}"
        self.tls_url = f"https://127.0.0.1:{tls_port}"
        self._ledger = self.folder / "ledger"
        return self

    def database(self):
        return postgres.throwaway_database(self.cluster.url)

    def outbox(self, url, limits=(), connections=(), webhooks=(), **kinds):
        postgres.migrate(url)
        path = self.folder / "catalog.yaml"
        top = {"limits": dict(limits), "connections": dict(connections), "webhooks": dict(webhooks)}
        path.write_text(json.dumps(top | {"kinds": kinds}))
        database = Database(connect(url))
        database.run(publishing.apply, load_catalog(path), "benchmark")
        database.engine.dispose()

    def functions(self, url):
        postgres.migrate(url)
        path = self.folder / "functions.yaml"
        path.write_text("include: [benchmarks.tools]")
        subprocess.run(
            [*ONCEBOX, "apply", path, "--database-url", url], check=True, capture_output=True
        )

    def clear_ledger(self):
        time.sleep(0.2)
        os.truncate(self._ledger, 0)

    def ledger(self):
        """The provider's own record: when each request began and ended, and its key."""
        lines = (line.split() for line in self._ledger.read_text().splitlines())
        return [(float(end) - float(took), float(end), key) for end, took, key in lines]

    def await_requests(self, count, *workers):
        seen = 0
        with self._ledger.open("rb") as ledger:
            while seen < count:
                assert all(worker.poll() is None for worker in workers), "a worker has died"
                time.sleep(0.1)
                seen += ledger.read().count(b"\n")

    def database_cpu_seconds(self):
        pid = int((self.cluster.folder / "data" / "postmaster.pid").read_text().split()[0])
        server = psutil.Process(pid)
        seconds = sum(server.cpu_times()[:4])
        for backend in server.children():
            with suppress(psutil.NoSuchProcess):
                seconds += sum(backend.cpu_times()[:2])
        return seconds


@contextmanager
def running(command, *, quiet=False, **variables):
    silence = subprocess.DEVNULL
    process = subprocess.Popen(
        command, env=os.environ | variables, stdout=silence, stderr=silence if quiet else None
    )
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def sql(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def spread(values, digits=0):
    """The median, with the lowest and highest."""
    low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"
