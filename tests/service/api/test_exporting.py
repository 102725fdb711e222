import asyncio
import csv
import io
import json

from oncebox.shared.database import Database, connect_async
from oncebox_core.effects import search
from oncebox_dispatcher.housekeeping import HistoryReader
from tests.support.kinds import charge_kind, http_kind

RISKY = [
    "=1+1",
    "+1",
    "-1",
    "@SUM(A1)",
    " =1",
    "007",
    "12345678901234567",
    "1E-5",
    "1.10",
    "3-4",
    "MAR1",
    "1 Jan",
    "TRUE",
    "$5",
    "'quoted",
]


def rows(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_a_search_downloads_whole_and_its_text_stays_text(box, api):
    box.apply(charge=http_kind(), other=http_kind())
    for key in [*RISKY, 'Zoë, "the"\r\nsecond']:
        box.record(key=key, payload={"note": key})
    box.record("other")
    box.record_numbered("charge", 2100)
    download = api.client("viewer").get("/v1/effects.csv?kind=charge")
    keys = [row["idempotency_key"] for row in rows(download.content)]
    assert keys == [
        *(f"'{key}" for key in RISKY),
        'Zoë, "the"\r\nsecond',
        *(f"K-{n}" for n in range(1, 2101)),
    ]
    assert json.loads(rows(download.content)[0]["payload"]) == {"note": "=1+1"}
    assert "content-length" not in download.headers
    assert len(rows(api.client("viewer", kinds=["other"]).get("/v1/effects.csv").content)) == 1
    assert len(rows(box.cli("list", "--csv", "--kind", "other").out.encode())) == 1
    assert api.client("viewer").get("/v1/effects.csv?knid=charge").status_code == 400


def test_a_bound_or_subject_value_is_found_before_and_after_it_is_indexed(box, provider):
    def found(value):
        return [each["id"] for each in box.cli("list", "--about", value, "--json").json]

    async def index():
        indexer = HistoryReader(database := Database(connect_async(box.url, 1)), search.index_batch)
        while box.value(
            "SELECT upto < (SELECT max(id) FROM oncebox.history) FROM oncebox.term_cursor"
        ):
            await indexer.run_once()
        await database.close_async()

    box.apply(charge=charge_kind(), ship=http_kind())
    box.record(key="A", payload={"customer": "CUST-1", "amount": 5})
    asyncio.run(index())
    box.apply(
        charge=charge_kind(bound=["customer"], policy=[]),
        ship=http_kind(subject="order:{{ payload.order }}"),
    )
    box.record(key="B", payload={"customer": "CUST-2", "amount": 5, "note": "CUST-1"})
    box.record("ship", "A", {"order": 1042})
    for _ in range(2):
        assert [found(each) for each in ("CUST-1", "CUST-2", "1042", "CUST")] == [[1], [2], [3], []]
        asyncio.run(index())
    assert box.value("SELECT count(*) FROM oncebox.term") == 3
    box.drain()
    box.cli("approve", 2, "--set", "customer=CUST-3")
    assert (found("CUST-2"), found("CUST-3")) == ([], [2])
    box.drain(), box.cli("erase", "B"), asyncio.run(index())
    assert (found("CUST-3"), box.value("SELECT count(*) FROM oncebox.term")) == ([], 3)
