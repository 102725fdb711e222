"""Kill a gateway, a dispatcher or the server in mid-call. Set MCP_KILLS for a longer run."""

import os
import re
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.api import new_token
from tests.support.mcp import CREATE, calls, create_kind, over_http
from tests.support.waiting import until

KILLS = int(os.environ.get("MCP_KILLS", 6))
SEARCH = {"server": "tracker", "tool": "search", "arguments": {"title": "{{ payload.title }}"}}


@pytest.mark.timeout(240 + 10 * KILLS)
def test_nothing_is_written_twice_and_nothing_is_lost_in_silence(box, tracker):
    lookup = {"mcp": SEARCH, "found": "size(answer.hits) > 0", "absent_after": "3s"}
    tracker.apply(create=create_kind(lookup=lookup))
    token, hold, writing = (
        new_token(box, "agent"),
        tracker.folder / "hold",
        tracker.folder / "writing",
    )
    starts = {
        "gateway": lambda: box.spawn("gateway", "tracker", "--port", 0, "--wait", 1).await_log(
            "serving"
        ),
        "dispatcher": lambda: box.spawn_dispatcher(lease="1s"),
    }
    running = {name: start() for name, start in starts.items()}

    def call(title):
        url = re.search(r'"url": "(.*?)"', running["gateway"].log)[1]
        with suppress(ExceptionGroup):
            return calls(over_http(f"{url}/mcp?key={title}", token), (CREATE, {"title": title}))[0]

    with ThreadPoolExecutor(2) as host:
        for number in range(KILLS):
            victim = ["gateway", "dispatcher", "server"][number % 3]
            titles = [f"{number}-a", f"{number}-b"]
            writing.unlink(missing_ok=True)
            hold.touch()
            first_tries = host.map(call, titles)
            pid = int(until(lambda: writing.exists() and writing.read_text()))
            os.kill(pid if victim == "server" else running[victim].pid, signal.SIGKILL)
            hold.unlink()
            if victim != "server":
                running[victim].wait()
                running[victim] = starts[victim]()
            list(first_tries)
            assert all(host.map(call, titles))
            until(lambda: box.counts().keys() == {"done"}, box.counts)
    assert Counter(tracker.titles()) == {f"{n}-{each}": 1 for n in range(KILLS) for each in "ab"}
