"""What accepted effects cost an idle dispatcher, and how fast reports are taken."""

import base64
import hmac
import json
import re
import subprocess
import time
from itertools import count as counting

from benchmarks import history
from benchmarks.api import await_port, posts_per_second
from benchmarks.contenders import charge_kind, record_backlog
from benchmarks.growth import Stage
from benchmarks.rig import ONCEBOX, running, spread, sql
from oncebox_service.postgres import free_port

ACCEPTED, A_ROUND, SECONDS = 100_000, 15_000, 5
KEY = b"the signing secret of the benchmark"
RULE = {"kind": "charge", "reference": "{{ webhook.body.id }}", "then": "done"}
WEBHOOKS = {"bank": {"verify": {"standard_webhooks": "${BANK_SECRET}"}, "rules": [RULE]}}
SCRIPT = """
local lines = io.lines("REPORTS")
request = function()
    local at, signature, body = lines():match("(%S+) (%S+) (.*)")
    local headers = {["webhook-id"] = "msg", ["webhook-timestamp"] = at, ["webhook-signature"] = signature}
    return wrk.format("POST", nil, headers, body)
end
"""


def reports_per_second(rig, port, first):
    """Each is signed beforehand, and settles another effect."""
    reports, script, at = rig.folder / "reports", rig.folder / "report.lua", int(time.time())
    with reports.open("w") as file:
        for number in range(first, first + A_ROUND):
            body = json.dumps({"id": f"ORD-{number}"})
            signature = base64.b64encode(hmac.digest(KEY, f"msg.{at}.{body}".encode(), "sha256"))
            print(at, f"v1,{signature.decode()}", body, file=file)
    script.write_text(SCRIPT.replace("REPORTS", str(reports)))
    target = f"http://127.0.0.1:{port}/v1/webhooks/bank"
    said = subprocess.check_output(
        ["wrk", "-t1", "-c32", f"-d{SECONDS}", "-s", script, target], text=True
    )
    assert "Non-2xx" not in said, said
    return float(re.search(r"Requests/sec: +(\S+)", said)[1])


def run(rig, repeats, count):
    with rig.database() as url:
        http = {
            "url": f"{rig.provider_url}/instant",
            "replies": [{"when": "true", "then": "accepted"}],
        }
        rig.outbox(
            url,
            webhooks=WEBHOOKS,
            charge=charge_kind("", http=http, accepted={"reference": "{{ key }}"}),
        )
        stage = Stage(rig, url)
        for total in (1, ACCEPTED):
            record_backlog(url, total)
            with stage.dispatching():
                stage.until_none("proposed", "ready", "running")
                assert (
                    sql(url, "SELECT count(*) FROM oncebox.effect WHERE state = 'accepted'")
                    == total
                )
                cost = ", ".join(f"{value:.1f} {unit}" for unit, value in stage.idle_cost().items())
            print(f"Idle with {total:,} accepted: {cost}", flush=True)

        token, port = (
            history.command(url, "token", "create", "bench", "--role", "agent"),
            free_port(),
        )
        variables = {
            "ONCEBOX_DATABASE_URL": url,
            "BANK_SECRET": f"whsec_{base64.b64encode(KEY).decode()}",
        }
        with running(
            [*ONCEBOX, "serve", "--port", str(port), "--log-level", "warning"], **variables
        ):
            await_port(port)
            firsts = counting(1, A_ROUND)
            _, *runs = [
                (
                    reports_per_second(rig, port, next(firsts)),
                    posts_per_second(rig, port, token, SECONDS),
                )
                for _ in range(repeats + 1)
            ]
        assert sql(url, "SELECT count(*) FROM oncebox.report") == 0, "some reports settled nothing"
    print(f"Signed reports: {spread([a for a, _ in runs])} a second")
    print(f"  That is {spread([a / b for a, b in runs], 2)} times the rate of POST /v1/tools")
