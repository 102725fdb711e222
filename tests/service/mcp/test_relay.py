"""A transparent gateway under faults, policies and many callers. Writes are counted at the server."""

import asyncio
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from functools import partial

import psutil
import pytest
from mcp import MCPError, types

from oncebox_service.mcp import Fixed, writes
from oncebox_service.mcp.relay import Relay, Request, to_command
from tests.support.api import new_token
from tests.support.mcp import (
    CREATE,
    agent_of,
    calls,
    create_kind,
    over_http,
    said,
    start_gateway,
    stdio_command,
)
from tests.support.paths import ROOT
from tests.support.proxies import Link
from tests.support.waiting import until

KILLS = int(os.environ.get("MCP_KILLS", 3))
REVIEW = [
    {"name": "blocked", "when": "caller == 'mallory'", "then": "deny"},
    {
        "name": "big",
        "when": "tool.annotations.destructiveHint && payload.title.startsWith('big')",
        "then": "review",
    },
    {"name": "rest", "then": "allow"},
]
ALL = {"offer": "all", "reads": []}
WORKSHOP = [sys.executable, "-PW", "ignore", str(ROOT / "tests/support/mcp_workshop.py")]


class Host:
    """Speaks the protocol by hand, so that it can give up, cancel and die at a chosen moment."""

    def __init__(self, box, *flags, url=None, **variables):
        command = stdio_command("--database-url", url or box.url, *flags)
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | variables
        )
        box.callback(self.process.wait)
        box.callback(self.process.kill)
        self._ids, self.answers = itertools.count(1), {}
        self.reading = threading.Lock()  # Whoever holds this keeps the host from reading on.
        threading.Thread(target=self._read, daemon=True).start()
        hello = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "t", "version": "1"},
        }
        self.answer(self.ask("initialize", **hello))
        self.tell("notifications/initialized")

    def _read(self):
        for message in map(json.loads, self.process.stdout):
            with self.reading:
                self.answers[message.get("id")] = message.get("result") or message

    def _send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def tell(self, method, **params):
        self._send(method=method, params=params)

    def ask(self, method, **params):
        self._send(id=(number := next(self._ids)), method=method, params=params)
        return number

    def begin(self, title, **more):
        return self.ask("tools/call", name=CREATE, arguments={"title": title, **more})

    def answer(self, number):
        return until(lambda: self.answers.get(number))

    def text(self, number):
        return " ".join(each["text"] for each in self.answer(number)["content"])

    def create(self, title, **more):
        return self.text(self.begin(title, **more))

    def cancel(self, number, reason="Request timed out"):
        self.tell("notifications/cancelled", requestId=number, reason=reason)

    def close(self):
        self.process.stdin.close()
        return self.process.wait()


@pytest.fixture
def host(box, tracker):
    return lambda *flags, **options: Host(box, *flags, "--", *tracker.command, **options)


def begin_held(host, tracker, title):
    """Returns once the server has written, and has not answered."""
    (tracker.folder / "writing").unlink(missing_ok=True)
    (tracker.folder / "hold").touch()
    number = host.begin(title)
    return number, int(
        until(lambda: (path := tracker.folder / "writing").exists() and path.read_text())
    )


def let_go(tracker):
    (tracker.folder / "hold").unlink()


@pytest.mark.parametrize("flags", [(), ("--key", "M-1")])
def test_only_a_call_whose_answer_did_not_arrive_is_a_repeat(box, tracker, host, flags):
    desk = host(*flags)
    assert [desk.create("a"), desk.create("a")] == ["Opened #1.", "Opened #2."]
    number, _ = begin_held(desk, tracker, "b")
    desk.cancel(number)
    retry = desk.begin("b")
    let_go(tracker)
    assert (desk.text(retry)[:10], number in desk.answers, desk.create("b")) == (
        "Opened #3.",
        False,
        "Opened #4.",
    )

    # The answer and the cancellation cross.
    desk.answer(number := desk.begin("c"))
    desk.cancel(number)
    assert desk.create("c")[:10] == "Opened #5."
    assert tracker.titles() == [*"aabbc"]
    assert (
        flags
        or box.cli("report", "--json", "--server", "tracker").json["duplicates"]["absorbed"] == 2
    )


def test_requests_keep_their_order_and_only_the_server_validates(box, tracker, host):
    desk = host()
    numbers = [desk.begin(str(n), extra={"id": "no-uuid", "n": 10**30}) for n in range(20)]
    found = desk.ask("tools/call", name="search", arguments={"title": "19"})
    assert [desk.text(each) for each in numbers] == [f"Opened #{n}." for n in range(1, 21)]
    assert (desk.text(found), box.counts()) == ("[20]", {"done": 20})
    assert desk.answer(desk.begin("x", how="-32601"))["error"] == {"code": -32601, "message": "No."}
    assert [desk.create("y", how="refuse") for _ in range(2)] == ["The title is taken."] * 2
    assert (desk.close(), box.counts(), tracker.processes()) == (0, {"done": 20, "errored": 3}, [])


def test_a_new_session_gets_the_outcome_and_an_old_one_is_told_of_once(box, tracker, host):
    first = host(TERM_SESSION_ID="1", CLAUDE_CODE_SSE_PORT="1")
    begin_held(first, tracker, "a")
    first.process.stdin.close()
    # Another gateway starts meanwhile. Its server has the same name and command, and another target.
    staging = host(TARGET="staging")
    let_go(tracker)
    first.process.wait()
    desk = host(TERM_SESSION_ID="2")
    assert staging.create("a") == "Opened #2."
    assert (first.process.wait(), desk.create("a")[:10]) == (0, "Opened #1.")

    for title, what_comes_between in (
        ("b", lambda: desk.create("other")),
        (
            "c",
            lambda: box.sql(
                "UPDATE oncebox.effect SET finished_at = finished_at - interval '11 min'"
            ),
        ),
    ):
        desk.answer(number := desk.begin(title))
        desk.cancel(number)
        what_comes_between()
        told = desk.create(title)
        assert ("was not carried out" in told, "Opened #" in told) == (True, True)
        assert desk.create(title).startswith("Opened #")
    assert tracker.titles() == ["a", "a", "b", "other", "b", "c", "c"]


def test_an_error_is_judged_by_the_servers_own_words_and_keeps_no_secret(box, tracker):
    desk = Host(
        box, "--", "sh", "-c", 'shift 2; exec "$@"', "sh", "--api-key", "Zq81xw", *tracker.command
    )
    for title, error in [
        ("timeouts/x.txt", "Parent directory does not exist: /srv/timeouts"),
        ("a\n# request timed out", "No match for:\na\n# request timed out"),
        ("timeout", "No column 'timeout', says the key Zq81xw"),
        ("Fix the timeout", "Fix the timeout: the request timed out"),
    ]:
        assert desk.create(title, how="says", words=[*error]) == error
    assert (box.counts(), "Zq81xw" in box.everything_stored()) == (
        {"errored": 3, "in_doubt": 1},
        False,
    )


def test_a_signal_in_mid_write_ends_even_a_stubborn_server(box, tracker, host):
    (tracker.folder / "stubborn").touch()
    begin_held(desk := host(), tracker, "a")
    desk.process.terminate()
    assert (desk.process.wait(), box.counts()) == (0, {"in_doubt": 1})
    until(lambda: tracker.processes() == [])


def test_while_observing_a_timeouts_cancellation_reaches_the_server(box):
    desk = Host(box, "--observe", "--", *WORKSHOP, str(ledger := box.folder / "ledger"))
    saw = {"name": "saw", "arguments": {"board": "ash", "seconds": 60}}
    number = desk.ask("tools/call", **saw, _meta={"progressToken": 1})
    until(lambda: desk.answers.get(None))
    desk.cancel(number)
    until(lambda: ledger.exists() and ledger.read_text() == "stopped sawing ash\n")


def test_a_shared_gateway_begins_a_session_once(box, tracker):
    tracker.apply(ALL, other=None)
    calls(
        over_http(start_gateway(box), new_token(box, "agent"), "legacy"), (CREATE, {"title": "a"})
    )
    assert (tracker.folder / "greetings").read_text() == "initialize\n"


def test_a_window_absorbs_only_the_last_write(tracker, host):
    desk = host("--repeat-window", "10m")
    told = [desk.create(title) for title in "aaba"]
    assert ("equals your last write" in told[1], tracker.titles()) == (True, [*"aba"])


@pytest.mark.timeout(240 + 5 * KILLS)
def test_kills_in_mid_write_repeat_nothing_and_leave_a_doubt_that_is_told(box, tracker, host):
    chance, desk = random.Random(25), host()
    for kill in range(KILLS):
        number, server = begin_held(desk, tracker, title := f"t{kill}")
        if kill % 2:
            os.kill(server, signal.SIGKILL)
            assert "may or may not have happened" in desk.text(number)
        else:
            desk.process.kill()
        let_go(tracker)
        desk.process.wait()
        # The dead gateway's lease is still running.
        desk = host()
        assert desk.create(f"other{kill}").startswith("Opened")
        box.sql("UPDATE oncebox.effect SET due_at = now() WHERE state = 'running'")
        for _ in range(chance.choice([1, 2])):
            assert "may or may not have happened" in desk.create(title)
    assert set(Counter(tracker.titles()).values()) == {1}
    assert box.counts() == {"done": KILLS, "in_doubt": KILLS}
    box.cli("resolve", 1, "--as", "not-sent")
    assert desk.create("t0").startswith("Opened")


@pytest.mark.parametrize("is_reachable", [True, False])
def test_an_approval_or_a_rejection_reaches_a_new_session(box, tracker, host, is_reachable):
    section = {"policy": REVIEW, "offer": "all"} | (tracker.section if is_reachable else {})
    (catalog := box.folder / "oncebox.yaml").write_text(
        json.dumps({"mcp_servers": {"tracker": section}})
    )
    assert box.cli("apply", catalog).code == 0
    box.dispatch()
    first = host("--caller", "ana")
    assert first.create("small") == "Opened #1."
    for title in ("big 1", "big 2", "big 2", "big 3"):
        assert "waits for a person's approval" in (told := first.create(title))
    assert (told.endswith("http://127.0.0.1:8477/effects/4"), first.close()) == (True, 0)
    box.cli("approve", 2, "--set", "owner=bob")
    box.cli("reject", 3, "--reason", "Too big")
    box.reaches(2, "done" if is_reachable else "ready")

    desk = host("--caller", "ana")
    assert ("Opened #2." in (told := desk.create("big 1")), "bob" in told) == (True, True)
    assert "Too big" in desk.create("big 2")
    assert tracker.written() == [{"title": "small"}, {"title": "big 1", "owner": "bob"}]
    assert len(box.cli("list", "--json", "--caller", "ana", "--server", "tracker").json) == 4
    assert box.cli("list", "--json", "--caller", "bob").json == []
    report = box.cli("report", "--json", "--caller", "ana").json
    assert (report["duplicates"]["absorbed"], report["rejection"]) == (
        0,
        {"rate": 0.25, "count": 1, "of": 4},
    )
    catalog.write_text("mcp_servers: {tracker: {offer: all}}")
    assert "would lose tracker_issues_create.policy" in box.cli("apply", catalog).err


def test_a_write_that_is_cancelled_before_it_was_sent_is_never_sent(box, tracker, host):
    tracker.apply(ALL | {"policy": REVIEW}, other=None)
    desk = host()
    number = desk.begin("big")
    until(box.counts)
    desk.cancel(number, "The user said stop")
    box.reaches(1, "cancelled")
    box.dispatch()
    assert ("approval" in desk.create("big"), tracker.titles()) == (True, [])


def test_a_strict_tool_stops_an_equal_call_and_then_asks_a_person(box, tracker):
    tracker.apply(ALL, tracker_issues_create={"each_call": False})
    token, call = new_token(box, "agent"), (CREATE, {"title": "a"})
    done, stopped, asked = calls(over_http(start_gateway(box), token), call, call, call)
    assert (said(done), "was not carried out" in said(stopped)) == ("Opened #1.", True)
    assert ("https://console.example/effects/2" in said(asked), tracker.titles()) == (True, ["a"])


@pytest.mark.parametrize("fault", ["stopped", "frozen"])
def test_without_the_database_reads_pass_and_only_observed_writes_do(box, tracker, host, fault):
    with Link(box.url) as link:
        observing = host("--observe", url=link.url)
        observing.cancel(observing.answer(number := observing.begin("a")) and number)
        observing.create("a")
        until(lambda: "1 absorbed" in box.cli("report", "--observed").out)
        link.is_frozen = fault == "frozen"
        if fault == "stopped":
            link.cut(3600)
            enforcing = host(url=link.url)
            assert "was not run. The database cannot be reached" in enforcing.create("no")
            assert (
                enforcing.text(enforcing.ask("tools/call", name="search", arguments={"title": "a"}))
                == "[1, 2]"
            )
        assert [observing.create("b") for _ in range(2)] == ["Opened #3.", "Opened #4."]
        link.cut(3600)


def test_a_server_at_a_url_that_restarts_or_fails_is_told_apart(box, tracker):
    (tracker.folder / "authorization").write_text("Bearer a-secret-token")
    url = tracker.listen().section["url"]
    desk = Host(box, "--url", url, "--header", "Authorization: Bearer a-secret-token")
    assert desk.create("a") == "Opened #1."
    assert "may or may not" in desk.create("b", how="502")
    assert "error" in desk.answer(desk.begin("c", how="429"))
    tracker.process.destroy()
    assert "error" in desk.answer(desk.begin("d"))
    assert box.counts() == {"done": 1, "in_doubt": 1, "ready": 2}
    assert "a-secret-token" not in box.everything_stored()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_one_gateway_keeps_its_callers_apart(box, mode):
    ledger = box.folder / "ledger"
    url = start_gateway(box, "shop", partial(to_command, [*WORKSHOP, str(ledger)], {}))
    ana, bob = new_token(box, "agent"), new_token(box, "agent")

    async def saw(token, board):
        heard = []

        async def note(progress, total, message):
            heard.append(message)

        async with over_http(url, token, mode) as client:
            result = await client.call_tool(
                "saw", {"board": board, "seconds": 1}, progress_callback=note
            )
        return said(result), set(heard)

    async def time_out_and_retry():
        async with over_http(url, ana, mode) as client:
            await client.list_tools()
            call = partial(client.call_tool, "saw", {"board": "ash", "seconds": 2})
            with pytest.raises(MCPError):
                await call(read_timeout_seconds=1)
            return said(await call())

    async def work():
        return await asyncio.gather(saw(ana, "oak"), saw(ana, "elm"), saw(bob, "oak"))

    assert asyncio.run(work()) == [(f"Sawed {each}.", {each}) for each in ("oak", "elm", "oak")]
    assert sorted(ledger.read_text().splitlines()) == ["sawed elm", "sawed oak", "sawed oak"]
    # A stateless client can only hang up, and the server then stops the call.
    assert {"auto": "may or may not", "legacy": "Sawed ash."}[mode] in asyncio.run(
        time_out_and_retry()
    )
    assert ledger.read_text().count("ash") == 1


def test_a_token_cannot_go_around_the_servers_policy(box, tracker, api):
    tracker.apply(ALL | {"policy": REVIEW}, other=None)
    box.dispatch()
    url, token = (
        start_gateway(box),
        box.cli("token", "create", "mallory", "--role", "agent").out.split()[-1],
    )
    (denied,) = calls(
        over_http(url, token, **{"X-Agent-Claims": '{"caller": "ana"}'}), (CREATE, {"title": "a"})
    )
    assert "denies it" in said(denied)
    http, path = api.client(token=token), "/v1/guards/tracker_issues_create"
    claim = {"key": "K", "payload": {}, "lease": "a-random-name-0123"}
    assert (
        http.put(path, json={"observe": True}).status_code,
        http.post(f"{path}/claim", json=claim).status_code,
    ) == (403, 403)
    (refused,) = agent_of(box, url, kinds=["tracker_issues_create"])(("wipe", {}))
    assert ("may not use tracker_wipe" in said(refused), tracker.titles()) == (True, [])


@pytest.mark.parametrize("offer", ["all", "named"])
def test_a_tenants_reads_use_its_own_connection(box, tracker, offer):
    box.sql("CREATE TABLE accounts AS VALUES ('acme', 'token-of-acme'), ('bolt', 'token-of-bolt')")
    connection = {
        "sql": "SELECT column2 AS token FROM accounts WHERE column1 = :t",
        "params": {"t": "{{ tenant }}"},
    }
    server = tracker.section | {
        "env": {"TRACKER_TOKEN": "{{ connection.token }}"},
        "reads": ["surroundings"],
    }
    catalog = {"connections": {"own": connection}, "mcp_servers": {"tracker": server}}
    if offer == "all":
        server |= {"offer": "all", "connection": "own"}
    else:
        catalog["kinds"] = {"create": create_kind(per_tenant=True, connection="own")}
    (path := box.folder / "oncebox.yaml").write_text(json.dumps(catalog))
    assert box.cli("apply", path).err == ""
    box.dispatch()
    url = start_gateway(box)
    for tenant in ("acme", "bolt"):
        read, _ = agent_of(box, url, tenants=[tenant])(
            ("surroundings", {}), (CREATE, {"title": "a", "how": "echo"})
        )
        assert f"TRACKER_TOKEN=token-of-{tenant}" in said(read)
    assert (tracker.titles(), "token-of-" in box.everything_stored()) == (["a", "a"], False)


@pytest.mark.parametrize(
    "words",
    [
        ["--observe", "--caller", "me", "--", "sh", "-c"],
        ["sh", "--", "-c"],
        ["--caller=me", "sh", "--observe", "--", "-c"],
    ],
)
def test_the_server_is_started_once_wherever_its_command_begins(box, words):
    script = f"echo started >> {box.folder}/starts; cat"
    ran = subprocess.run(stdio_command("--database-url", box.url, *words, script), input="")
    assert (ran.returncode, (box.folder / "starts").read_text()) == (0, "started\n")


def test_a_server_that_was_started_for_a_mistaken_command_is_ended(box):
    script = f"echo $$ > {box.folder}/pid; exec sleep 600"
    command = stdio_command("--bound", "a=1", "--", "sh", "-c", script)
    ran = subprocess.run(command, input="", capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1)
    assert not psutil.pid_exists(int((box.folder / "pid").read_text()))


def test_mistakes_are_named(box, tracker):
    for arguments, words in [
        (["a.b", "--", "x"], "NAME has a letter"),
        (["x", "--url", "localhost:1"], "must start with http://"),
        (["x", "--url", "http://a", "--", "y"], "Give either"),
        (["x", "--bound", "a=1", "--", "y"], "cannot bind fields"),
        (["x"], "Give the server's command after --"),
    ]:
        assert words in box.cli("gateway", *arguments).err
    ran = subprocess.run(
        stdio_command("--", "no-such-program"), input="", capture_output=True, text=True
    )
    assert (ran.returncode, "cannot be started" in ran.stderr) == (1, True)
    assert "No kind belongs to an MCP server named x" in box.cli("list", "--server", "x").err


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_redelivery_under_its_key_is_not_written_again_in_either_era(box, mode):
    ledger = box.folder / "ledger"
    url = start_gateway(box, "shop", partial(to_command, [*WORKSHOP, str(ledger)], {}))
    token = new_token(box, "agent")

    def deliver(board):
        call = "saw", {"board": board, "seconds": 0}
        return said(*calls(over_http(f"{url}?key=M-1", token, mode), call))

    assert [deliver("oak"), deliver("oak")] == ["Sawed oak."] * 2
    assert "Sawed elm." not in deliver("elm")
    assert ledger.read_text().splitlines() == ["sawed oak"]


def test_a_call_made_the_moment_that_its_twin_is_answered_is_a_new_one(box):
    ledger, answers = box.folder / "ledger", []

    async def ship_twice():
        async def send(message):
            relay.note_going_out(message)
            answers.append(message)
            if len(answers) == 2:
                ask("tools/call", name="ship", arguments={"region": "Bern"})
                # The host has its answer, and the thread that wrote it is slow to say so.
                await asyncio.sleep(0.5)

        def ask(method, **params):
            asked = types.JSONRPCRequest(
                jsonrpc="2.0", id=len(answers), method=method, params=params
            )
            relay.ask(Request(asked, send, Fixed))

        front = writes.Front("workshop", lambda: box.url, str)
        connect = partial(to_command, [*WORKSHOP, str(ledger)], {})
        relay = Relay(front, writes.Host("host"), connect, send)
        client = {"name": "host", "version": "1"}
        ask("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        await asyncio.to_thread(until, lambda: answers)
        relay.pass_on(types.JSONRPCNotification(jsonrpc="2.0", method="notifications/initialized"))
        ask("tools/call", name="ship", arguments={"region": "Bern"})
        await asyncio.to_thread(until, lambda: len(answers) == 3)
        await relay.close()

    asyncio.run(ship_twice())
    assert ledger.read_text().count("Bern") == 2


def test_a_retry_that_comes_while_a_busy_host_holds_up_the_answer_is_a_repeat(box):
    def count(rows):
        return box.value(f"SELECT count(*) FROM oncebox.{rows}")

    ledger = box.folder / "ledger"
    host = Host(box, "--", *WORKSHOP, str(ledger))
    photograph = {"name": "photograph", "arguments": {"size": 300_000}}
    ship = {"name": "ship", "arguments": {"region": "Bern"}}
    with host.reading:
        host.ask("ping")
        # The first answer is too large for the pipe, and the second is queued behind it.
        host.ask("tools/call", **photograph)
        until(lambda: count("effect WHERE state = 'done'") == 1)
        host.ask("tools/call", **ship)
        until(lambda: count("effect WHERE state = 'done'") == 2)
        retries = [host.ask("tools/call", **call) for call in (ship, photograph)]
        until(lambda: count("guarded_call") == 4)
    assert all(host.answer(each)["content"] for each in retries)
    assert ledger.read_text().splitlines() == ["photographed", "shipped to Bern"]


def test_a_cancelled_answer_that_goes_out_is_not_taken_for_the_next(box):
    ledger = box.folder / "ledger"
    host = Host(box, "--", *WORKSHOP, str(ledger))
    photograph = {"name": "photograph", "arguments": {"size": 300_000}}
    host.reading.acquire()
    host.ask("ping")
    plan = host.ask("resources/read", uri=f"plans://{'a' * 50_000}")
    host.ask("tools/call", **photograph)
    until(lambda: box.value("SELECT count(*) FROM oncebox.effect WHERE state = 'done'"))
    host.cancel(plan)
    time.sleep(0.3)
    # The host takes the cancelled answer, and stops reading again.
    assert host.process.stdout.readline().endswith(b"}\n")
    time.sleep(0.3)
    retry = host.ask("tools/call", **photograph)
    until(lambda: box.value("SELECT count(*) FROM oncebox.guarded_call") == 2)
    host.reading.release()
    assert host.answer(retry)["content"]
    assert ledger.read_text().splitlines() == ["photographed"]


def test_a_retry_that_is_judged_only_after_the_answer_got_out_is_a_repeat(box):
    ledger = box.folder / "ledger"
    host = Host(box, "--", *WORKSHOP, str(ledger))
    saw = {"name": "saw", "arguments": {"board": "oak", "seconds": 3}}
    with box.connect() as stall:
        first = host.ask("tools/call", **saw)
        until(lambda: box.value("SELECT count(*) FROM oncebox.effect"))
        # Each of these calls cannot be recorded, and holds up the retry for a second.
        stall.execute("LOCK oncebox.keyless_call")
        for region in "ABCDE":
            host.ask("tools/call", name="ship", arguments={"region": region})
        retry = host.ask("tools/call", **saw)
        host.answer(first)
    assert host.answer(retry)["content"]
    assert ledger.read_text().count("sawed oak") == 1


def test_a_retry_behind_what_a_frozen_server_does_not_read_is_a_repeat(box):
    ledger = box.folder / "ledger"
    host = Host(box, "--", *WORKSHOP, str(ledger))
    (server,) = psutil.Process(host.process.pid).children()
    photograph = {"name": "photograph", "arguments": {"size": 300_000}}
    with host.reading:
        host.ask("ping")
        first = host.ask("tools/call", **photograph)
        until(lambda: box.value("SELECT count(*) FROM oncebox.effect WHERE state = 'done'"))
        server.suspend()
        for _ in range(3):
            host.ask("resources/read", uri=f"plans://{'a' * 400_000}")
        host.tell("notifications/roots/list_changed")
        retry = host.ask("tools/call", **photograph)
        time.sleep(2)  # Nothing shows that the gateway has read the retry.
    host.answer(first)
    server.resume()
    assert host.answer(retry)["content"]
    assert ledger.read_text().splitlines() == ["photographed"]


def test_a_call_with_no_arguments_equals_one_with_empty_arguments():
    def call(**params):
        asked = types.JSONRPCRequest(jsonrpc="2.0", id=1, method="tools/call", params=params)
        return Request(asked, None, Fixed)

    async def compare():
        others = (call(name="sweep"), call(name="mop"), call(name="sweep", arguments={"room": 1}))
        return [call(name="sweep", arguments={}).equals(each) for each in others]

    assert asyncio.run(compare()) == [True, False, False]
