import json
from pathlib import Path

import pytest

from tests.support.box import run_cli
from tests.support.tools_files import write_tools

EFFECT = '@oncebox.effect(repeat="at_most_once")\n'
REFUND = EFFECT + 'def refund(cents: int):\n    """Refund."""\n'
REVIEW = [{"name": "all", "then": "review"}]
MISTAKES = [
    (EFFECT + "def f(\n    a: int,\n    b,\n): ...", 5, "The parameter b has no type"),
    ("@oncebox.effect\ndef f(a: int): ...", 2, "repeat: This key is required"),
    ("import no_such_sdk\n", 2, "No module named 'no_such_sdk'. Install"),
    ("import os\nKEY = os.environ['NO_SUCH']", 3, "raised KeyError: 'NO_SUCH'"),
    ("import os\nraise ValueError(os.environ['API_KEY'])", 3, "ValueError: ${API_KEY}."),
    ("def f(:\n", 2, "Not valid Python"),
    ("import sys\nsys.exit(0)", 3, "raised SystemExit"),
    ("class A:\n    " + EFFECT + "    def f(self, a: int): ...", 3, "Make it a plain function"),
    (EFFECT + "def f(**more: int): ...", 3, "Name each parameter"),
    (EFFECT + "def f(a: int):\n    yield", 2, "It is a generator"),
    (EFFECT + "def f(a: 'Nowhere'): ...", 3, "The type of a cannot be read"),
    ("import socket\n" + EFFECT + "def f(a: socket.socket): ...", 4, "has no JSON form"),
    ("import pydantic\n" + EFFECT + "def f(a: pydantic.SecretStr): ...", 4, "a payload is stored"),
    (
        "import pydantic_ai\n" + EFFECT + "def f(a: pydantic_ai.RunContext[int]): ...",
        4,
        "own context",
    ),
    ("import pydantic\n" + EFFECT + "def f(a: pydantic.Secret[str]): ...", 4, "a is a secret"),
    ("import pydantic\n" + EFFECT + "def f(a: pydantic.Base64Bytes): ...", 4, "decoded twice"),
    (
        "import pydantic, uuid\nclass M(pydantic.BaseModel):\n"
        "    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)\n"
        + EFFECT
        + "def f(a: list[M]): ...",
        6,
        "is new each time",
    ),
    (EFFECT + "def f(tool_context: object): ...", 3, "own context"),
    (REFUND + REFUND, 5, "has this name too"),
    ('@oncebox.effect(\nrepeat="upsert",\nbound=["b"])\ndef f(a: int): ...', 4, "no parameter b"),
    ('@oncebox.effect(\nrepeat="upsert",\nseverl=2)\ndef f(a: int): ...', 4, "mean several?"),
    ('@oncebox.effect(repeat="upsert", refused=["x"])\ndef f(): ...', 2, "classes of exceptions"),
    (
        '@oncebox.effect(repeat="upsert", python="a:b")\ndef f(): ...',
        2,
        "Its function is what sends",
    ),
]


@pytest.mark.parametrize(("source", "line", "said"), MISTAKES, ids=[said for *_, said in MISTAKES])
def test_check_explains_a_mistake_by_its_line(tmp_path, monkeypatch, source, line, said):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("API_KEY", "sk-live-secret")
    path = write_tools(tmp_path, source)
    ran = run_cli("check", path.name)
    assert (ran.code, ran.err.startswith(f"{path.name}:{line}: "), said in ran.err) == (
        1,
        True,
        True,
    ), ran.err


def catalog(folder, tools, **kinds):
    path = folder / "oncebox.yaml"
    path.write_text(json.dumps({"include": [tools.stem], "kinds": kinds}, indent=1))
    return path


def test_yaml_adds_keys_and_may_not_repeat_any(tmp_path):
    tools = write_tools(tmp_path, "@oncebox.effect(slots=2)\ndef refund(cents: int): ...")
    assert run_cli("check", catalog(tmp_path, tools, refund={"repeat": "upsert"})).code == 0
    for added, said in (
        ({"slots": 3}, "sets this too"),
        ({"bound": ["cents"]}, "to the decorator"),
    ):
        ran = run_cli("check", catalog(tmp_path, tools, refund={"repeat": "upsert"} | added))
        assert "oncebox.yaml:8: kinds.refund" in ran.err
        assert said in ran.err
    assert "There is no module nowhere" in run_cli("check", catalog(tmp_path, Path("nowhere"))).err


def test_functions_are_found_whatever_wraps_them_and_wherever_they_are_imported_from(tmp_path):
    (package := tmp_path / "shop_app").mkdir()
    (package / "__init__.py").touch()
    billing = write_tools(package, "@repr\n" + REFUND)
    tools = write_tools(package, f"from . import {billing.stem}\n@repr\n{EFFECT}def reply(): ...")
    assert run_cli("check", tools).out.endswith("Its kinds: refund, reply.\n")


def test_a_python_file_removes_no_stored_policy_unless_told_to(box):
    tools = write_tools(box.folder, REFUND)
    assert box.cli("apply", catalog(box.folder, tools, refund={"policy": REVIEW})).code == 0
    for command in ("apply", "up"):
        ran = box.cli(command, tools)
        assert (ran.code, "lose refund.policy" in ran.err, "--replace" in ran.err) == (
            1,
            True,
            True,
        )
    assert "Changed: refund" in box.cli("apply", tools, "--replace").out


def test_a_file_that_python_could_not_import_by_its_name_is_refused(tmp_path):
    for name, said in (("email.py", "Another module"), ("my.tools.py", "cannot import")):
        (tmp_path / name).write_text("")
        assert said in run_cli("check", tmp_path / name).err
    assert "has the decorator" in run_cli("check", write_tools(tmp_path, "")).err


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (
            'may_correct=True, repeat={"remembered_for": "1d", "key_value": "{{ kind + key }}"}',
            "generation",
        ),
        ('repeat="upsert", keep_for="1d", similar={"same": ["a"], "within": "7d"}', "shorter than"),
        ('repeat="upsert", similar={"same": ["b"], "within": "7d"}', "no field b"),
    ],
)
def test_check_refuses_keys_that_would_undo_each_other(tmp_path, keys, said):
    source = f"@oncebox.effect({keys})\ndef f(a: int, call: oncebox.Call): ..."
    ran = run_cli("check", write_tools(tmp_path, source))
    assert (ran.code, said in ran.err) == (1, True)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ('repeat="at_most_once", refused=[Exception]', "Exception can also be raised after"),
        ('repeat="at_most_once", not_sent=[ValueError]', "ValueError can also be raised after"),
        ('repeat={"remembered_for": "1d"}', "never sees the key"),
    ],
)
def test_check_refuses_a_promise_that_a_function_cannot_keep(tmp_path, keys, said):
    ran = run_cli("check", write_tools(tmp_path, f"@oncebox.effect({keys})\ndef f(a: int): ..."))
    assert (ran.code, said in ran.err) == (1, True)
