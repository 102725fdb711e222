"""Find the machine's own PostgreSQL server programs."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from oncebox.errors import OnceboxError

OLDEST_VERSION = 14
# Debian, Red Hat, Alpine and Homebrew all keep the server off the PATH.
_USUAL_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "usr/libexec/postgresql*",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
)
_INSTALL_COMMANDS = {
    "apt-get": "sudo apt-get install postgresql",
    "dnf": "sudo dnf install postgresql-server",
    "brew": "brew install postgresql@17",
}


def find_programs(version: int | None = None) -> Path:
    """The folder with `initdb` and `postgres`, of the given major version or else the newest."""
    found = {_major_version(folder): folder for folder in reversed(list(_folders()))}
    wanted = version or max([OLDEST_VERSION, *found])
    if wanted in found:
        return found[wanted]
    install = next(
        (command for tool, command in _INSTALL_COMMANDS.items() if shutil.which(tool)),
        "micromamba install -c conda-forge postgresql",
    )
    missing = f"{version}, which wrote this data," if version else f"{OLDEST_VERSION} or later"
    raise OnceboxError(
        f"The PostgreSQL server {missing} is not installed. Install it with `{install}`, "
        "set ONCEBOX_POSTGRES_BIN to its bin folder, or set ONCEBOX_DATABASE_URL to use another."
    )


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("ONCEBOX_POSTGRES_BIN"):
        candidates = [Path(chosen).resolve()]
    else:
        on_path = shutil.which("initdb")
        candidates = [Path(on_path).resolve().parent] if on_path else []
        candidates += [folder for pattern in _USUAL_FOLDERS for folder in Path("/").glob(pattern)]
    return (c for c in candidates if (c / "initdb").exists() and (c / "postgres").exists())


def _major_version(folder: Path) -> int:
    answer = subprocess.run([folder / "postgres", "--version"], capture_output=True, text=True)
    number = re.search(r"\d+", answer.stdout)
    return int(number.group()) if number else 0
