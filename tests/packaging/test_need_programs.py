"""The script by which `make` installs the programs that are missing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "need-programs"
# Like a real package manager, this one fails while another is at work.
INSTALLER = """#!/bin/sh
cd "$(dirname "$0")"
mkdir busy || exit 1
sleep 0.3
for package; do :; done
echo "$package" >> installed
rmdir busy
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "micromamba").write_text(INSTALLER)
    (tmp_path / "micromamba").chmod(0o755)
    (tmp_path / "installed").touch()
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    return lambda name: subprocess.Popen([SCRIPT, "--conda", name], env=os.environ | {"PATH": path})


def test_a_postgresql_that_is_there_is_not_installed_again(start, tmp_path):
    assert start("postgres").wait() == 0
    assert (tmp_path / "installed").read_text() == ""


def test_installs_that_start_at_once_take_turns(start, tmp_path):
    both = [start("first-program"), start("second-program")]
    assert [each.wait() for each in both] == [0, 0]
    assert sorted((tmp_path / "installed").read_text().split()) == [
        "first-program",
        "second-program",
    ]
