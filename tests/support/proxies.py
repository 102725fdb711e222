"""What can stand between a client and its server."""

import os
import selectors
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from oncebox_service.postgres import free_port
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
server_login_retry = 1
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


class Link:
    """A way to the database, at `url`, that can be cut, freeze or lose an answer."""

    def __init__(self, url):
        self.dropped = 0
        self._marker, self._ack = None, b""
        self._down_until = 0
        self.is_frozen = False
        self._clients = set()
        self._target = ("127.0.0.1", make_url(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = with_url(url, port=self._listener.getsockname()[1])

    def drop_ack(self, marker, ack=b"COMMIT"):
        """The next client to send `marker` is cut off in place of the answer `ack`."""
        self._marker, self._ack = marker, ack
        return self

    def lead_to(self, url):
        """As a managed database's address does in a failover."""
        self._target = ("127.0.0.1", make_url(url).port)
        self.cut()

    def cut(self, seconds=0):
        self._down_until = max(self._down_until, time.monotonic() + seconds)
        for client in self._clients.copy():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._down_until = 0

    @property
    def is_down_for(self):
        return self._down_until - time.monotonic()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._carry, args=self._listener.accept()[:1], daemon=True
                ).start()

    def _carry(self, client):
        self._clients.add(client)
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._pump(client, server)
        self._clients.discard(client)

    def _pump(self, client, server):
        is_marked = False
        with selectors.DefaultSelector() as selector:
            selector.register(client, selectors.EVENT_READ, server)
            selector.register(server, selectors.EVENT_READ, client)
            while self.is_down_for <= 0:
                for ready, _ in selector.select():
                    if not (data := ready.fileobj.recv(1 << 20)):
                        return
                    if self.is_frozen:  # Its sockets stay open, and nothing gets through.
                        continue
                    if ready.fileobj is client:
                        is_marked = is_marked or bool(self._marker and self._marker in data)
                    elif is_marked and self._marker and self._ack in data:
                        self._marker = None
                        self.dropped += 1
                        return
                    ready.data.sendall(data)
