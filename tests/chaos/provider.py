"""One provider for all HTTP kinds. Its ledger is what really happened."""

import asyncio
import json
import random
import time
from collections import Counter
from urllib.parse import unquote

from tests.chaos.catalog import MARGIN, WINDOW
from tests.support.http_provider import HttpProvider

REMEMBERS_FOR = WINDOW + MARGIN


class Provider(HttpProvider):
    def __init__(self, seed):
        super().__init__()
        self.ledger = []
        self.changed_requests = []
        self.happened = set()
        self.routes = {"/act": Provider._act, "/search": Provider._search}
        self._dice = random.Random(seed)
        self._keys = {}
        self._mood, self._mood_until = None, 0
        self._curses_left = Counter()
        self._cursed = {}

    def misbehave(self, mood, seconds):
        """It acts and then hangs or drops the reply, or it fails with 503 or throttles with 429."""
        self._mood, self._mood_until = mood, time.monotonic() + seconds

    def curse(self, how, count):
        """The next keyed calls take effect and lose their reply. Then their repeats are turned away:
        until the key is forgotten ("forget"), or once, with a 403 ("refuse").
        """
        self._curses_left[how] += count

    async def _search(self, request, writer):
        wanted = tuple(unquote(request.target.partition("=")[2]).split(":"))
        return await _reply(writer, 200, found=wanted in self.happened)

    async def _act(self, request, writer):
        self.requests.clear()  # The ledger has all that is needed.
        now, body, key = time.monotonic(), request.json, request.key
        mood = self._mood if now < self._mood_until else None
        if mood == "throttle":
            await asyncio.sleep(0.5)
        if mood in ("throttle", "fail"):
            return await _reply(writer, 429 if mood == "throttle" else 503)
        since, first_body, status = self._keys.get(key, (-REMEMBERS_FOR, None, None))
        if now - since < REMEMBERS_FOR:
            if first_body != request.body and status == 200:
                self.changed_requests.append(body)
            curse = self._cursed.get(key)
            if curse == "refuse":
                del self._cursed[key]
            return await _reply(writer, {"forget": 429, "refuse": 403}.get(curse, status))
        # A failed refund leaves its line, and a person's retry puts it at the back.
        status = 402 if body["kind"] != "refund" and self._dice.random() < 0.002 else 200
        if key:
            self._keys[key] = now, request.body, status
            self._cursed.pop(key, None)
        if status == 200:
            self.ledger.append(body | {"at": now})
            self.happened.add((body["kind"], body["key"]))
            if key and (curse := next(iter(+self._curses_left), None)):
                self._curses_left[curse] -= 1
                self._cursed[key], mood = curse, "drop"
        if mood == "hang":
            await asyncio.sleep(3)
        return mood != "drop" and await _reply(writer, status)


async def _reply(writer, status, **fields):
    content = json.dumps(fields).encode()
    writer.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(content), content))
    return True
