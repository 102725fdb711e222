"""What can stand between a client and its server."""

import os
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from oncebox_service.cluster import free_port
from tests.support.box import with_url
from tests.support.waiting import until


@contextmanager
def pgbouncer(url):
    """The URL of the same database through PgBouncer in transaction mode."""
    target, port = make_url(url), free_port()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "pgbouncer.ini")
        config.write_text(
            f"""[databases]
* = host=127.0.0.1 port={target.port} user={target.username} password={target.password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
"""
        )
        as_user = ["-u", "nobody"] if os.geteuid() == 0 else []
        process = subprocess.Popen(["pgbouncer", "-q", *as_user, config])
        pooled = with_url(url, port=port)

        def answers():
            with suppress(psycopg.OperationalError), psycopg.connect(pooled):
                return True

        try:
            until(answers)
            yield pooled
        finally:
            process.kill()
            process.wait()


class AckDropper:
    """Once a client has sent `marker`, cuts its connection in place of the answer `ack`. Only once."""

    def __init__(self, url, marker, ack=b"COMMIT"):
        self._ack = ack
        self.dropped = False
        self._marker = marker
        self._target = ("127.0.0.1", make_url(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = with_url(url, port=self._listener.getsockname()[1])

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                marked = threading.Event()
                for ends in ((client, server, marked, True), (server, client, marked, False)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, marked, to_server):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if to_server and self._marker in data:
                    marked.set()
                if not to_server and marked.is_set() and self._ack in data and not self.dropped:
                    self.dropped = True
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
