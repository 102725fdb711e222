import json
import re
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
from ruamel.yaml import YAML

from oncebox_service.metrics import OutboxCollector, read_metrics
from oncebox_service.postgres import free_port
from tests.support import busy_day
from tests.support.bank import ACCEPTS, payout_kind, settle
from tests.support.http_provider import answer
from tests.support.kinds import http_kind
from tests.support.paths import ROOT
from tests.support.processes import Process
from tests.support.scraping import probe
from tests.support.waiting import until

ALERTS = ROOT / "helm/files/alerts.yaml"
RULES = YAML().load(ALERTS)["groups"][0]["rules"]
TROUBLED = {
    "keyed": http_kind(http={"url": "${PROVIDER_URL}/down"}, retry={"first": "1h", "max": "1h"}),
    "keyless": http_kind("at_most_once", {"url": "${PROVIDER_URL}/down"}, breaker={"pause": "1h"}),
}


def gauges(box):
    return {
        (sample.name.removeprefix("oncebox_"), *sample.labels.values()): sample.value
        for family in OutboxCollector(box.url).collect()
        for sample in family.samples
    }


def cause_trouble(box, provider):
    provider.routes["/down"] = answer(503)
    keyed, keyless = box.record("keyed"), box.record("keyless")
    box.reaches(keyless, "in_doubt")
    until(lambda: box.get(keyed).doubt_since)


def test_promtool_tests_the_alerts():
    cases = Path(__file__).with_name("alerts_test.yaml")
    ran = subprocess.run(["promtool", "test", "rules", cases], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    tested = re.findall(r'alertname="(\w+)"', cases.read_text())
    assert set(tested) == {rule["alert"] for rule in RULES}


def test_each_alert_links_to_its_runbook_entry():
    for rule in RULES:
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        entries = re.findall(r"^## (.*)\n\n`(\w+)`", (ROOT / page).read_text(), re.MULTILINE)
        assert (anchor, rule["alert"]) in [(h.lower().replace(" ", "-"), a) for h, a in entries]


def test_gauges_say_how_each_kind_stands(box, provider):
    busy_day.play(box, provider, idle=http_kind(), **TROUBLED)
    box.dispatch()
    cause_trouble(box, provider)
    box.cli("pause", "idle")
    box.record("idle", 1, run_at=datetime.now(UTC) + timedelta(days=1))
    box.record("idle", 2)
    box.record("keyless", "behind the breaker")
    box.sql(
        "UPDATE oncebox.effect SET state_since = now() - interval '1h' WHERE state = 'in_doubt'"
    )
    box.cli("report")
    found = gauges(box)
    assert {key[1:]: n for key, n in found.items() if key[0] == "backlog" and n} == {
        ("idle", "proposed"): 2,
        ("keyed", "ready"): 1,
        ("keyless", "in_doubt"): 1,
        ("keyless", "proposed"): 1,
    }
    assert {key[1]: n for key, n in found.items() if key[0] == "due" and n} == {"keyless": 1}
    assert 3600 <= found["oldest_age_seconds", "keyless", "in_doubt"] < 7200
    assert found["oldest_age_seconds", "charge", "ready"] == 0
    assert 82_800 < found["key_window_seconds", "keyed"] < 86_400
    assert (found["breaker_open", "keyless"], found["breaker_open", "keyed"]) == (1, 0)
    box.cli("cancel", "--kind", "keyless")
    box.sql("UPDATE oncebox.breaker SET open_until = now()")
    assert gauges(box)["breaker_open", "keyless"] == 0
    assert (found["paused", "idle"], found["dispatchers", "idle"]) == (1, 1)
    names = "recorded needed_a_person rejected first_attempts_confirmed reworded_repeats conflicts"
    assert [found[f"{name}_total", "charge"] for name in names.split()] == [6, 2, 2, 3, 1, 1]
    assert (found["run_cost",], found["complete_workflows",]) == (2, 2)


def test_gauges_show_an_outage_that_opens_no_breaker_and_what_is_accepted(box, provider):
    provider.default = ACCEPTS
    provider.routes |= {"/401": answer(401), "/402": answer(402)}
    urls = {"revoked": "${PROVIDER_URL}/401", "declined": "${PROVIDER_URL}/402"}
    urls["unreachable"] = f"http://127.0.0.1:{free_port()}"
    kinds = {name: http_kind(http={"url": url}) for name, url in urls.items()}
    box.apply(**kinds, payout=payout_kind(), mail=http_kind(after=["declined"]))
    for name in (*kinds, "payout", "mail"):
        box.record(name)
    settle(box, None)
    box.dispatch()
    raised = {("failing", "revoked"), ("failing", "unreachable"), ("stuck", "mail")}
    raised |= {("flagged_reports", "payout"), ("backlog", "payout", "accepted")}
    until(
        lambda: raised <= {key for key, value in gauges(box).items() if value}, lambda: gauges(box)
    )


def test_a_scrape_reads_no_ended_effect_and_no_history(box, provider):
    """Counted in rows, by PostgreSQL itself."""
    box.apply(charge=http_kind(slots=200))
    box.record_numbered("charge", 2000)
    box.drain()
    box.cli("report")
    box.connect(autocommit=True).execute("VACUUM ANALYZE")
    box.engine.dispose()
    with box.outbox.transaction() as tx:
        assert list(read_metrics(tx))
        read = tx.value(
            """SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables
               WHERE schemaname = 'oncebox'"""
        )
    assert 0 < read < 100


def test_prometheus_scrapes_a_stack_and_every_query_has_data(box, provider, redis_server):
    box.apply(charge=http_kind())
    ports = [free_port() for _ in range(4)]
    redis = {"ONCEBOX_REDIS_URL": redis_server.url}
    box.spawn("serve", "--port", 0, "--metrics-port", ports[0])
    box.spawn("relay", "--metrics-port", ports[1], **redis)
    busy_day.play(box, provider, **TROUBLED, own=http_kind(), reply=http_kind(per_tenant=True))
    box.spawn_dispatcher("--metrics-port", ports[2], **redis)
    cause_trouble(box, provider)
    config = box.folder / "prometheus.yaml"
    targets = [{"targets": [f"127.0.0.1:{port}" for port in ports[:3]]}]
    config.write_text(
        json.dumps(
            {
                "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
                "rule_files": [str(ALERTS)],
                "scrape_configs": [{"job_name": "oncebox", "static_configs": targets}],
            }
        )
    )
    address = f"127.0.0.1:{ports[3]}"
    flags = [f"--config.file={config}", f"--web.listen-address={address}"]
    flags.append(f"--storage.tsdb.path={box.folder / 'tsdb'}")
    box.callback(Process(["prometheus", *flags], box.folder / "prometheus.log").destroy)
    until(lambda: probe(ports[3], "/-/ready") == 200)
    prometheus = box.enter_context(httpx.Client(base_url=f"http://{address}/api/v1"))

    def values(query):
        query = re.sub(r"\$(namespace|kind)", ".*", re.sub(r"\$__\w+", "5m", query))
        found = prometheus.get("/query", params={"query": query}).raise_for_status().json()
        return [each["value"][1] for each in found["data"]["result"] if each["value"][1] != "NaN"]

    panels = json.loads((ROOT / "helm/files/dashboard.json").read_text())["panels"]
    empty = {target["expr"] for panel in panels for target in panel.get("targets", [])}
    assert len(empty) > 20

    def all_have_data():
        key = len(provider.requests)
        box.settles(box.record("own", key, run={"id": str(key), "cost": 1}))
        empty.difference_update([query for query in empty if values(query)])
        return not empty

    until(all_have_data, lambda: empty)
    until(lambda: values("sum(up)") == ["3"])
    in_doubt = next(panel for panel in panels if panel["title"] == "In doubt")
    assert values(in_doubt["targets"][0]["expr"]) == ["1"]
    for rule in RULES:
        for name in re.findall(r"oncebox_\w+", rule["expr"]):
            assert values(name), name
    pending = {"OnceboxInDoubt", "OnceboxBreakerOpen"}
    alerts = lambda: prometheus.get("/alerts").json()["data"]["alerts"]  # noqa: E731
    until(lambda: {each["labels"]["alertname"] for each in alerts()} == pending, alerts)
