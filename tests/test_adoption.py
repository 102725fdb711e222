"""The example's README, typed line by line. Each output has at least what the README shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.paths import ROOT


def test_an_agent_is_observed_and_then_enforced_as_its_readme_says(box, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/adoption", box.folder / "adoption"))
    box.dispatch()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = os.environ | {"ONCEBOX_DATABASE_URL": box.url, "PATH": path}
    steps = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", Path("README.md").read_text(), re.MULTILINE)
    for command, shown in steps:
        program, *arguments = command.split()
        if program == "oncebox":
            ran = box.cli(*arguments)
            code, said = ran.code, ran.out + ran.err
        else:
            ran = subprocess.run(command.split(), env=variables, capture_output=True, text=True)
            code, said = ran.returncode, ran.stdout + ran.stderr
        assert (code, shown.strip() in said) == (0, True), f"{command}\n{said}"
    assert Path("ledger.txt").read_text() == "ORD-1 500\nORD-1 500\nORD-2 45000\n"
