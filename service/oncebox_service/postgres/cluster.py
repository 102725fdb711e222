"""A private PostgreSQL cluster in a folder.

It listens on loopback alone and takes only a random password, kept where only its owner can read.
"""

import fcntl
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import psycopg

from oncebox._postgres.database import PRIVATE_URL_FILE
from oncebox.errors import OnceboxError
from oncebox_service.postgres.programs import find_programs

_PATIENCE_SECONDS = 120


class Cluster:
    """Use it with `with`. Its data stays in `folder` between runs."""

    def __init__(self, folder: Path, settings: Mapping[str, str] | None = None) -> None:
        self.folder = folder.absolute()
        self._data = self.folder / "data"
        self._url_file = self.folder / PRIVATE_URL_FILE
        self._log = self.folder / "postgres.log"
        self._settings = dict(settings or {})
        self._server: subprocess.Popen[bytes] | None = None
        self._cleanup = ExitStack()

    @property
    def url(self) -> str:
        return self._url_file.read_text(encoding="utf-8").strip()

    def __enter__(self) -> Self:
        version_file = self._data / "PG_VERSION"
        with ExitStack() as cleanup:
            try:
                exists = version_file.exists()
                self._programs = find_programs(int(version_file.read_text()) if exists else None)
                cleanup.enter_context(self._own_folder())
            except OSError as error:
                raise OnceboxError(
                    f"Cannot keep a database in {self.folder}: {error.strerror}. "
                    "Run from a folder of your own, or set ONCEBOX_DATABASE_URL."
                ) from None
            if not version_file.exists():
                self._create()
            cleanup.callback(self.stop)
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextmanager
    def _own_folder(self) -> Iterator[None]:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self.folder.chmod(0o700)
        (self.folder / ".gitignore").write_text("*\n")
        with (self.folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OnceboxError(
                    f"Another `oncebox up` is using {self.folder}. Stop it first, "
                    "or add a worker beside it with `oncebox dispatch`."
                ) from None
            yield

    def _create(self) -> None:
        """The cluster is built aside and renamed, so that an interruption leaves none half made."""
        draft = self.folder / "data.new"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        if account := _unprivileged_account():
            os.chown(draft, account.pw_uid, account.pw_gid)
        password = secrets.token_hex(24)
        initdb = ["-U", "postgres", "-A", "reject", "-E", "UTF8", "--locale=C"]
        if self._settings.get("fsync") == "off":
            initdb.append("--no-sync")
        self._finish(self._spawn(["initdb"], draft, initdb))
        single_user = self._spawn(["postgres", "--single"], draft, ["postgres"])
        self._finish(single_user, f"ALTER ROLE postgres PASSWORD '{password}'\n")
        (draft / "pg_hba.conf").write_text("host all all 127.0.0.1/32 scram-sha-256\n")
        self._write_url(password, free_port())
        draft.rename(self._data)

    def start(self) -> None:
        if self._answers():  # An earlier run was killed and left its server running.
            return
        saved = urlsplit(self.url)
        port = free_port(saved.port or 0)
        self._write_url(saved.password or "", port)
        settings = {"port": port, "listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        # A failed statement is logged with its values, and those are payloads.
        settings |= {"log_min_error_statement": "panic", "log_error_verbosity": "terse"}
        options = [f"--{name}={value}" for name, value in (settings | self._settings).items()]
        self._server = self._spawn(["postgres"], self._data, options)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._answers():
            if self._server.poll() is not None or time.monotonic() > deadline:
                raise self._failure()
            time.sleep(0.05)

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        """SIGINT is PostgreSQL's fast shutdown. SIGQUIT is as good as a crash."""
        if self._server is not None:
            self._server.send_signal(how)
            self._server.communicate()
            self._server = None
        elif self._answers():
            pid_file = self._data / "postmaster.pid"
            os.kill(int(pid_file.read_text().split()[0]), how)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while pid_file.exists() and time.monotonic() < deadline:
                time.sleep(0.05)

    def _answers(self) -> bool:
        with suppress(psycopg.OperationalError), psycopg.connect(self.url, connect_timeout=2):
            return True
        return False

    def _write_url(self, password: str, port: int) -> None:
        draft = self._url_file.with_suffix(".new")
        draft.touch(mode=0o600)
        with draft.open("w", encoding="utf-8") as file:
            file.write(f"postgresql://postgres:{password}@127.0.0.1:{port}/postgres\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._url_file)

    def _spawn(self, command: list[str], data: Path, options: list[str]) -> subprocess.Popen[bytes]:
        with ExitStack() as handles:
            log = handles.enter_context(self._log.open("ab"))
            as_user: dict[str, Any] = {}
            if account := _unprivileged_account():
                # PostgreSQL will not run as root, and no other user can walk root's folders.
                # An open handle on the data folder lets the server in, and no further.
                handle = os.open(data, os.O_RDONLY)
                handles.callback(os.close, handle)
                data = Path(f"/proc/self/fd/{handle}")
                as_user = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
                as_user["pass_fds"] = [handle]
            return subprocess.Popen(
                [self._programs / command[0], *command[1:], "-D", data, *options],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd="/",
                env={"PATH": os.defpath, "LC_ALL": "C"},
                start_new_session=True,  # Ctrl-C must let the dispatcher settle first.
                **as_user,
            )

    def _finish(self, program: subprocess.Popen[bytes], script: str = "") -> None:
        program.communicate(script.encode())
        if program.returncode:
            raise self._failure()

    def _failure(self) -> OnceboxError:
        last_lines = self._log.read_text(errors="replace").strip().splitlines()[-4:]
        return OnceboxError(
            "\n".join([f"PostgreSQL did not start. {self._log} ends:", *last_lines])
        )


def _unprivileged_account() -> pwd.struct_passwd | None:
    if os.geteuid() != 0:
        return None
    try:
        return pwd.getpwnam("postgres")
    except KeyError:
        return pwd.getpwnam("nobody")


def free_port(preferred: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", preferred))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port
