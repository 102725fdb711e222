"""Run, create and migrate PostgreSQL databases."""

import fcntl
import os
import pwd
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import psycopg

from oncebox.errors import OnceboxError
from oncebox.shared.database import PRIVATE_URL_FILE, connect, parse_url, render_url
from oncebox_migrations import UnsuitableDatabase, upgrade

# A private PostgreSQL cluster in a folder. It listens on loopback alone and takes only a random password,
# kept where only its owner can read.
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


def migrate(url: str, *, drain: bool = False) -> tuple[str | None, str | None]:
    """The schema's revision before and after."""
    engine = connect(url)
    try:
        return upgrade(engine, drain=drain)
    except UnsuitableDatabase as error:
        raise OnceboxError(str(error)) from None
    finally:
        engine.dispose()


@contextmanager
def throwaway_cluster() -> Iterator[Cluster]:
    settings = {"fsync": "off", "max_connections": "300"}
    with (
        tempfile.TemporaryDirectory(prefix="oncebox-") as folder,
        Cluster(Path(folder), settings) as cluster,
    ):
        yield cluster


@contextmanager
def throwaway_database(server_url: str, template_url: str | None = None) -> Iterator[str]:
    """The URL of a new database on that server, which is dropped afterwards."""
    name = f"oncebox_scratch_{secrets.token_hex(6)}"
    template = parse_url(template_url)["dbname"] if template_url else "template0"
    engine = connect(server_url).execution_options(isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name} TEMPLATE {template} ENCODING 'UTF8'")
    try:
        yield render_url(parse_url(server_url) | {"dbname": name})
    finally:
        with engine.connect() as connection:
            connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
        engine.dispose()
