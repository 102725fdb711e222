import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.support.environments import RECORD, Environment, uv
from tests.support.kinds import charge_kind
from tests.support.paths import ROOT

FULL, SLIM = (
    tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
    for folder in (".", "packaging/slim")
)


@pytest.fixture(scope="module")
def slim(tmp_path_factory):
    """The wheel is built from the source distribution, as a release would build it."""
    folder = tmp_path_factory.mktemp("slim")
    uv("build", "--no-build-isolation", "--out-dir", folder, ROOT / "packaging/slim")
    return Environment(folder / "venv", *folder.glob("*.whl"))


def test_it_is_small_and_compiles_only_what_recording_needs(slim):
    assert 10 < len(slim.packages()) <= 20
    compiled = {
        package.name.partition("-")[0].lower()
        for package in slim.packages()
        if "Root-Is-Purelib: false" in (package / "WHEEL").read_text()
    }
    needed = {
        "greenlet",
        "jsonschema_rs",
        "msgspec",
        "psycopg_binary",
        "pydantic_core",
        "sqlalchemy",
    }
    assert compiled <= needed


def test_it_records_even_where_an_exporter_that_it_lacks_is_asked_for(slim, box):
    box.apply(charge=charge_kind())
    ran = slim.run("python", "-c", RECORD, url=box.url, OTEL_TRACES_EXPORTER="otlp")
    assert (ran.stdout, "install opentelemetry-sdk" in ran.stderr) == ("created\n", True)
    assert box.counts() == {"proposed": 1}


@pytest.mark.parametrize(
    ("command", "extra"),
    [("--help", "dispatch"), ("dispatch", "dispatch"), ("serve", "serve"), ("relay", "redis")],
)
def test_a_command_names_the_extra_that_it_lacks(slim, command, extra):
    ran = slim.run("oncebox", command)
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1)
    assert f"oncebox-slim[{extra}]" in ran.stderr


def test_with_its_extras_it_requires_what_the_full_distribution_does():
    extras = SLIM["optional-dependencies"]
    own = [each for name in ("dispatch", "redis", "mcp", "serve") for each in extras[name]]
    required = {each for each in SLIM["dependencies"] + own if not each.startswith("oncebox-slim")}
    assert required == set(FULL["dependencies"])
    for name in FULL["optional-dependencies"].keys() - {"dev", "bench"}:
        assert extras[name] == FULL["optional-dependencies"][name]
    assert not [each for each in required if re.match("oncebox", each)]


def test_every_library_that_the_source_imports_is_declared():
    folders = ("library", "core", "migrations", "dispatcher", "service")
    source = "".join(path.read_text() for each in folders for path in (ROOT / each).rglob("*.py"))
    extras = FULL["optional-dependencies"]
    listed = FULL["dependencies"] + [
        each for name in extras.keys() - {"dev", "bench"} for each in extras[name]
    ]
    declared = {re.match(r"[\w.-]+", each)[0].replace("_", "-") for each in listed}
    # These are imported only where the user's own program has brought them.
    declared |= {"oncebox", "pytest", "langchain-core", "langgraph"}
    declared |= {"pydantic-core", "redis", "mcp-types"}  # The libraries above them pin these.
    providers = packages_distributions()
    imported = set(
        re.findall(r"^\s*(?:from (\w+)[\w.]* import |import (\w+)[\w.]*$)", source, re.M)
    )
    assert len(imported) > 50
    assert not {
        name
        for name in map("".join, imported)
        if name
        in providers.keys() - {"google"}  # ADK shares that name with libraries that are here.
        and not declared & {each.lower().replace("_", "-") for each in providers[name]}
    }


def modules_loaded_by(*statements):
    program = "\n".join([*statements, "import sys", "print(*sys.modules)"])
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


def test_a_command_imports_nothing_that_its_extra_lacks():
    """The MCP SDK alone would add a fifth to a dispatcher's memory."""
    loaded = modules_loaded_by(
        "from oncebox_service.cli import COMMANDS, build",
        "build([name for name, command in COMMANDS.items() if command.extra == 'dispatch'])",
        "import oncebox_dispatcher.dispatcher, oncebox_service.processes, oncebox_service.doctor",
    )
    assert loaded & {"mcp", "fastapi", "starlette", "redis", "dramatiq"} == set()


def test_the_mcp_command_needs_nothing_of_a_dispatchers():
    loaded = modules_loaded_by("from oncebox_service.cli import build", "build(['mcp'])")
    assert loaded & {"oncebox_core.catalog", "oncebox_dispatcher", "fastapi"} == set()
