"""What a lookup's answer proves."""

import asyncio
import threading

from tests.support.http_provider import answer
from tests.support.kinds import http_kind, kind
from tests.support.waiting import until

NO_HIT = {"data": [{"ref": "another"}]}
PARTS = [
    {"has_more": True},
    {"next_page_uri": "/page/2"},
    {"nextPageToken": "abc"},
    {"@odata.nextLink": "https://example.com/2"},
    {"response_metadata": {"next_cursor": "abc"}},
    {"paging": {"next": {"after": "5"}}},
    {"pageInfo": {"hasNextPage": True}},
    {"links": [{"rel": "next", "href": "/2"}]},
    {"cursor": "abc"},
    {"done": False},
    {"total_count": 7},
    {"meta": {"page": 1, "total_pages": 3}},
    {"ok": False},
    {"success": False},
    {"status": "ERROR"},
    {"errors": [{"message": "shard down"}]},
    {"offset": "itr1/rec2"},
    {"after": "t3_abc"},
    {"total": "57"},
    {"hits": {"total": {"value": 57}}},
    {"nbHits": 57},
    {"id": "req_1", "ok": False},
    {"status": False},
    {"status": "OVER_QUERY_LIMIT"},
    {"meta": {"status": 500}},
    {"hasErrors": True},
    {"pending": True},
]
HEADERS = [{"Link": '<https://example.com/2>; rel="next"'}, {"X-Next-Page": "2"}]
HEADERS += [{"Link": '</2>; rel="next"', "link": '</9>; rel="last"'}, {"X-Total-Count": "57"}]
HEADERS += [{"X-Total-Pages": "3"}, {"Content-Range": "items 0-0/57"}]
WHOLES = [
    {},
    {"has_more": False, "next_page_uri": None, "errors": [], "ok": True, "total": 1},
    {"response_metadata": {"next_cursor": ""}, "page": 1, "total_pages": 1, "done": True},
]


def looked_up(box, provider, replies, **lookup):
    """The state of an effect in doubt after each of these answers."""
    lookup = {"http": "${PROVIDER_URL}/search/{{ key }}", "absent_after": "1ms"} | lookup
    box.apply(sms=http_kind("at_most_once", lookup={k: v for k, v in lookup.items() if v}))
    provider.then(*[answer(500)] * len(replies))
    provider.routes |= {f"/search/{n}": reply for n, reply in enumerate(replies)}
    effects = [box.record("sms", n) for n in range(len(replies))]
    box.dispatch()
    until(lambda: all("unknown" in box.events(each)[:-1] for each in effects))
    return [box.events(each)[3] for each in effects]


def test_a_part_of_an_answer_or_a_failed_one_is_no_absence(box, provider):
    replies = [answer(body=NO_HIT | more, acts=False) for more in (*PARTS, *WHOLES)]
    replies[len(PARTS) : len(PARTS)] = [answer(200, NO_HIT, each, acts=False) for each in HEADERS]
    found = "answer.data.exists(hit, hit.ref == key)"
    events = looked_up(box, provider, replies, found=found, complete="!has(answer.pending)")
    assert events == ["looked_up"] * len([*PARTS, *HEADERS]) + ["found_absent"] * len(WHOLES)
    assert len(provider.effects) <= len(WHOLES)


def test_without_found_an_empty_envelope_proves_neither(box, provider, sdk):
    neither = [{"data": [], "has_more": False}, {"hits": {"total": 0, "hits": []}}, {"count": 0}]
    neither += [
        {"data": None},
        {"payment": None},
        {"message": "No such payment"},
        {"status": "not_found"},
        {"ok": True},
        {"columns": ["id"], "rows": []},
        {"QueryResponse": {}, "time": "12:00"},
        {"id": "req_1", "data": [], "has_more": False},
        [{"errorCode": "LIMIT"}],
        {"ok": False, "error": "x"},
        {"items": [], "links": [{"rel": "self"}]},
    ]
    found = [{"data": [{"id": 1}]}, {"id": "ch_1", "refunds": [], "error": None}, [{"id": 1}]]
    found += [{"id": "ch_1"}, {"amount": 5, "status": "paid"}]
    bodies = [*neither, *found, []]
    sdk.search = lambda params: bodies[int(params["key"])]
    search = {"http": None, "python": "sdk:search", "params": {"key": "{{ key }}"}}
    events = looked_up(box, provider, [answer(500)] * len(bodies), **search)
    assert events == ["looked_up"] * len(neither) + ["found"] * len(found) + ["found_absent"]


def test_without_found_a_count_of_none_or_an_empty_set_is_not_the_effect(box, provider, sdk):
    sdk.a_set, sdk.a_generator = (lambda params: set()), (lambda params: (n for n in ()))
    lookups = [
        {"sql": "select count(*) from pg_class where false"},
        {"sql": "select false as exists"},
    ]
    lookups += [{"python": "sdk:a_set"}, {"python": "sdk:a_generator"}]
    box.apply(**{f"k{n}": http_kind("at_most_once", lookup=each) for n, each in enumerate(lookups)})
    provider.default = answer(500)
    effects = [box.record(f"k{n}") for n in range(len(lookups))]
    box.dispatch()
    until(lambda: all(len(box.events(each)) > 3 for each in effects))
    assert box.counts() == {"in_doubt": 4}


def test_a_lookup_stores_no_secret_that_only_the_sender_used(box, provider, monkeypatch):
    monkeypatch.setenv("HOOK", "hook-secret")
    lookup = {"http": "${PROVIDER_URL}/search", "found": "true"}
    box.apply(charge=http_kind("at_most_once", http={"json": "${HOOK}"}, lookup=lookup))
    provider.then(answer(500), answer(body={"hook": "hook-secret"}))
    box.dispatch()
    assert box.reaches(box.record(), "done").result == {"hook": "${HOOK}"}


def test_a_thread_that_an_async_function_started_keeps_its_call_alive(box, sdk):
    release = threading.Event()

    async def charge(payload, key):
        await asyncio.to_thread(release.wait)

    sdk.charge, sdk.find = charge, lambda params: release.is_set()
    lookup = {"python": "sdk:find", "absent_after": "1ms"}
    box.apply(charge=kind("at_most_once", python="sdk:charge", timeout="100ms", lookup=lookup))
    effect = box.record()
    box.dispatch()
    box.callback(release.set)
    until(lambda: len(box.events(effect)) > 4)
    release.set()
    assert box.reaches(effect, "done").attempt == 1


def test_no_dispatcher_finds_a_call_absent_while_it_is_alive(box, sdk):
    charges, release = [], threading.Event()
    sdk.charge = lambda payload, key: charges.append(release.wait())
    sdk.find = lambda params: len(charges)
    lookup = {"python": "sdk:find", "absent_after": "100ms"}
    box.apply(charge=kind("at_most_once", python="sdk:charge", timeout="100ms", lookup=lookup))
    effect = box.record()
    for _ in range(2):
        box.dispatch(lease_seconds=3)
    # By the fourth lookup, the lease under which the call began has run out.
    until(lambda: box.events(effect).count("looked_up") >= 4)
    assert "still running" in box.get(effect).reason
    release.set()
    assert (box.reaches(effect, "done").attempt, charges) == (1, [True])
