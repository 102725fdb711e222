"""One long working session: for each real server, how to start it and what a host asks of it."""

import sqlite3
import subprocess
import sys
from pathlib import Path

from tests.support.mcp import NODE_MODULES
from tests.support.paths import ROOT

WHEN = "2026-01-01T00:00:00+0000"
ENV = {"GIT_AUTHOR_DATE": WHEN, "GIT_COMMITTER_DATE": WHEN, "NODE_NO_WARNINGS": "1"}
ENV |= {"HTTPS_PROXY": "http://proxy.example:3128", "NODE_EXTRA_CA_CERTS": "/dev/null"}
ENV |= {
    f"GIT_{who}_{what}": "a@example.com"
    for who in ("AUTHOR", "COMMITTER")
    for what in ("NAME", "EMAIL")
}
LIST = ["tools/list", {}]


def call(name, /, **arguments):
    return ["tools/call", {"name": name, "arguments": arguments}]


def git(work, *words):
    return subprocess.check_output(["git", "-C", work / "repo", *words], text=True, env=ENV)


def prepare(work):
    for folder in ("repo", "files"):
        (work / folder).mkdir(parents=True)
    git(work, "init", "--quiet", "--initial-branch=main")
    git(work, "commit", "--quiet", "--allow-empty", "--message=First")
    (work / "ledger").touch()


def servers(work, slow_seconds):
    at, files, node = {"repo_path": str(work / "repo")}, work / "files", NODE_MODULES / ".bin"
    entity = {"entities": [{"name": "Ana", "entityType": "person", "observations": []}]}

    def edit(text):
        return ["write", {"path": str(work / "repo/a.txt"), "text": text}]

    def write(name, content):
        return call("write_file", path=str(files / name), content=content)

    steps = {
        "git": [
            call("git_create_branch", **at, branch_name="feat"),
            *(call("git_checkout", **at, branch_name=name) for name in ("feat", "main", "feat")),
            *(
                step
                for text in "AB"
                for step in (
                    edit(text),
                    call("git_add", **at, files=["a.txt"]),
                    call("git_commit", **at, message="Work"),
                )
            ),
            call("git_checkout", **at, branch_name="nowhere"),
            call("git_status", **at),
            LIST,
        ],
        "filesystem": [
            LIST,
            *(write("a.txt", text) for text in "ABA"),
            write("new/b.txt", "B"),
            call("create_directory", path=str(files / "new")),
            write("new/b.txt", "B"),
            write("large.txt", "A line of text.\n" * 23_000),
            call(
                "edit_file",
                path=str(files / "large.txt"),
                edits=[{"oldText": "A line", "newText": "One"}],
            ),
            call("read_text_file", path=str(files / "large.txt")),
            call("write_file", path=5),
            call("no_such_tool"),
        ],
        "memory": [
            LIST,
            call("create_entities", **entity),
            call("delete_entities", entityNames=["Ana"]),
            call("create_entities", **entity),
            call("add_observations", observations=[{"entityName": "Bob", "contents": ["x"]}]),
            call("read_graph"),
        ],
        "sqlite": [
            LIST,
            insert := call("write_query", query="INSERT INTO t VALUES (1)"),
            call("create_table", query="CREATE TABLE t (n int)"),
            *[insert, call("read_query", query="SELECT count(*) FROM t")] * 2,
            *[call("append_insight", insight="It grows")] * 2,
            ["resources/read", {"uri": "memo://insights"}],
            ["prompts/get", {"name": "mcp-demo", "arguments": {"topic": "wood"}}],
        ],
        "everything": [
            LIST,
            ["prompts/list", {}],
            ["resources/list", {}],
            ["resources/read", {"uri": "demo://resource/static/document/features.md"}],
            ["resources/read", {"uri": "demo://nothing"}],
            ["prompts/get", {"name": "args-prompt", "arguments": {"city": "Lima"}}],
            [
                "completion/complete",
                {
                    "ref": {"type": "ref/prompt", "name": "completable-prompt"},
                    "argument": {"name": "department", "value": "E"},
                },
            ],
            call("trigger-long-running-operation", duration=0.3, steps=3),
            call("get-tiny-image"),
            call("get-structured-content", location="Chicago"),
            call("get-roots-list"),
            *[call("trigger-sampling-request", prompt="Hello")] * 2,
            call("trigger-elicitation-request"),
            call("get-env"),
        ],
        "workshop": [
            ["listen", {}],
            call("ship", region="Zürich"),
            LIST,
            call("saw", board="oak", seconds=slow_seconds),
            ["cancel", call("saw", board="elm", seconds=60)[1]],
            *[call("paint")] * 2,
            *(call("photograph", size=size) for size in (50_000, 3_000_000, 50_000)),
            call("buy_tool"),
            call("drill"),
            LIST,
            ["resources/read", {"uri": "plans://shelf"}],
            ["prompts/get", {"name": "order", "arguments": {"wood": "oak"}}],
            [
                "completion/complete",
                {
                    "ref": {"type": "ref/prompt", "name": "order"},
                    "argument": {"name": "wood", "value": "o"},
                },
            ],
        ],
    }
    commands = {
        "git": [Path(sys.executable).with_name("mcp-server-git")],
        "filesystem": [node / "mcp-server-filesystem", files],
        "memory": [node / "mcp-server-memory"],
        "sqlite": [ROOT / ".venv/apart/bin/mcp-server-sqlite", "--db-path", work / "db.sqlite"],
        "everything": [node / "mcp-server-everything"],
        "workshop": [
            sys.executable,
            "-PW",
            "ignore",
            ROOT / "tests/support/mcp_workshop.py",
            work / "ledger",
        ],
    }
    env = ENV | {"MEMORY_FILE_PATH": str(work / "memory.jsonl")}
    return {
        name: {
            "command": list(map(str, commands[name])),
            "env": env,
            "steps": steps[name],
            "root": files.as_uri(),
        }
        for name in steps
    }


def final_state(work):
    files = [*(work / "files").rglob("*.txt"), work / "memory.jsonl", work / "ledger"]
    state = {path.name: path.read_text() for path in files if path.exists()}
    state["git"] = git(work, "log", "--all", "--format=%H %D %s")
    with sqlite3.connect(work / "db.sqlite") as database:
        return state | {"sqlite": list(database.iterdump())}
