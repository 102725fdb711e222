import subprocess
from contextlib import suppress

import redis

from oncebox_service.postgres import free_port
from tests.support.waiting import until


class RedisServer:
    """It keeps nothing on disk, so it restarts empty."""

    PASSWORD = "redis-password-1"

    def __init__(self):
        self.port = free_port()
        self.url = f"redis://:{self.PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def __enter__(self):
        options = ["--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        self.process = subprocess.Popen(
            ["redis-server", *options, "--requirepass", self.PASSWORD], stdout=subprocess.DEVNULL
        )
        until(self._answers)
        return self

    def __exit__(self, *_):
        self.kill()

    start = __enter__

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None
        with suppress(redis.ConnectionError):
            return self.client.ping()
