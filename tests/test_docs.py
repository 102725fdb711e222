"""The docs' examples run, page by page, against the starter catalog and their own."""

import re
import shlex

import pytest

from oncebox_core import publishing
from oncebox_core.catalog.loading import Catalog, load_catalog
from tests.support.box import run_cli
from tests.support.paths import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
KEEPS_RUNNING = {"up", "dispatch", "serve", "relay", "mcp", "gateway", "demo"}


def examples(page):
    found = re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [
        (language, code) for language, code in found if language in ("yaml", "python", "sql", "sh")
    ]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, box, provider, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONCEBOX_DATABASE_URL", box.url)
    monkeypatch.setenv("GATEWAY_URL", provider.url)
    monkeypatch.setenv("GATEWAY_TOKEN", "gateway-token")
    definitions = {}

    def add_to_catalog(text, name="example.yaml"):
        (tmp_path / name).write_text(text)
        catalog = load_catalog(tmp_path / name)
        definitions.update(catalog.definitions)
        box.outbox.database.run(publishing.apply, Catalog({}, definitions), "docs", may_loosen=True)

    add_to_catalog((ROOT / "service/oncebox_service/starter.yaml").read_text())
    box.dispatch()
    names = {"__name__": "example"}
    for language, code in examples(page):
        if language == "yaml":
            add_to_catalog(code)
        elif file := re.match(r"# (\w+\.py)\n", code):
            add_to_catalog(code, file[1])
        elif language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "sql":
            box.sql(code)
        else:
            run_commands(code)


def run_commands(code):
    for line in code.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program == "oncebox":
            only_reads_flags = arguments[0] in KEEPS_RUNNING or arguments[1:] == ["tools.py"]
            ran = run_cli(*arguments, *["--help"] * only_reads_flags)
            assert ran.code == 0, f"{line}\n{ran.err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
