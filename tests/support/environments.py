"""Virtual environments outside the checkout, made with uv."""

import os
import subprocess
import sys

# Tests replace the trusted authorities, but uv needs the real ones to reach a package index.
ENVIRONMENT = dict(os.environ)
RECORD = """
import oncebox
outbox = oncebox.Outbox()
print(outbox.tools("ORD-1", wait=0).call("charge", {"amount": 5}).receipt.outcome)
"""


def uv(*arguments):
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    return subprocess.run(command, env=ENVIRONMENT, check=True, stdout=subprocess.PIPE, text=True)


class Environment:
    def __init__(self, folder, *requirements):
        self.folder = folder
        uv("venv", "--python", sys.executable, folder)
        self.install(*requirements)

    def install(self, *requirements):
        uv("pip", "install", "--python", self.folder, *requirements)

    def packages(self):
        return list(self.folder.glob("lib/*/site-packages/*.dist-info"))

    def run(self, program, *arguments, url="", **variables):
        variables |= {"PATH": os.environ["PATH"], "ONCEBOX_DATABASE_URL": url}
        command = [self.folder / "bin" / program, *map(str, arguments)]
        return subprocess.run(command, env=variables, cwd="/", capture_output=True, text=True)
