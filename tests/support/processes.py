"""Real processes, each in a session of its own and with its output in a log."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress

from tests.support.waiting import until

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "oncebox_service.cli",
        "oncebox_service.processes",
        "oncebox_dispatcher.dispatcher",
        "oncebox_dispatcher.relay",
        "oncebox_service.server",
        "oncebox_dispatcher.outbound.mcp_sessions",
        "oncebox_service.postgres",
    ]
)


class _Logged:
    @property
    def log(self):
        return self._log.read_text()

    def await_log(self, text):
        until(lambda: text in self.log or self.poll() is not None, lambda: self.log)
        assert text in self.log, self.log
        return self

    def stop(self):
        self.send_signal(signal.SIGTERM)
        return self.wait(60)

    def destroy(self):
        if self.poll() is None:
            with suppress(ProcessLookupError):  # It may not have its session yet.
                os.killpg(self.pid, signal.SIGKILL)
            self.kill()
            self.wait()


class Process(_Logged, subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("wb") as file:
            super().__init__(command, stdout=file, stderr=file, start_new_session=True, **options)


class Forked(_Logged):
    """An `oncebox` command, forked after its imports, which take two seconds each time."""

    def __init__(self, arguments, log, env, cwd):
        self._log = log
        log.touch()
        self._process = _FORKS.Process(target=_run, args=(arguments, log, dict(env), cwd))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self.poll()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(arguments, log, env, cwd):
    from oncebox_service import cli

    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = ["oncebox", *arguments]
    cli.main()
