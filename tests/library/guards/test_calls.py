"""A guarded call with no gate, and with no dispatcher running."""

import asyncio
import functools
import inspect
import io
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

import httpx
import pytest
from pydantic import BaseModel, SecretStr

import oncebox
from oncebox import Sentence
from tests.support.http_provider import act_then, answer
from tests.support.waiting import until

REFUSED = answer(422, {"error": "Only 600 are left"})


def test_a_method_runs_where_it_is_and_a_redelivery_gets_its_result(box, store, deliver):
    refund = oncebox.guard(store.refund)
    assert inspect.signature(refund) == inspect.signature(store.refund)
    calls = (refund, "A-1", 500), (refund, "B-2", 700)
    assert deliver("M-1", *calls) == deliver("M-1", *calls[::-1])[::-1] == [{"id": 1}, {"id": 2}]
    assert (store.paid, len(store.memory)) == ([500, 700], 2)
    assert box.get(1).payload == {"order_id": "A-1", "cents": 500, "reason": ""}
    assert box.events(1) == ["recorded", "claimed", "confirmed", "duplicate"]


def test_a_loop_and_a_rewording_are_told_and_not_run(box, store, deliver):
    refund = oncebox.guard(store.refund)
    _, loop, reworded = deliver("M-1", (refund, "A-1", 5), (refund, "A-1", 5), (refund, "A-1", 6))
    assert isinstance(loop, Sentence)
    assert loop.startswith("Nothing was done again")
    assert loop.endswith('Result: {"id":1}')
    assert reworded.receipt.conflict_cause == "same_things"
    assert store.paid == [5]


def test_calls_that_share_no_name_are_both_made_one_after_another_or_side_by_side(box, store):
    both_began = threading.Barrier(2, timeout=30)

    @oncebox.guard
    def open_issue(title):
        if title.startswith("Parallel"):
            both_began.wait()
        return store.open_issue(title)

    async def run():
        async with oncebox.AsyncOutbox(box.url).tools("M-1"):
            await asyncio.to_thread(lambda: [open_issue("It is slow"), open_issue("It is ugly")])
            await asyncio.gather(*(asyncio.to_thread(open_issue, f"Parallel {n}") for n in "ab"))

    asyncio.run(run())
    assert len(store.provider.effects) == 4


def test_the_first_caller_gets_the_very_object_and_a_rerun_the_declared_type(deliver):
    class Label(BaseModel):
        zone: str
        price: Decimal

    made = Label(zone="B", price=Decimal("1.10"))

    def buy(parcel_id: str) -> Label:
        return made

    buy.__annotations__["return"] = Label
    calls = (oncebox.guard(buy), "P-1"), (oncebox.guard(lambda: {"zz": 1, "a": 2}, name="other"),)
    (first, _), (again, ordered) = deliver("M-1", *calls), deliver("M-1", *calls)
    assert first is made
    assert (again, again is made, list(ordered)) == (made, False, ["zz", "a"])


def test_live_objects_reach_the_body_and_are_not_used_up_or_stored(box, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "from-the-environment")

    @dataclass
    class Line:
        sku: str

    class Desk:
        @oncebox.guard
        def upload(self, client, rows, file, line, *tags, password, note, key, **more):
            return [client.is_closed, list(rows), file.read(), password, key.get_secret_value()]

    live = httpx.Client(verify=False), iter([1, 2]), io.StringIO("text"), Line("S-1"), "a", "b"
    secrets = {"password": "hunter2", "note": "from-the-environment", "key": SecretStr("sk-123456")}
    with box.outbox.tools("M-1"):
        assert Desk().upload(*live, **secrets, size=3)[:4] == [False, [1, 2], "text", "hunter2"]
    payload = box.get(1).payload
    assert [payload.pop(name) for name in ("line", "tags", "size")] == [
        {"sku": "S-1"},
        ["a", "b"],
        3,
    ]
    assert payload.keys() == secrets.keys()
    assert all(each["unstored"].startswith("a secret") for each in payload.values())


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 1)


ODD_VALUES = {
    "a NUL": ("a\0b", "a\0c"),
    "a lone surrogate": ("\ud800", "\ud801"),
    "bytes": (b"\xff", b"\xfe"),
    "no number": (math.nan, math.inf),
    "a huge number": (10**5000, 10**5000 + 1),
    "a megabyte": ("x" * 2**20, "x" * 2**20 + "y"),
    "many fields": ({str(n): n for n in range(60_000)}, {str(n): 0 for n in range(60_000)}),
    "deep": (nested(100), nested(101)),
    "keys that are no text": ({1: 2}, {1: 3}),
}


@pytest.mark.parametrize("name", ODD_VALUES)
def test_an_argument_that_cannot_be_stored_still_tells_a_repeat_from_another_call(deliver, name):
    got, (value, other) = [], ODD_VALUES[name]
    save = oncebox.guard(lambda content: got.append(content) or "saved", name="save")
    assert deliver("M-1", (save, value), (save, other)) == deliver(
        "M-1", (save, other), (save, value)
    )
    assert [each is given for each, given in zip(got, (value, other), strict=True)] == [True, True]


class Unreadable:
    def __getattr__(self, name):
        raise RuntimeError

    __repr__ = __str__ = None


@pytest.mark.parametrize(
    "make",
    [
        lambda: "x" * 50_000_000,
        lambda: [{"n": 1}] * 5_000_000,
        Unreadable,
        lambda: iter([1]),
        lambda: b"\0",
    ],
    ids=["text", "list", "object", "iterator", "bytes"],
)
def test_a_result_that_cannot_be_stored_reaches_its_caller_and_a_rerun_is_told(box, deliver, make):
    made = []
    export = oncebox.guard(lambda: made.append(make()) or made[0], name="export")
    (first,), (again,) = deliver("M-1", (export,)), deliver("M-1", (export,))
    assert (first is made[0], len(made), box.get(1).state) == (True, 1, "done")
    assert "is done" in again
    assert "Only this much of its result is stored" in again


def test_a_secret_in_a_result_or_an_error_is_not_stored(box, deliver, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "from-the-environment")

    def call(n):
        if n:
            raise ValueError("from-the-environment, and Bearer abcdefgh12345")
        return {"echo": "from-the-environment", "client_secret": "pi_secret_1"}

    deliver("M-1", (call := oncebox.guard(call), 0), (call, 1))
    stored = box.everything_stored()
    assert box.counts() == {"done": 1, "errored": 1}
    assert [each for each in ("from-the-env", "abcdefgh", "pi_secret") if each in stored] == []


def test_an_error_is_its_callers_and_a_corrected_call_is_new(box, store, provider, deliver):
    provider.then(REFUSED)
    calls = ((refund := oncebox.guard(store.refund, several=1)), "A-1", 900), (refund, "A-1", 600)
    error, result = deliver("M-1", *calls)
    assert (str(error), result) == ("Only 600 are left", {"id": 1})
    told, again = deliver("M-1", *calls)
    assert ("Only 600 are left" in told, told.receipt.ok, again) == (True, False, result)
    assert (len(provider.requests), box.counts()) == (2, {"errored": 1, "done": 1})


@pytest.mark.parametrize("reason", ["", "Please, this time"])
def test_the_same_call_after_an_error_is_stopped_and_then_needs_a_person(
    box, store, provider, deliver, reason
):
    provider.then(REFUSED)
    again = (refund := oncebox.guard(store.refund)), "A-1", 900, reason
    _, stopped, waiting = deliver("M-1", (refund, "A-1", 900), again, again)
    assert (stopped.receipt.conflict_cause, waiting.receipt.state) == (
        "same_error",
        "awaiting_approval",
    )
    assert box.cli("approve", waiting.receipt.id).code == 0
    assert deliver("M-1", (refund, "A-1", 900), again)[1] == {"id": 1}
    assert len(provider.requests) == 2


def test_with_each_call_an_equal_call_is_meant_and_an_error_is_retried_once_told(
    store, provider, deliver
):
    add = oncebox.guard(store.refund, each_call=True), "A-1", 5
    other = oncebox.guard(store.open_issue), "Make the folder"
    assert deliver("M-1", add, add) == deliver("M-1", add, add) == [{"id": 1}, {"id": 2}]
    provider.then(REFUSED)
    _, stopped, sent = deliver("M-2", add, add, add)
    assert (stopped.receipt.conflict_cause, sent) == ("same_error", {"id": 3})
    provider.then(REFUSED)
    assert deliver("M-3", add, other, add)[2] == {"id": 5}


def wrapped(cause):
    error = RuntimeError("The refund failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        (ValueError("The reservation is cancelled already"), "errored"),
        (ConnectionRefusedError(), "errored"),
        ({"ok": False, "error": "No such order"}, "errored"),
        ("Error: 500 is more than is left", "errored"),
        (TimeoutError(), "in_doubt"),
        (ConnectionError("gone"), "in_doubt"),
        (wrapped(ConnectionResetError()), "in_doubt"),
        (wrapped(OSError("The read operation timed out")), "in_doubt"),
        (ExceptionGroup("tasks", [TimeoutError()]), "in_doubt"),
        (RuntimeError("HTTP Error 503"), "in_doubt"),
        (KeyboardInterrupt(), "in_doubt"),
        ("Error: 502 Server Error for url", "in_doubt"),
        ({"error": "The request timed out"}, "in_doubt"),
        (httpx.Response(500), "in_doubt"),
        (oncebox.Refused("No"), "failed"),
        (oncebox.NotSent("Busy"), "ready"),
    ],
    ids=repr,
)
def test_how_a_tool_ends(box, ending, state):
    @oncebox.guard
    def pay():
        if isinstance(ending, BaseException):
            raise ending
        return ending

    with box.outbox.tools("M-1"):
        try:
            got = pay()
        except BaseException as error:
            got = error
    assert got is ending
    assert box.reaches(1, state)


def test_a_lost_reply_is_in_doubt_and_is_not_run_again_until_a_person_says_so(
    box, store, provider, deliver
):
    provider.then(act_then("reset"))
    refund = oncebox.guard(store.refund)
    with pytest.raises(httpx.TransportError):
        deliver("M-1", (refund, "A-1", 5))
    equal, reworded = deliver("M-1", (refund, "A-1", 5), (refund, "A-1", 6))
    assert ("may or may not" in equal, reworded.receipt.outcome, store.paid) == (
        True,
        "conflict",
        [5],
    )
    assert box.cli("resolve", 1, "--as", "not-sent").code == 0
    assert "Nobody has come for it" in box.get(1).reason
    assert deliver("M-1", (refund, "A-1", 5)) == [{"id": 2}]


def test_refused_and_not_sent_promise_that_nothing_happened(box, deliver):
    class Declined(Exception): ...

    class Busy(Exception): ...

    errors = [Busy(), Declined("Too much")]

    @oncebox.guard(refused=[Declined], not_sent=Busy)
    def charge(order_id, cents):
        if errors:
            raise errors.pop(0)
        return cents

    for error in (Busy, Declined):
        with pytest.raises(error):
            deliver("M-1", (charge, "A-1", 9))
    told, result = deliver("M-1", (charge, "A-1", 9), (charge, "A-1", 5))
    assert ("Too much" in told, result, box.get(1).followed_by, box.get(1).attempt) == (
        True,
        5,
        2,
        2,
    )


def test_a_keyed_tool_is_run_again_under_its_key(box, provider, deliver):
    @oncebox.guard(repeat={"remembered_for": "24h"})
    def charge(call: oncebox.Call, cents: int):
        return httpx.post(
            provider.url, json={}, headers={"Idempotency-Key": call.provider_key}
        ).json()

    assert list(inspect.signature(charge).parameters) == ["cents"]
    provider.then(act_then("reset"))
    with pytest.raises(httpx.TransportError):
        deliver("M-1", (charge, 5))
    assert deliver("M-1", (charge, 5)) == [{"id": 1}]
    assert (len(provider.requests), len(provider.effects), box.get(1).state) == (2, 1, "done")


def test_a_cancelled_call_is_in_doubt(box):
    @oncebox.guard
    async def pay(cents):
        await asyncio.Event().wait()

    async def run():
        with box.outbox.tools("M-1"):
            paying = asyncio.create_task(pay(5))
            await asyncio.to_thread(until, lambda: box.counts() == {"running": 1})
            await asyncio.sleep(0.1)
            paying.cancel()
            await asyncio.wait([paying])
            return await pay(5)

    assert "may or may not have happened" in asyncio.run(run())


def test_a_tool_that_calls_itself_or_has_two_guards_does_not_wait_for_itself(box, store, deliver):
    twice = oncebox.guard(oncebox.guard(store.refund))
    assert deliver("M-1", (twice, "A-1", 5)) == [{"id": 1}]
    assert box.counts() == {"done": 1}


def test_a_paused_kind_and_an_undone_event_run_nothing(box, store, deliver):
    refund = oncebox.guard(store.refund)
    deliver("M-1", (refund, "A-1", 1))
    box.cli("pause", "refund")
    assert "is paused" in deliver("M-2", (refund, "A-1", 2))[0]
    box.cli("resume", "refund")
    box.cli("undo", "M-1")
    assert "undone" in deliver("M-1", (refund, "A-1", 1), (refund, "B-1", 3))[1]
    deliver("M-2", (refund, "A-1", 2))
    assert store.paid == [1, 2]


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "SERIALIZABLE", "AUTOCOMMIT"])
def test_racing_threads_run_it_once_on_any_engine(box, store, deliver, isolation):
    outbox = oncebox.Outbox(box.engine.execution_options(isolation_level=isolation))
    call = oncebox.guard(store.refund), "A-1", 5
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda _: deliver("M-1", call, outbox=outbox), range(8)))
    assert (answers, store.paid) == ([[{"id": 1}]] * 8, [5])


@pytest.mark.parametrize("make", [oncebox.Outbox, oncebox.AsyncOutbox])
def test_three_hundred_conversations_share_a_few_connections_and_threads(box, make):
    outbox, inside, threads_before = make(box.url), [], threading.active_count()

    @oncebox.guard
    async def reply(ticket_id):
        inside.append(ticket_id)
        if len(inside) == 300:
            sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
            all_inside.set_result((box.value(sql), threading.active_count() - threads_before))
        return await all_inside

    async def converse(number):
        async with outbox.tools(f"M-{number}", run={"conversation": f"T-{number}"}):
            return await reply(number)

    async def run():
        nonlocal all_inside
        all_inside = asyncio.get_running_loop().create_future()
        return await asyncio.gather(*map(converse, range(300)))

    all_inside = None
    connections, threads = asyncio.run(run())[0]
    assert (connections <= 11, threads <= 12, box.counts()) == (True, True, {"done": 300})


def test_mistakes_are_named(box, store, provider):
    def refund(): ...

    def stream():
        yield

    kept = oncebox.guard(store.refund)
    for make, said in [
        (lambda: oncebox.guard(refund), "Shop.refund is guarded under this name too"),
        (lambda: oncebox.guard(lambda: 1), "Give a callable a `name`"),
        (lambda: oncebox.guard(stream), "generator"),
        (lambda: oncebox.guard(store.refund, eachcall=True), "Did you mean each_call"),
        (lambda: oncebox.guard(store.refund, facts={}), "Only the catalog can give `facts`"),
        (
            lambda: oncebox.guard(store.refund, refused=[ValueError]),
            "also be raised after the write",
        ),
        (
            lambda: oncebox.guard(store.refund, repeat={"remembered_for": "1h"}),
            "never sees the key",
        ),
    ]:
        with pytest.raises(oncebox.InvalidFunction, match=said):
            make()
    with pytest.raises(oncebox.NoBlock, match="outside a block"):
        kept("A-1", 5)
    with box.outbox.plan("M-1"), pytest.raises(oncebox.NoBlock, match="cannot be planned"):
        kept("A-1", 5)
    with box.outbox.tools("M-1"):
        with pytest.raises(oncebox.InvalidInput, match="`several` must be a whole number"):
            oncebox.guard(store.refund, several="2")("A-1", 5)
        kept("A-1", 5)
        with pytest.raises(oncebox.InvalidFunction, match="Two objects' refund"):
            oncebox.guard(type(store)(provider).refund)("A-1", 5)
    assert store.paid == [5]


def test_work_that_a_tool_starts_is_guarded_too(box):
    ran, started = [], []

    @oncebox.guard
    async def send(name):
        ran.append(name)
        if name == "A":
            started.append(asyncio.create_task(later()))

    async def later():
        await asyncio.sleep(0.2)
        for _ in range(2):
            with box.outbox.tools("M-2"):
                await send("B")

    async def run():
        with box.outbox.tools("M-1"):
            await send("A")
        await started[0]

    asyncio.run(run())
    assert ran == ["A", "B"]


def test_calls_that_differ_only_in_a_live_object_are_not_taken_for_one(box):
    class Ticket:
        @oncebox.guard
        def close(self):
            return "Closed"

    with box.outbox.tools("M-1"):
        first = Ticket()
        assert (first.close(), "Nothing was done again" in first.close()) == ("Closed", True)
        with pytest.raises(oncebox.InvalidFunction, match="only in `self`"):
            Ticket().close()


def test_an_arguments_secret_is_not_stored_when_it_is_quoted(box, deliver):
    @oncebox.guard
    def connect(dsn, passphrase, token):
        if token == "BTC":
            raise ValueError(f"{passphrase} does not open {dsn}")
        return {"access_token": "t0ken-of-theirs"}

    calls = [(connect, "db://a:in-the-url@h/d", "open-sesame", token) for token in ("BTC", "ETH")]
    assert deliver("M-1", *calls)[1] == {"access_token": "t0ken-of-theirs"}
    stored = box.everything_stored()
    assert [each in stored for each in ("in-the-url", "open-sesame", "t0ken", "ETH")] == [
        False
    ] * 3 + [True]
    assert isinstance(deliver("M-1", *calls)[1], oncebox.Sentence)


def test_a_complaint_about_an_argument_named_timeout_is_no_timeout(box, deliver):
    @oncebox.guard
    def deploy(app_id, timeout):
        if timeout > 60:
            raise ValueError("timeout must be at most 60")
        return "Deployed"

    assert deliver("M-1", (deploy, "A-1", 90), (deploy, "A-1", 9))[1] == "Deployed"
