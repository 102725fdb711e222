"""Run a command, and start it anew whenever a catalog or a Python file changes."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from oncebox_service.terminal import complain, say

_COMMAND = (sys.executable, "-m", "oncebox_service")
_WATCHED, _LOOK_SECONDS = (".py", ".yaml", ".yml", ".json"), 0.3
_PASSED_OVER = ("__pycache__", "node_modules", "site-packages")


def run_reloading(serving: Sequence[str], applying: Sequence[str], file: Path, url: str) -> None:
    """A change that cannot be applied leaves the running process as it is. This returns only by a signal."""
    # Python would take a file's cached bytecode for a change of equal size within the same second.
    env = os.environ | {"ONCEBOX_DATABASE_URL": url, "PYTHONDONTWRITEBYTECODE": "1"}
    seen = _stamps(folder := file.parent)
    while True:
        # In a session of its own, it gets only our signal, and not the terminal's as well.
        with subprocess.Popen([*_COMMAND, *serving], env=env, start_new_session=True) as server:
            try:
                while True:
                    seen = _await_change(folder, seen, server)
                    if not file.exists() or subprocess.call([*_COMMAND, *applying], env=env) == 0:
                        break
                    complain("Nothing has changed. Mend the file, and it is tried again.")
                say("Restarting, once the calls under way have ended.")
            finally:
                server.terminate()
                server.wait()


def _await_change(
    folder: Path, seen: dict[Path, int], server: subprocess.Popen[bytes]
) -> dict[Path, int]:
    has_ended = server.returncode is not None
    while (now := _stamps(folder)) == seen:
        time.sleep(_LOOK_SECONDS)
        if server.poll() is not None and not has_ended:
            has_ended = True
            complain("The server has stopped. It starts again when a file changes.")
    return now


def _stamps(folder: Path) -> dict[Path, int]:
    stamps = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if each[0] != "." and each not in _PASSED_OVER]
        for path in (Path(parent, name) for name in names if name.endswith(_WATCHED)):
            with suppress(OSError):  # An editor may be replacing it just now.
                stamps[path] = path.stat().st_mtime_ns
    return stamps
