"""POSTs a second, each with a new key, from wrk over 32 connections."""

import re
import socket
import subprocess
import sys
import time

from benchmarks.contenders import charge_kind
from benchmarks.rig import ONCEBOX, running, spread, sql
from oncebox_service.postgres import free_port

SCRIPT = """
local count = 0
request = function()
    count = count + 1
    local headers = {["Authorization"] = "Bearer TOKEN", ["Idempotency-Key"] = "PREFIX-" .. count}
    return wrk.format("POST", nil, headers, '{"customer_id": "C", "amount": 1780, "currency": "MXN"}')
end
"""


def posts_per_second(rig, port, token, seconds):
    script = rig.folder / "post.lua"
    script.write_text(SCRIPT.replace("TOKEN", token).replace("PREFIX", str(time.time_ns())))
    target = f"http://127.0.0.1:{port}/v1/tools/charge"
    report = subprocess.check_output(
        ["wrk", "-t1", "-c32", f"-d{seconds}", "-s", script, target], text=True
    )
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec: +(\S+)", report)[1])


def await_port(port):
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)


def run(rig, repeats, count):
    with rig.database() as url:
        rig.outbox(url, charge=charge_kind(rig.provider_url))
        sql(url, "CREATE TABLE bare (id bigserial PRIMARY KEY, key text UNIQUE, payload jsonb)")
        create = [*ONCEBOX, "token", "create", "bench", "--role", "agent", "--database-url", url]
        token = subprocess.check_output(create, text=True).strip()
        ports = free_port(), free_port()
        with (
            running(
                [*ONCEBOX, "serve", "--port", str(ports[0])],
                ONCEBOX_DATABASE_URL=url,
                ONCEBOX_LOG_LEVEL="warning",
            ),
            running([sys.executable, "-m", "benchmarks.bare_api", url, str(ports[1])]),
        ):
            for port in ports:
                await_port(port)
                posts_per_second(rig, port, token, 2)
            runs = [
                [posts_per_second(rig, port, token, 5) for port in ports] for _ in range(repeats)
            ]
    ours, bare = zip(*runs, strict=True)
    print("Record over HTTP")
    print(f"  Oncebox: {spread(ours)} POSTs/s")
    print(
        f"  Bare FastAPI: {spread(bare)} POSTs/s; Oncebox is {spread([a / b for a, b in runs], 2)} times this"
    )
