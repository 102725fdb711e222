"""`oncebox wrap`, on hosts' files as people keep them."""

import json
import re
import stat

import pytest
from mcp import Client, StdioServerParameters

from tests.support.box import run_cli
from tests.support.mcp import CREATE, calls, said

VS_CODE = """{
\t// Asked for at first use.
\t"inputs": [{"id": "pat", "type": "promptString", "password": true}],
\t"servers": {
\t\t"git (main)": {"type": "stdio", "command": "uvx", "args": [
\t\t\t"mcp-server-git", /* not // a comment's end */ "--repository", "${workspaceFolder}",
\t\t]},
\t\t"remote": {"type": "http", "url": "https://mcp.example/a?k=s3cret", "headers": {"X-Key": "${input:pat}"}},
\t\t"signed-in": {"type": "http", "url": "https://mcp.example/b"},
\t},
}
"""
FILES = {
    "VS Code": VS_CODE,
    "VS Code's settings": '{"editor.tabSize": 2, "mcp": {"servers": {"m": {"command": "npx", "args": []}}}}',
    "Claude Desktop": json.dumps(
        {"mcpServers": {"ñ": {"command": "C:\\My Tools\\a.exe", "env": {"TOKEN": "s3cret"}}}},
        indent=2,
    ),
    "Claude Code": json.dumps(
        {
            "numStartups": 3,
            "projects": {"/p": {"mcpServers": {"db": {"command": "db", "args": ["--", "x"]}}}},
        }
    ),
    "Cursor": '{"mcpServers": {"line": {"command": "npx -y \'a b\'"}, "local": {"url": "http://localhost:3000/mcp"}}}',
}


def parsed(text):
    return json.loads(re.sub(r",(\s*[]}])", r"\1", re.sub(r"/\*.*?\*/|\t//.*", "", text)))


@pytest.fixture
def wrap(tmp_path):
    (url_file := tmp_path / "url").write_text("postgresql://a:db-password@localhost/b")
    return lambda *flags: run_cli(
        "wrap", tmp_path / "mcp.json", "--database-url-file", url_file, *flags
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("host", FILES)
def test_wrapping_twice_and_undoing_gives_the_same_bytes(tmp_path, wrap, host, encoding):
    (file := tmp_path / "mcp.json").write_bytes(
        before := FILES[host].replace("\n", "\r\n").encode(encoding)
    )
    file.chmod(0o640)
    assert "Put a gateway" in wrap().out
    once, backup = file.read_bytes(), tmp_path / "mcp.json.oncebox-backup"
    assert ("already" in wrap().out, file.read_bytes(), backup.read_bytes()) == (True, once, before)
    text = once.decode(encoding)
    assert (text.count("s3cret"), "db-password" in text) == (FILES[host].count("s3cret"), False)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, backup)] == [0o640] * 2
    assert (wrap("--undo").code, file.read_bytes()) == (0, before)


def test_only_the_servers_change_and_later_edits_survive_an_undo(tmp_path, wrap):
    (file := tmp_path / "real.json").write_text(VS_CODE)
    (tmp_path / "mcp.json").symlink_to(file)
    assert "Left signed-in alone: its host may sign in" in wrap("--observe").out
    git, remote, _ = parsed(text := file.read_text())["servers"].values()
    assert (git["args"][:2], git["args"][4:8]) == (
        ["gateway", "git__main_"],
        ["--observe", "--", "uvx", "mcp-server-git"],
    )
    assert (
        remote["type"],
        remote["env"]["ONCEBOX_HEADER_X-Key"],
        "s3cret" in str(remote["args"]),
    ) == ("stdio", "${input:pat}", False)
    assert ("// Asked for" in text, "/* not" in text) == (True, True)
    file.write_text(text.replace("promptString", "pickString"))
    wrap("--undo")
    assert parsed(file.read_text()) == parsed(VS_CODE.replace("promptString", "pickString"))


def test_a_server_added_later_costs_no_backup_comment_or_path(tmp_path, wrap):
    before = """{"servers": {
"数据": {"command": "${userHome}/My Tools/server"},
"文件": {"command": "a", "args": [ /* first */ "b"]},
"site": {"url": "http://localhost:1" // ours
}}}"""
    (file := tmp_path / "mcp.json").write_text(before)
    wrap()
    text = file.read_text()
    assert len(set(re.findall(r'"gateway", "(\w+)"', text))) == 3
    file.write_text(text.replace('"site":', '"new": {"command": "n"}, "site":'))
    assert (wrap().code, wrap("--undo").code) == (0, 0)
    for kept in ('"${userHome}/My Tools/server"', '[ /* first */ "b"]', "// ours\n"):
        assert kept in file.read_text()
    assert (tmp_path / "mcp.json.oncebox-backup").read_text() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b'{"mcpServers": {\n"a": {}\n"b": {}}}', "line 3, a comma or } is missing"),
        ('{"mcpServers": {“a”: {}}}'.encode(), "'“' is no part of JSON"),
        (b'{"mcpServers": {"a": {"command": "C:\\Users"}}}', "for a backslash"),
        (b'{"mcpServers": {"a": {}, "a": {}}}', "'a' is given twice"),
        (b'{"mcpServers": {"\xe9": {}}}', "not UTF-8"),
        (b'{"name": "a-package"}', "has no server under"),
        (b'{"a":' * 100_000, "a value is missing or wrong"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_left_alone(tmp_path, wrap, content, cause):
    (file := tmp_path / "mcp.json").write_bytes(content)
    ran = wrap()
    assert (ran.code, cause in ran.err, file.read_bytes()) == (1, True, content), ran.err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["mcp.json", "url"]


def test_a_wrapped_entry_starts_and_finds_the_database_from_any_folder(box, tracker, monkeypatch):
    monkeypatch.chdir(box.folder)
    servers = {
        "by command": {"command": tracker.command[0], "args": tracker.command[1:]},
        "by url": tracker.listen().section,
    }
    (file := box.folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    assert "has a password" in box.cli("wrap", file).err
    assert "run `oncebox up`" in run_cli("wrap", file).err
    (box.folder / ".oncebox").mkdir()
    (box.folder / ".oncebox/url").write_text(box.url)
    assert run_cli("wrap", file).code == 0
    entries = json.loads(file.read_text())["mcpServers"].values()
    told = [
        said(*calls(Client(StdioServerParameters(**each, cwd="/")), (CREATE, {"title": "a"})))
        for each in entries
    ]
    assert (told, box.counts()) == (["Opened #1.", "Opened #2."], {"done": 2})
