"""The reference servers, each imported, applied and called twice through a gateway."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mcp import NODE_MODULES, agent_of, said, start_gateway


@pytest.fixture
def put_in_front(box):
    def put_in_front(*arguments):
        imported = box.cli("import", "mcp", "theirs", *arguments)
        (catalog := box.folder / "oncebox.yaml").write_text(imported.out)
        checked = box.cli("check", catalog)
        assert (imported.err, checked.code, checked.err) == ("", 0, "")
        box.cli("apply", catalog)
        box.dispatch()
        return agent_of(box, start_gateway(box, "theirs", repeat_window=600))

    (box.folder / "work").mkdir()
    return put_in_front


def test_git(box, put_in_front):
    repo = box.folder / "work"

    def git(*words):
        return subprocess.check_output(["git", "-C", repo, *words], text=True)

    git("init", "--quiet")
    agent = put_in_front(
        "--", Path(sys.executable).with_name("mcp-server-git"), "--repository", repo
    )
    at = {"repo_path": str(repo)}
    for name in "ab":
        (repo / name).write_text(name)
        git("add", name)
        committed, log = agent(("git_commit", at | {"message": "Add a file"}), ("git_log", at))
        assert (committed.is_error, "Add a file" in said(log)) == (False, True)
    assert git("rev-list", "--count", "HEAD") == "1\n"


def test_filesystem(box, put_in_front):
    (file := box.folder / "work/notes.txt").write_text("one\n")
    agent = put_in_front("--", NODE_MODULES / ".bin/mcp-server-filesystem", file.parent)
    edit = "edit_file", {"path": str(file), "edits": [{"oldText": "one", "newText": "one more"}]}
    first, second, read = agent(edit, edit, ("read_text_file", {"path": str(file)}))
    assert first.structured_content == second.structured_content is not None
    assert said(read) == file.read_text() == "one more\n"
    findings = [
        each for each in json.loads(box.cli("doctor", "--json").out) if each["check"] == "mcp"
    ]
    assert [each["status"] for each in findings] == ["ok"]


def test_memory(box, put_in_front):
    file = box.folder / "work/memory.jsonl"
    agent = put_in_front(
        "--env", f"MEMORY_FILE_PATH={file}", "--", NODE_MODULES / ".bin/mcp-server-memory"
    )

    def entity(name):
        return {"entities": [{"name": name, "entityType": "note", "observations": []}]}

    agent(
        ("create_entities", entity("a")),
        ("delete_entities", {"entityNames": ["a"]}),
        ("create_entities", entity("a")),
    )
    box.dispatch()
    for number in range(40):
        box.record("create_entities", number, entity(str(number)))
    box.comes_to_rest()
    kept = [json.loads(line)["name"] for line in file.read_text().splitlines()]
    assert sorted(kept) == sorted(map(str, range(40)))
