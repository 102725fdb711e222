import json

import pytest
from ruamel.yaml import YAML

from oncebox.shared.schemas import PayloadSchema
from oncebox_service.mcp.importing import ServerSection, catalog_schema
from tests.support.box import run_cli
from tests.support.kinds import kind
from tests.support.mcp import CREATE, NODE_MODULES, agent_of, create_kind, start_gateway
from tests.support.paths import ROOT

SECRET = "hunter2-secret"
TEXT = {"type": "string"}
ODD = {
    "$schema": "https://example.com/own-dialect",
    "type": "object",
    "properties": {
        "a": {
            "type": "string",
            "nullable": True,
            "format": "jira-key",
            "required": True,
            "label": "A",
        },
        "b": {"type": "any", "pattern": "(", "$ref": "https://example.com/b.json"},
        "pair": {"type": "array", "items": [TEXT, {"type": "integer", "format": "int32"}]},
        "free": {"type": "object"},
        "user": {"properties": {"name": TEXT}, "required": ["name", "id"]},
        "both": {"allOf": [{"$ref": "#/$defs/base"}, {"properties": {"y": TEXT}}]},
        "size": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "default": 1},
    },
    "$defs": {"base": {"properties": {"x": TEXT}}},
}


def imported(box, *arguments):
    ran = run_cli("import", "mcp", "tracker", *arguments)
    assert ran.code == 0, ran.err
    (path := box.folder / "imported.yaml").write_text(ran.out)
    applied = box.cli("apply", path)
    assert (applied.code, applied.err) == (0, "")
    return ran.out, YAML(typ="safe").load(ran.out)


def as_0_2_imported(box, tracker):
    text = (ROOT / "tests/release/0.2.0/imported.yaml").read_text()
    (path := box.folder / "old.yaml").write_text(
        text.replace("COMMAND", json.dumps(tracker.command))
    )
    assert box.cli("apply", path).code == 0


def test_odd_names_and_schemas_are_offered_as_they_are_and_pass_a_policy(box, tracker):
    names = ["a.b", "a_b", "a/b", "1st", "oncebox_status", "x" * 70, "x" * 71, "создать"]
    tools = [
        {"name": name, "description": "Yes: no\n# ${x}\0", "inputSchema": ODD} for name in names
    ]
    (tracker.folder / "tools").write_text(json.dumps(tools))
    text, catalog = imported(box, "--", *tracker.command)
    assert ("kinds" in catalog, catalog["mcp_servers"]["tracker"]["offer"]) == (False, "all")
    policy = (
        "    policy: [{name: one, when: tool.name == 'a/b', then: deny}, {name: rest, then: allow}]"
    )
    (path := box.folder / "imported.yaml").write_text(text + policy)
    assert box.cli("apply", path).code == 0
    box.dispatch()
    offered, *results = agent_of(box, start_gateway(box))(
        None, *((name, {"title": "a"}) for name in names)
    )
    assert [(each.name, each.input_schema) for each in offered] == [
        (name, ODD) for name in names[:2]
    ]
    assert [name for name, each in zip(names, results, strict=True) if each.is_error] == ["a/b"]
    assert len(box.outbox.guarded_kinds()) == len(names)


def test_a_catalog_that_0_2_imported_offers_what_it_did_and_goes_back_to_an_earlier_value(
    box, tracker
):
    as_0_2_imported(box, tracker)
    (tracker.folder / "tools").write_text(
        json.dumps(
            [{"name": n, "inputSchema": {"type": "object"}} for n in (CREATE, "search", "new")]
        )
    )
    box.dispatch()
    agent = agent_of(box, start_gateway(box, repeat_window=600))
    offered, new, *_ = agent(None, ("new", {}), *((CREATE, {"title": title}) for title in "aaba"))
    assert ([each.name for each in offered], new.is_error) == (["search", "wipe", CREATE], True)
    assert tracker.titles() == [*"aba"]


def test_an_odd_schema_is_made_comparable():
    schema = PayloadSchema(catalog_schema(ODD))
    fine = {"a": None, "b": 1, "pair": ["x", 1], "free": {"any": 1}, "both": {"x": "", "y": ""}}
    assert schema.faults(fine | {"user": {"name": "", "id": 1}}) == {}
    wrong = {"extra": 1, "pair": [1], "user": {"name": "", "id": 1, "more": 1}, "size": 0}
    assert schema.faults(wrong).keys() == {"a", "extra", "pair.0", "user.more", "size"}


def test_no_credential_is_written(box, tracker):
    words = ["--token", SECRET, f"--api-key={SECRET}", f"postgresql://me:{SECRET}@db/x", "a1" * 12]
    shell = ["/bin/sh", "-c", 'exec "$1" "$2" "$3" "$4"', "sh"]
    text, catalog = imported(
        box, "--env", f"GITHUB_PAT={SECRET}", "--", *shell, *tracker.command, *words
    )
    assert catalog["mcp_servers"]["tracker"]["command"][:8] == [*shell, *tracker.command]
    (tracker.folder / "authorization").write_text(f"Bearer {SECRET}")
    url = f"{tracker.listen().section['url']}?key={SECRET}"
    more, catalog = imported(box, "--url", url, "--header", f"Authorization: Bearer {SECRET}")
    assert catalog["mcp_servers"]["tracker"]["headers"] == {
        "Authorization": "Bearer ${TRACKER_TOKEN}"
    }
    assert (SECRET in text + more, "a1a1" in text) == (False, False)
    assert "answered 401. Check the credential" in run_cli("import", "mcp", "t", "--url", url).err


SERVER = {"command": ["x"], "reads": ["search"]}
MISTAKES = [
    ({}, create_kind(), "needs exactly one of: url, command"),
    (SERVER | {"headers": {"A": "b"}}, create_kind(), "This goes with url"),
    (SERVER | {"command": ["x", "{{ payload.title }}"]}, create_kind(), "no payload chooses this"),
    (SERVER | {"command": "npx server"}, create_kind(), "must be a list"),
    (SERVER | {"reads": [CREATE]}, create_kind(), "skip the gate"),
    (SERVER, create_kind(mcp={"server": "traker", "tool": "x"}), "Did you mean tracker?"),
    (
        SERVER,
        create_kind(facts={"f": {"mcp": {"server": "tracker", "tool": "wipe"}}}),
        "must only read",
    ),
    (SERVER, create_kind(lookup={"mcp": {"server": "tracker", "tool": "search"}}), "Add `found`"),
    (SERVER, create_kind([{"when": "reply.status == 1", "then": "done"}]), "status"),
    (SERVER, kind(mcp={"server": "tracker", "tool": "x"}), "MCP has no idempotency key"),
    (SERVER | {"offer": "all"}, create_kind(), "would skip this kind"),
    (SERVER | {"policy": []}, None, "for a server with `offer: all`"),
    (
        {"offer": "all", "policy": [{"name": "a", "when": "tool.nmae == 'x'", "then": "deny"}]},
        None,
        "Did you mean name",
    ),
    (SERVER | {"offer": "all", "env": {"A": "{{ connection.a }}"}}, None, "reads a connection"),
]


@pytest.mark.parametrize(("server", "kind", "words"), MISTAKES, ids=[each[2] for each in MISTAKES])
def test_check_explains_mistakes(tmp_path, server, kind, words):
    path = tmp_path / "oncebox.yaml"
    path.write_text(json.dumps({"mcp_servers": {"tracker": server}, "kinds": {"create": kind}}))
    ran = run_cli("check", path)
    assert (ran.code, words in ran.err) == (1, True), ran.err


def test_doctor_says_where_the_tools_have_drifted(box, tracker):
    as_0_2_imported(box, tracker)
    fields = {"title": {"type": "integer"}, "how": {"enum": ["a"]}, "project": TEXT, "due": TEXT}
    schema = {"type": "object", "properties": fields, "required": ["project"]}
    tools = [{"name": CREATE}, {"name": "search", "annotations": {"readOnlyHint": False}}]
    tools += [{"name": "picture"}, {"name": "merge"}]
    (tracker.folder / "tools").write_text(
        json.dumps([each | {"inputSchema": schema} for each in tools])
    )
    findings = json.loads(box.cli("doctor", "--json").out)
    assert {(each["status"], each["detail"]) for each in findings if each["check"] == "mcp"} == {
        ("problem", "issues.create of tracker now requires project."),
        ("problem", "issues.create of tracker now takes title as integer."),
        ("problem", "issues.create of tracker no longer takes owner."),
        ("problem", "tracker no longer lists wipe, so effects of wipe are held."),
        ("warning", "issues.create of tracker has a new argument, due."),
        ("warning", "issues.create of tracker has another schema for how than the catalog."),
        ("warning", "search of tracker is under `reads`, but says that it writes."),
        ("warning", "tracker no longer lists surroundings, which is under `reads`."),
        ("warning", "tracker has tools that the catalog does not offer: merge."),
    }


@pytest.mark.parametrize(
    "words",
    [
        ["--header", f"Authorization:Bearer {SECRET}"],
        ["-c", f"server --token {SECRET}"],
        ["-p", SECRET],
        ["-u", f"admin:{SECRET}"],
        ["--cookie", f"sid={SECRET}"],
        [f"root:{SECRET}@tcp(db)/shop"],
        [f"{SECRET}-padded-to-forty-characters=="],
    ],
)
def test_a_credential_among_the_arguments_becomes_a_variable(words):
    section = ServerSection("t")
    section.reach_by_command(["npx", "-y", "some/server@1.2.3", *words], ["MODE=string"])
    assert (SECRET in str(section.keys), SECRET in str(section.variables)) == (False, True)
    assert (section.keys["command"][2], section.keys["env"]["MODE"]) == (
        "some/server@1.2.3",
        "string",
    )


def test_a_credential_beside_a_variable_is_refused():
    for words in (
        ["--url", f"https://${{HOST}}/mcp?api_key={SECRET}"],
        ["x", f"pg://a:{SECRET}@${{HOST}}"],
    ):
        assert "Make that a variable too" in run_cli("import", "mcp", "t", *words).err


def test_dispatchers_send_a_real_servers_writes_one_at_a_time(box):
    """The memory server loses writes that overlap."""
    file = box.folder / "memory.jsonl"
    server = {
        "command": [str(NODE_MODULES / ".bin/mcp-server-memory")],
        "env": {"MEMORY_FILE_PATH": str(file), "PATH": "${PATH}"},
    }
    remember = kind(
        "at_most_once",
        schema={"type": "object"},
        mcp={"server": "memory", "tool": "create_entities"},
    )
    (path := box.folder / "oncebox.yaml").write_text(
        json.dumps({"mcp_servers": {"memory": server}, "kinds": {"remember": remember}})
    )
    assert box.cli("apply", path).code == 0
    box.dispatch(), box.dispatch()
    for number in range(40):
        box.record(
            "remember",
            number,
            {"entities": [{"name": str(number), "entityType": "note", "observations": []}]},
        )
    box.comes_to_rest()
    assert sorted(json.loads(line)["name"] for line in file.read_text().splitlines()) == sorted(
        map(str, range(40))
    )
