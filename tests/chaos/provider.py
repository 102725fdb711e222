"""One provider for all kinds, by HTTP and by mail. Its ledger is what really happened."""

import asyncio
import email
import json
import random
import threading
import time
from collections import Counter, deque
from urllib.parse import unquote

from tests.chaos.catalog import MARGIN, WINDOW
from tests.chaos.checker import REFUSED_ABOVE
from tests.support.http_provider import HttpProvider
from tests.support.mail_server import MailServer

REMEMBERS_FOR = WINDOW + MARGIN
# Only these are declined by chance. A failed refund would leave its line, and lose its place.
DECLINED = ("charge", "receipt", "points", "profile", "purchase", "text", "coupon", "payout")


class Provider(HttpProvider):
    def __init__(self, seed):
        super().__init__()
        self.ledger = []
        self.changed_requests = []
        self.refused = set()
        self.amounts = {}
        self.happened = {}  # When each effect ended, or will. Only a payout takes time.
        self.to_report = deque()
        self.routes = {"/act": Provider._act, "/search": Provider._search}
        self._dice = random.Random(seed)
        self._keys = {}
        self._mood, self._mood_until = None, 0
        self._curses_left = Counter()
        self._cursed = {}
        self._to_hang = {}

    def misbehave(self, mood, seconds):
        """It acts and then hangs or drops the reply, or it fails with 503 or throttles with 429."""
        self._mood, self._mood_until = mood, time.monotonic() + seconds

    def hang_next(self, kinds):
        """The next call of one of these kinds acts and hangs. Returns what is set at that moment."""
        return self._to_hang.setdefault(kinds, threading.Event())

    @property
    def mood(self):
        return self._mood if time.monotonic() < self._mood_until else None

    def enter(self, body, token=None):
        self.ledger.append(body | {"at": (now := time.monotonic()), "token": token})
        self.happened[body["kind"], body["key"]] = now
        self.amounts[body["kind"], body["key"]] = body["amount"]

    def curse(self, how, count):
        """The next keyed calls take effect and lose their reply. Then their repeats are turned away:
        until the key is forgotten ("forget"), or once, with a 403 ("refuse").
        """
        self._curses_left[how] += count

    async def _search(self, request, writer):
        wanted = tuple(unquote(request.target.partition("=")[2]).split(":"))
        ends = self.happened.get(wanted)
        return await _reply(writer, 200, hits=[{"ended": ends < time.monotonic()}] if ends else [])

    async def _act(self, request, writer):
        self.requests.clear()  # The ledger has all that is needed.
        now, body, key = time.monotonic(), request.json, request.key
        key = key and (request.headers.get("x-account"), key)  # Each account has its own keys.
        mood = self.mood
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
                self.refused.add((body["kind"], body["key"]))
            return await _reply(writer, {"forget": 429, "refuse": 403}.get(curse, status))
        is_declined = body["kind"] in DECLINED and self._dice.random() < 0.002
        status = 402 if is_declined or body["amount"] > REFUSED_ABOVE else 200
        if key:
            self._keys[key] = now, request.body, status
            self._cursed.pop(key, None)
        if status != 200:
            self.refused.add((body["kind"], body["key"]))
        else:
            self.enter(body, request.headers.get("x-token"))
            for kinds in [each for each in list(self._to_hang) if body["kind"] in each]:
                self._to_hang.pop(kinds).set()
                mood = "hang"
            if body["kind"] == "payout":
                status = 202
                self._pay_out_later(body["key"], is_slow=mood is not None)
            if key and (curse := next(iter(+self._curses_left), None)):
                self._curses_left[curse] -= 1
                self._cursed[key], mood = curse, "drop"
        if mood == "hang":
            await asyncio.sleep(3)
        return mood != "drop" and await _reply(writer, status, id=body["key"])

    def _pay_out_later(self, key, *, is_slow):
        """A slow one is pending for longer than a lookup's absence takes to count. Some are never reported."""
        self.happened["payout", key] += MARGIN + 4 if is_slow else self._dice.choice([0, 2])
        if not is_slow and self._dice.random() < 0.9:
            self.to_report.append(key)


class Mail(MailServer):
    """It has the provider's moods, and writes to its ledger."""

    def __init__(self, provider):
        super().__init__()
        self._provider = provider

    async def handle_DATA(self, server, session, envelope):
        self.greetings.clear()
        if (mood := self._provider.mood) in ("throttle", "fail"):
            return "451 Try again"
        amount = int(email.message_from_bytes(envelope.original_content)["Subject"])
        key = envelope.rcpt_tos[0].partition("@")[0]
        self._provider.enter({"kind": "letter", "key": key, "amount": amount})
        if mood == "drop":
            server.transport.abort()
        await asyncio.sleep(3 * (mood == "hang"))
        return "250 Queued"


async def _reply(writer, status, **fields):
    content = json.dumps(fields).encode()
    writer.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(content), content))
    return True
