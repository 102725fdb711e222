import re
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest

from tests.support.api import new_token
from tests.support.kinds import charge_kind, http_kind

WITH_REFERENCE = {
    "type": "object",
    "properties": {"item": {"$ref": "#/$defs/item"}},
    "$defs": {"item": {"type": "integer"}},
}


@pytest.fixture(autouse=True)
def catalog(box):
    box.apply(charge=charge_kind(), order=http_kind(schema=WITH_REFERENCE))


def test_a_token_sees_each_kinds_real_schema(api):
    document = api.client("agent").get("/openapi.json").json()
    body = document["paths"]["/v1/tools/order"]["post"]["requestBody"]["content"][
        "application/json"
    ]
    validator = jsonschema_rs.validator_for(body["schema"] | {"components": document["components"]})
    assert [validator.is_valid({"item": item}) for item in (1, "one")] == [True, False]
    assert "/v1/tools/order" not in api.client().get("/openapi.json").text


def test_the_docs_page_needs_nothing_from_elsewhere(api):
    client = api.client()
    assets = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', client.get("/docs").text)
    assert [("//" in asset, client.get(f"/{asset}").status_code) for asset in assets] == [
        (False, 200)
    ] * 3


@pytest.mark.thorough
def test_schemathesis_finds_no_500(box, api, tmp_path):
    box.record()
    token = new_token(box, "agent", "approver", "operator")
    command = [Path(sys.prefix, "apart/bin/schemathesis"), "run", f"{api.url}/openapi.json"]
    command += ["-H", f"Authorization: Bearer {token}", "--seed", "1", "--max-examples", "3"]
    command += [
        "--checks",
        "not_a_server_error,response_schema_conformance,content_type_conformance",
    ]
    command += ["--phases", "coverage,fuzzing"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout[-6000:]
    assert int(re.search(r"(\d+) generated", ran.stdout)[1]) > 300
