"""Real installations, which download a few gigabytes. `make test-installs` runs them.

Those from a git URL take the last commit, not the working tree.
"""

import pytest

from tests.support.environments import RECORD, Environment, uv
from tests.support.kinds import charge_kind
from tests.support.paths import ROOT

pytestmark = pytest.mark.timeout(900)
FOLDERS = {"oncebox": ".", "oncebox-slim": "packaging/slim"}


@pytest.fixture(autouse=True)
def catalog(box, provider):
    box.apply(charge=charge_kind())


def from_git(name, extras=""):
    return f"{name}{extras} @ git+{ROOT.as_uri()}#subdirectory={FOLDERS[name]}"


@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_each_distribution_installs_and_records(box, tmp_path, name, origin):
    if origin == "wheel":
        uv("build", "--out-dir", tmp_path, ROOT / FOLDERS[name])
    environment = Environment(tmp_path / "venv", next(tmp_path.glob("*.whl"), from_git(name)))
    assert environment.run("python", "-c", RECORD, url=box.url).stdout == "created\n"


@pytest.mark.parametrize(
    ("framework", "module"),
    [
        ("crewai>=1", "crewai"),
        ("langchain-mcp-adapters>=0.2", "langchain_mcp_adapters.client"),
        ("litellm[proxy]>=1.80", "litellm"),
    ],
)
def test_the_slim_one_records_beside_a_framework(box, tmp_path, framework, module):
    environment = Environment(tmp_path / "venv", from_git("oncebox-slim"), framework)
    offline = {"CREWAI_DISABLE_TELEMETRY": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    program = f"import {module}\n{RECORD}"
    ran = environment.run("python", "-c", program, url=box.url, HOME=str(tmp_path), **offline)
    assert ran.stdout.endswith("created\n"), ran.stderr


def test_each_extra_is_enough_for_its_commands(box, provider, redis_server, tmp_path):
    def slim(extra):
        return Environment(tmp_path / extra, from_git("oncebox-slim", f"[{extra}]"))

    def dispatch(environment, key, *options):
        box.record(key=key)
        command = "oncebox", "dispatch", "--until-idle", *options
        return environment.run(*command, url=box.url, PROVIDER_URL=provider.url)

    plain, with_redis = slim("dispatch"), ("--redis-url", redis_server.url)
    assert (
        dispatch(plain, "A").returncode == plain.run("oncebox", "doctor", "--help").returncode == 0
    )
    assert "oncebox-slim[redis]" in dispatch(plain, "B", *with_redis).stderr
    assert "oncebox-slim[serve]" in plain.run("oncebox", "serve", url=box.url).stderr
    assert dispatch(slim("redis"), "C", *with_redis).returncode == 0
    assert len(provider.effects) == 3
    assert slim("mcp").run("oncebox", "mcp", "--help").returncode == 0
    assert "exactly once" in slim("serve").run("oncebox", "demo").stdout
