"""Runs an agent in a process of its own."""

import json
import os
import subprocess
import sys

from tests.support.paths import ROOT

OFFLINE = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "OTEL_SDK_DISABLED": "true",
}


def play_apart(framework, box, *arguments):
    """Two frameworks pin libraries that clash with the rest, so each has its own environment."""
    python = (
        ROOT / ".venv" / framework / "bin/python"
        if framework in ("adk", "crewai")
        else sys.executable
    )
    variables = os.environ | OFFLINE | {"HOME": str(box.folder), "ONCEBOX_DATABASE_URL": box.url}
    ran = subprocess.run(
        [python, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr[-5000:]
    return json.loads(ran.stdout.splitlines()[-1])
