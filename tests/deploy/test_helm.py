import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from oncebox_service.postgres import Cluster
from tests.support.api import Api, post
from tests.support.box import Box, run_cli
from tests.support.kinds import http_kind
from tests.support.kubernetes import ControlPlane, Kubelet
from tests.support.mcp import Tracker, agent_of
from tests.support.paths import ROOT
from tests.support.waiting import until

CHART = ROOT / "helm"
PAYING = http_kind("at_most_once", {"headers": {"Authorization": "Bearer ${GATEWAY_TOKEN}"}})
MAIL = http_kind("at_most_once", timeout="5m")
EXTRAS = ["networkPolicy", "serviceMonitor", "prometheusRule", "dashboard"]


def render(tmp_path, *flags, **values):
    file = tmp_path / "values.json"
    file.write_text(json.dumps({"database": {"existingSecret": "postgres"}} | values))
    ran = subprocess.run(
        ["helm", "template", CHART, "-f", file, *flags], capture_output=True, text=True
    )
    return ran.stderr or [each for each in YAML(typ="safe").load_all(ran.stdout) if each]


def define_prometheus_resources(plane):
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    for kind in ("ServiceMonitor", "PrometheusRule"):
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        spec = {"group": "monitoring.coreos.com", "scope": "Namespaced", "names": names}
        plane.create(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
            f"{names['plural']}.{spec['group']}",
            spec=spec | {"versions": [version]},
        ).raise_for_status()


@pytest.mark.timeout(600)
def test_the_chart_installs_upgrades_and_dispatches(tmp_path, provider, redis_server):
    with (
        Cluster(tmp_path / "postgres") as cluster,
        Box(cluster.url, tmp_path) as box,
        ControlPlane(tmp_path) as plane,
        Kubelet(plane, "shop") as kubelet,
        ThreadPoolExecutor() as background,
    ):
        levels = {f"pod-security.kubernetes.io/{how}": "restricted" for how in ("enforce", "warn")}
        plane.create("/api/v1/namespaces", "shop", metadata={"labels": levels}).raise_for_status()
        define_prometheus_resources(plane)
        for name, data in {
            "postgres": {"url": cluster.url},
            "redis": {"url": redis_server.url},
            "gateway": {"GATEWAY_TOKEN": "sk_payments"},
            "tracker": {"TRACKER_TOKEN": "tr_reads"},
        }.items():
            plane.create(f"{kubelet.home}/secrets", name, stringData=data).raise_for_status()
        until(lambda: plane.list(f"{kubelet.home}/serviceaccounts"))
        lax = {"containers": [{"name": "lax", "image": "oncebox"}]}
        assert "violates PodSecurity" in plane.create(f"{kubelet.home}/pods", "lax", spec=lax).text

        def helm(*arguments):
            ran = plane.helm(*arguments, "--namespace", "shop", "--timeout", "200s")
            assert (ran.returncode, "PodSecurity" in ran.stderr) == (0, False), (
                ran.stderr + kubelet.logs
            )

        tracker = Tracker(box).listen()
        (tracker.folder / "authorization").write_text("Bearer tr_reads")
        login = {"headers": {"Authorization": "Bearer ${TRACKER_TOKEN}"}, "reads": ["picture"]}
        servers = {"tracker": tracker.section | login}

        def release(verb, kinds, **values):
            (tmp_path / "oncebox.yaml").write_text(
                json.dumps({"kinds": kinds, "mcp_servers": servers})
            )
            base = {
                "database": {"existingSecret": "postgres"},
                "defaults": {"env": {"PROVIDER_URL": provider.url}},
                "service": {"replicas": 1},
            }
            (tmp_path / "values.json").write_text(json.dumps(base | values))
            files = [
                "-f",
                tmp_path / "values.json",
                "--set-file",
                f"catalog={tmp_path}/oncebox.yaml",
            ]
            helm(verb, "oncebox", CHART, *files, "--wait=legacy")

        release("install", {"mail": MAIL}, dispatchers={"default": {"replicas": 1}})
        (service,), (old,) = kubelet.running("service"), kubelet.running("dispatcher-default")
        assert (kubelet.running("relay"), "ONCEBOX_REDIS_URL" in old.environment) == ([], False)
        agent = Api(box, f"http://{service.address}:{service.port('http')}").client("agent")
        assert post(agent, "mail", "1", Prefer="wait=60").json()["state"] == "done"

        # The old pod is replaced in the middle of a call.
        provider.holding = True
        under_way = post(agent, "mail", "2").json()["id"]
        until(lambda: provider.in_flight)
        payments = {"kinds": ["charge"], "existingSecrets": ["gateway"], "processes": 2}
        upgrade = background.submit(
            release,
            "upgrade",
            {"mail": MAIL, "charge": PAYING},
            redis={"existingSecret": "redis"},
            dispatchers={
                "default": {"replicas": 1},
                "payments": payments | {"autoscaling": {"maxReplicas": 5}},
            },
            gateways={"tracker": {"existingSecrets": ["tracker"], "repeatWindow": "10m"}},
            archive={"enabled": True, "existingClaim": "files", "schedule": "0 0 29 2 *"},
            ingress={"enabled": True, "host": "oncebox.example.com", "tlsSecret": "tls"},
            **{name: {"enabled": True} for name in EXTRAS},
        )
        until(lambda: "stopping once" in old.log, lambda: kubelet.logs, patience=200)
        provider.holding = False
        upgrade.result()
        assert (old.process.wait(), box.settles(under_way).state) == (0, "done")
        assert post(agent, "charge", "3", Prefer="wait=60").json()["state"] == "done"
        assert [each.headers.get("authorization") for each in provider.requests] == [
            None,
            None,
            "Bearer sk_payments",
        ]
        # The new pod has found the old one's last commit on the volume, and has put its own there.
        (volume,) = tmp_path.glob("state-*-dispatcher-default-0")
        (kept,) = until(lambda: len(found := [*volume.glob("*/*.json")]) == 1 and found)
        assert json.loads(kept.read_text())["has_stopped"] is False
        holders = {
            pod.component for pod in kubelet.pods.values() if "GATEWAY_TOKEN" in pod.environment
        }
        assert holders == {"dispatcher-payments"}
        (gateway,) = [pod for pod in kubelet.pods.values() if "TRACKER_TOKEN" in pod.environment]
        (read,) = agent_of(box, f"http://{gateway.address}:{gateway.port('http')}/mcp")(
            ("picture", {})
        )
        assert (gateway.component, read.content[0].type) == ("gateway-tracker", "image")
        helm("test", "oncebox")
        (nightly,) = plane.list("/apis/batch/v1/namespaces/shop/cronjobs")
        (container,) = nightly["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
        verb, folder, *flags = container["args"]
        assert {"name": "archive", "mountPath": folder} in container["volumeMounts"]
        assert "Archived 0 effects" in box.cli(verb, tmp_path / "archive", *flags).out

        cluster.stop()
        for component in ("service", "relay", "dispatcher-default", "dispatcher-payments"):
            (pod,) = kubelet.running(component)
            until(lambda pod=pod: pod.probe("readinessProbe") == 503)
            assert pod.probe("livenessProbe") == pod.probe("startupProbe") == 200


@pytest.mark.parametrize(
    ("catalog", "seconds"),
    [
        ("", 95),
        ("kinds:\n  a: {timeout: 10m}\n  b:\n    timeout: '1h 30s'\n", 3695),
        ("kinds: {a: {timeout: &slow 1.5m}, b: {timeout: *slow}}", 155),
        ({"kinds": {"a": {"timeout": "90500ms"}}}, 156),
    ],
)
def test_the_grace_period_outlasts_the_longest_call(tmp_path, catalog, seconds):
    *_, pool = sorted(
        each["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
        for each in render(tmp_path, catalog=catalog)
        if each["kind"] in ("Deployment", "StatefulSet")
    )
    assert pool == seconds


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"database": {}}, "Set database.existingSecret"),
        ({"dispatchers": {"default": {"graceSeconds": 30}}}, "may take 95"),
        ({"dispatchers": {"default": {"replica": 3}}}, "replica"),
        ({"dispatchers": {"Payments": {}}}, "Payments"),
        ({"catalog": "include: [tools]"}, "Set dispatchers.default.graceSeconds"),
        ({"lease": 30}, "lease"),
        ({"archive": {"enabled": True}}, "Set archive.existingClaim"),
        ({"ingress": {"enabled": True}}, "Set ingress.host"),
    ],
)
def test_bad_values_are_refused(tmp_path, values, complaint):
    assert complaint in render(tmp_path, **values)


def test_the_compose_file_is_valid_and_its_commands_parse():
    shown = subprocess.check_output(
        ["docker-compose", "--file", ROOT / "compose.yaml", "config", "--format", "json"],
        env=os.environ | {"POSTGRES_PASSWORD": "password"},
    )
    stack = json.loads(shown)
    ours = [service["command"] for service in stack["services"].values() if "build" in service]
    assert sorted(command[0] for command in ours) == [
        "apply",
        "dispatch",
        "migrate",
        "relay",
        "serve",
    ]
    assert {run_cli(*command, "--help").code for command in ours} == {0}
    assert run_cli("check", stack["configs"]["catalog"]["file"]).code == 0
    mounts = [
        mount for service in stack["services"].values() for mount in service.get("volumes", [])
    ]
    assert all(Path(mount["source"]).is_file() for mount in mounts if mount["type"] == "bind")
    subprocess.run(
        ["promtool", "check", "config", "--syntax-only", ROOT / "deploy/prometheus.yaml"],
        check=True,
    )


def test_a_pools_secrets_add_to_the_shared_ones(tmp_path):
    shared, own = ({"existingSecrets": [name]} for name in ("shared", "own"))
    sources = [
        [
            source["secretRef"]["name"]
            for source in each["spec"]["template"]["spec"]["containers"][0]["envFrom"]
        ]
        for each in render(tmp_path, defaults=shared, dispatchers={"default": own})
        if each["kind"] in ("Deployment", "StatefulSet")
    ]
    assert sources == [["shared"], ["shared", "own"]]


def test_a_new_catalog_shows_outside_the_hooks_and_restarts_no_pod(tmp_path):
    old, new = (render(tmp_path, "--no-hooks", catalog=f"kinds: {{}} # {n}") for n in "12")
    assert [each["kind"] for each in new if each not in old] == ["ConfigMap"]


def test_the_uid_can_be_left_to_the_platform(tmp_path):
    assert "10001" in str(render(tmp_path))
    assert "10001" not in str(manifests := render(tmp_path, uid=None))
    assert "'runAsNonRoot': True" in str(manifests)


def test_a_pool_can_have_its_service_accounts_token_and_no_other_pod_gets_it(tmp_path):
    pool = {"automountServiceAccountToken": True, "graceSeconds": 700}
    manifests = render(tmp_path, catalog="include: [tools]", dispatchers={"default": pool})
    assert [
        each["kind"] for each in manifests if "'automountServiceAccountToken': True" in str(each)
    ] == ["StatefulSet"]


def test_a_cluster_with_no_volumes_can_do_without_and_a_loss_can_be_meant(tmp_path):
    manifests = str(render(tmp_path, state=None, catalog="kinds: {}", setup={"replace": True}))
    assert ("StatefulSet" in manifests, "'--replace'" in manifests) == (False, True)
    assert "--replace" not in str(render(tmp_path, catalog="kinds: {}"))
