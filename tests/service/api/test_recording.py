import json
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from oncebox_service.postgres import free_port
from tests.support.api import Api, post
from tests.support.box import Box
from tests.support.kinds import charge_kind, http_kind
from tests.support.proxies import Link
from tests.support.waiting import until


@pytest.fixture
def agent(box, api, provider):
    box.apply(charge=charge_kind(), credit=http_kind())
    return api.client("agent", name="bot")


def test_sixty_racing_posts_give_one_201(box, agent, provider):
    barrier = threading.Barrier(60)

    def race(_):
        barrier.wait()
        return post(agent)

    box.dispatch()
    with ThreadPoolExecutor(60) as pool:
        answers = list(pool.map(race, range(60)))
    assert Counter(answer.status_code for answer in answers) == {201: 1, 200: 59}
    assert len({answer.json()["id"] for answer in answers}) == 1
    assert (box.comes_to_rest(), len(provider.requests)) == ({"done": 1}, 1)


def test_a_reply_lost_after_commit_is_a_duplicate_on_a_new_connection(box, api, agent, provider):
    with Link(api.url).drop_ack(b"POST", b"HTTP/1.1 201") as proxy:
        agent.base_url = proxy.url
        with pytest.raises(httpx.RemoteProtocolError):
            post(agent)
        assert post(agent).json()["outcome"] == "duplicate"
    box.drain()
    assert len(provider.requests) == 1


def test_the_key_may_be_quoted_and_the_run_is_linked(box, agent):
    first = post(agent, key='ñ "1"'.encode(), X_Agent_Run="run-1", X_Agent_Step="2")
    again = post(agent, key='"ñ \\"1\\""'.encode())
    assert (first.status_code, again.status_code) == (201, 200)
    effect = agent.get(first.headers["Location"]).json()
    assert (effect["idempotency_key"], effect["recorded_by"]) == ('ñ "1"', "token:bot")
    assert effect["run"] == {"id": "run-1", "step": "2"}


def test_a_posted_number_keeps_every_digit(box, agent, provider):
    agent.post(
        "/v1/tools/credit",
        content='{"a": 0.10000000000000000001}',
        headers={"Idempotency-Key": "K"},
    )
    box.drain()
    assert provider.requests[0].body == b'{"a": 0.10000000000000000001}'


def test_each_refusal_is_a_problem_that_names_the_field_and_the_fix(box, agent):
    def raw(content):
        return agent.post("/v1/tools/credit", content=content, headers={"Idempotency-Key": "K"})

    post(agent)
    for answer, status, field, fix in [
        (post(agent, payload={"amount": 6}), 422, "amount", "that request stands"),
        (post(agent, key="2", payload={"amount": 0}), 422, "amount", "minimum"),
        (agent.post("/v1/tools/charge", json={}), 400, "Idempotency-Key", "order id"),
        (post(agent, key="undefined"), 400, None, "found nothing"),
        (post(agent, key="{{ $json.id }}"), 400, None, "found nothing"),
        (post(agent, key="k" * 256), 400, None, "limit is 255"),
        (post(agent, "chrage"), 404, None, "Did you mean charge?"),
        (raw("{oops"), 400, None, "line 1, column 2"),
        (raw('{"a": "\\u0000"}'), 400, None, "NUL"),
        (raw('{"a":' * 40 + "1" + "}" * 40), 400, None, "32 levels"),
        (raw("[" * 10**6), 400, None, "nested too deeply"),
        (raw(json.dumps({"a": "x" * 300_000})), 413, None, "256 KiB"),
        (raw(iter([b" " * 2**20] * 3)), 413, None, "2048 KiB"),
        (agent.get("/v1/effects?limit=0"), 400, "query.limit", "greater than"),
        (agent.get("/v1/effects?stat=done"), 400, "query.stat", "not permitted"),
        (agent.get("/v1/effects?cursor=nonsense"), 400, None, "the page before"),
        (agent.post("/v1/decisions", json={"key": "K"}), 400, "effects", "required"),
        (agent.get("/v1/nothing"), 404, None, "/docs"),
    ]:
        problem = answer.json()
        assert answer.headers["Content-Type"] == "application/problem+json"
        assert (answer.status_code, problem["status"], fix in problem["detail"]) == (
            status,
            status,
            True,
        ), problem
        assert field is None or problem["errors"][0]["field"] == field
    assert box.counts() == {"proposed": 1}


def test_a_declared_oversize_body_is_refused_before_it_is_sent(api, agent):
    with socket.create_connection(("127.0.0.1", httpx.URL(api.url).port)) as connection:
        head = "POST /v1/tools/credit HTTP/1.1\r\nHost: x\r\nIdempotency-Key: K\r\n"
        head += "Content-Length: 999999999\r\n"
        connection.sendall(
            f"{head}Authorization: {agent.headers['Authorization']}\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_more_waiters_than_connections_all_get_their_result(box, agent, provider):
    with ThreadPoolExecutor(30) as pool:
        waiting = [pool.submit(post, agent, key=f"K{n}", Prefer="wait=60") for n in range(30)]
        until(lambda: box.counts() == {"proposed": 30})
        assert post(agent, key="impatient", Prefer="wait=1").json()["state"] == "proposed"
        box.dispatch()
    receipts = [each.result().json() for each in waiting]
    assert {(r["outcome"], r["state"]) for r in receipts} == {("created", "done")}
    assert len({r["result"]["id"] for r in receipts}) == 30


def test_a_rerun_gets_the_first_decision(box, agent):
    def decide(kind):
        effects = [{"kind": kind, "payload": {"amount": 5}}]
        return agent.post(
            "/v1/decisions", json={"key": "T-1", "name": "triage", "effects": effects}
        )

    assert agent.get("/v1/decisions?key=T-1&name=triage").status_code == 404
    first, second = decide("charge"), decide("credit")
    assert (first.status_code, second.status_code, box.counts()) == (201, 200, {"proposed": 1})
    assert [receipt["kind"] for receipt in second.json()["effects"]] == ["charge"]
    assert agent.get("/v1/decisions?key=T-1&name=triage").json() == second.json()


def test_search_filters_and_pages(box, agent):
    ids = [post(agent, key=f"K{n}", X_Agent_Run=f"run-{n % 2}").json()["id"] for n in range(7)]
    post(agent, "credit")
    seen, page = [], {"has_more": True, "cursor": ""}
    while page["has_more"]:
        query = {"kind": "charge", "state": "proposed", "limit": 3, "cursor": page["cursor"]}
        page = agent.get("/v1/effects", params=query).json()
        seen += [effect["id"] for effect in page["effects"]]
    assert seen == ids[::-1]
    assert len(agent.get("/v1/effects?run_id=run-1").json()["effects"]) == 3
    assert agent.get("/v1/effects?since=2999-01-01T00:00:00Z").json()["effects"] == []


def test_a_database_outage_gives_503_with_retry_after(own_cluster, tmp_path):
    with Box(own_cluster.url, tmp_path) as box:
        box.apply(charge=charge_kind())
        agent = Api(box).client("agent")
        own_cluster.stop()
        answer = post(agent)
        assert (answer.status_code, answer.headers["Retry-After"]) == (503, "2")
        assert "same key" in answer.json()["detail"]
        own_cluster.start()
        until(lambda: post(agent).status_code == 201)


def test_what_a_killed_server_acknowledged_is_dispatched(box, provider):
    box.apply(charge=http_kind())
    port = free_port()
    server = box.spawn("serve", "--port", port).await_log("serving")
    agent = Api(box, f"http://127.0.0.1:{port}").client("agent")
    acknowledged = []

    def load(worker):
        for number in range(worker * 1000, worker * 1000 + 1000):
            assert post(agent, key=str(number), payload={"n": number}).status_code == 201
            acknowledged.append(number)

    with ThreadPoolExecutor(8) as pool:
        workers = [pool.submit(load, worker) for worker in range(8)]
        until(lambda: len(acknowledged) > 200)
        server.kill()
    assert all(isinstance(worker.exception(), httpx.TransportError) for worker in workers)
    box.drain()
    assert set(acknowledged) <= set(provider.numbers())
    assert len(provider.numbers()) == len(set(provider.numbers()))


def test_redeliveries_of_a_key_that_a_transaction_holds_stall_no_other(box, api):
    box.apply(charge=http_kind())
    client = api.client("agent")
    with box.engine.connect() as connection, ThreadPoolExecutor(15) as pool:
        box.outbox.record(connection, "charge", "held", {"amount": 5})

        def hang_up(_):
            with pytest.raises(httpx.ReadTimeout):
                headers = {"Idempotency-Key": "held"}
                client.post("/v1/tools/charge", json={"amount": 5}, headers=headers, timeout=1)

        list(pool.map(hang_up, range(15)))
        assert post(client, key="other").status_code == 201
        waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        until(lambda: not any(box.value(waiting) for _ in range(50)))
        patient = pool.submit(post, client, key="held")
        until(lambda: box.value(waiting))
        connection.commit()
        assert patient.result().json()["outcome"] == "duplicate"
