"""Keep each dispatcher's last commit in a file, where no restore of the database can take it back.

A dispatcher locks its own file for as long as it lives. The next one to start reads those that are free.
"""

import asyncio
import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from oncebox._postgres.database import Database
from oncebox_core.operations import rewinding
from oncebox_core.operations.rewinding import LastWord
from oncebox_core.store.rewinds import gaps
from oncebox_dispatcher.telemetry.logs import log

# Every write has this length, so that one call replaces the whole file.
_FILE_BYTES = 512


class CommitFile:
    """Without a `folder`, nothing is kept."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
        self._replaced: list[Path] = []

    async def take_over(self, database: Database, name: str, lease_seconds: float) -> None:
        """Hold the database to what earlier dispatchers committed. It does so once."""
        if self._folder is None or self._file:
            return
        folder = self._folder / await database.run_async(gaps.database_name)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / "lock").open("ab") as turn, ExitStack() as files:
                await asyncio.to_thread(fcntl.flock, turn, fcntl.LOCK_EX)
                words = {path: _read(files, path) for path in folder.glob("*.json")}
                left = {path: word for path, word in words.items() if word}
                await database.run_async(rewinding.take_over, list(left.values()), lease_seconds)
                self._file = (folder / f"{name.replace('/', '-')}.json").open("wb", buffering=0)
                fcntl.flock(self._file, fcntl.LOCK_EX)
                self._replaced = list(left)
        except OSError as error:
            self._folder = None
            log.error(
                "a restore could go unnoticed; set ONCEBOX_STATE_DIR to a lasting folder",
                error=f"{error.filename}: {error.strerror}",
            )

    def write(self, word: LastWord) -> None:
        """A later commit covers the earlier dispatchers' too, so their files then go."""
        if self._file is None:
            return
        with suppress(OSError):
            os.pwrite(self._file.fileno(), msgspec.json.encode(word).ljust(_FILE_BYTES), 0)
            if word.has_stopped or self._replaced:
                os.fsync(self._file.fileno())
            while self._replaced:
                self._replaced.pop().unlink(missing_ok=True)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _read(files: ExitStack, path: Path) -> LastWord | None:
    """Returns None for the file of a dispatcher that is alive, or that never committed."""
    with suppress(BlockingIOError, FileNotFoundError, msgspec.DecodeError):
        file = files.enter_context(path.open("rb"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return msgspec.json.decode(file.read(), type=LastWord)
    return None
