"""/metrics, /healthz and /readyz, on a port of their own."""

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.registry import Collector

from oncebox._postgres.database import find_url
from oncebox.errors import OnceboxError
from oncebox_service.runtime.gauges import OutboxCollector
from oncebox_service.runtime.settings import Settings

_STUCK_SECONDS = 10


@contextmanager
def serve_probes(
    is_ready: Callable[[], bool], settings: Settings, counted: Collector
) -> Iterator[None]:
    """/healthz asks only whether the event loop turns. A restart would not mend the database."""
    if settings.metrics_port is None:
        yield
        return
    loop = asyncio.get_running_loop()
    metrics = CollectorRegistry()
    metrics.register(counted)
    metrics.register(OutboxCollector(find_url(settings.database_url)))

    def is_alive() -> bool:
        turned = threading.Event()
        loop.call_soon_threadsafe(turned.set)
        return turned.wait(_STUCK_SECONDS)

    class Handler(MetricsHandler):
        registry = metrics

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            probe = {"/healthz": is_alive, "/readyz": is_ready}.get(path)
            if path == "/metrics":
                super().do_GET()
            else:
                self.send_response(404 if probe is None else 200 if probe() else 503)
                self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET

        def handle_error(self, request: Any, client_address: Any) -> None:
            """A scraper that has hung up is not worth a traceback."""
            if not isinstance(sys.exception(), ConnectionError):
                super().handle_error(request, client_address)

    try:
        server = Server((settings.host, settings.metrics_port), Handler)
    except OSError as error:
        raise cannot_listen(settings.host, settings.metrics_port, "--metrics-port", error) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def cannot_listen(host: str, port: int, flag: str, error: OSError) -> OnceboxError:
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return OnceboxError(f"Cannot listen on {host}:{port}: {cause}. Choose another with {flag}.")
