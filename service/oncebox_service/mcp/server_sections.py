"""Write what `import` was told of a server as a catalog's section, with no credential in it."""

import os
import re
from pathlib import Path
from typing import Any

from oncebox._secrets import CREDENTIAL_NAME
from oncebox.errors import InvalidInput

INHERITED = ("PATH", "HOME")
_TAKE_A_PAIR = ("--cookie", "--header", "-H")
_REFERENCE = re.compile(r"\$\{[A-Za-z_]\w*\}|\$\{file:[^{}]+\}")
_NAMES_A_SECRET = re.compile(
    r"key|token|secret|pass|credential|auth|bearer|cookie|(\b|_)(pat|dsn|pwd|pin)\b|^-[pk]$", re.I
)
_LOOKS_RANDOM = re.compile(r"(?=[\w+=-]*[0-9])(?=[\w+=-]*[A-Za-z])[\w+=-]{20,}")
_SECRET_IN_URL = re.compile(r"\w://[^/\s]*@|\w://\S*\?|\w://\S*/[^/\s]{16,}")
# A flag within a script, a header, an assignment, or a login with its password.
_HOLDS_A_SECRET = re.compile(
    r"(?i)(key|token|secret|pass\w*|pwd|authorization|cookie)(\W? ?[=:]| ) *\w|\w:[^\s/:@$]+@|^\w+/\S+@[a-z]"
)
_PLAIN_SETTING = re.compile(r"[0-9]{1,5}|[a-z]{1,20}|[A-Z]{1,20}|True|False")


class ServerSection:
    """`variables` has the values that were left out, under the names that stand for them."""

    def __init__(self, name: str) -> None:
        self._prefix = re.sub(r"\W", "_", name).upper()
        self.keys: dict[str, Any] = {}
        self.variables: dict[str, str] = {}

    def reach_by_url(self, url: str, headers: list[str]) -> None:
        if not url.startswith(("http://", "https://", "${")):
            raise InvalidInput(
                "--url must start with http:// or https://. For a program, write -- COMMAND."
            )
        self.keys["url"] = self._written(url, "MCP_URL", _is_secret(url))
        for header in headers:
            name, colon, value = map(str.strip, header.partition(":"))
            if not (name and colon and value):
                raise InvalidInput(
                    '--header takes "NAME: VALUE", as in "Authorization: Bearer TOKEN".'
                )
            scheme = re.match(r"(?i)(bearer|basic|token) +|", value)[0]  # type: ignore[index]
            written = self._written(value.removeprefix(scheme), "TOKEN" if scheme else name, True)
            self.keys.setdefault("headers", {})[name] = scheme + written

    def reach_by_command(self, command: list[str], variables: list[str]) -> None:
        words = []
        for before, word in zip(["", *command], command, strict=False):
            flag, _, value = word.partition("=")
            if value.strip("=") and re.fullmatch(r"[\w-]+", flag) and before not in _TAKE_A_PAIR:
                words.append(f"{flag}={self._written(value, flag, _is_secret(value, flag))}")
            else:
                label = before if before.startswith("-") and "=" not in before else ""
                is_login = label in ("-u", "--user") and ":" in word
                is_secret = is_login or (not word.startswith("--") and _is_secret(word, label))
                words.append(self._written(word, label or "ARGUMENT", is_secret))
        self.keys["command"] = words
        env = {name: f"${{{name}}}" for name in INHERITED if os.environ.get(name)}
        for variable in variables:
            name, equals, value = variable.partition("=")
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise InvalidInput("--env takes NAME or NAME=VALUE.")
            is_plain = value.startswith(("/", "./")) or _PLAIN_SETTING.fullmatch(value)
            if equals and (_REFERENCE.search(value) or (is_plain and not _is_secret(value, name))):
                env[name] = self._written(value, name, _is_secret(value))
            else:
                env[name] = f"${{{name}}}"
                self.variables |= {name: value} if equals else {}
        self.keys["env"] = env
        # Dispatchers and gateways may run in other folders than this.
        given = [each.rpartition("=")[2] for each in (*command, *variables)]
        if any(each.startswith(".") or (each[:1] != "/" and _exists(each)) for each in given):
            self.keys["cwd"] = str(Path.cwd())

    def _written(self, value: str, label: str, is_secret: bool) -> str:
        """A value that already has a ${NAME} is left as its user wrote it."""
        if _REFERENCE.search(value):
            rest = _REFERENCE.sub("$", value)
            if _HOLDS_A_SECRET.search(re.sub(r"(?i)(bearer|basic|token) +\$", "$", rest)):
                raise InvalidInput(
                    f"The value for {label} has a ${{VARIABLE}}, and also what looks like a "
                    "credential. Make that a variable too."
                )
            return value
        if not (is_secret or "${" in value or "{{" in value):
            return value
        name = first = f"{self._prefix}_{re.sub(r'[^A-Za-z0-9]+', '_', label).strip('_').upper()}"
        while self.variables.setdefault(name, value) != value:
            name = f"{first}_{len(self.variables)}"
        return f"${{{name}}}"


def _is_secret(value: str, label: str = "") -> bool:
    if value.startswith(("/", "./")) and _exists(str(Path(value).parent)) and _exists(value):
        return False
    known = (
        text for name, text in os.environ.items() if CREDENTIAL_NAME.search(name) and len(text) > 5
    )
    is_named = _NAMES_A_SECRET.search(label) or re.match(r"[\w-]+: ", value)
    is_random = not value.startswith(("/", "./")) and _LOOKS_RANDOM.search(value)
    is_embedded = _HOLDS_A_SECRET.search(value)
    return bool(
        is_named
        or is_random
        or is_embedded
        or _SECRET_IN_URL.search(value)
        or any(t in value for t in known)
    )


def _exists(path: str) -> bool:
    return bool(path) and os.path.exists(path)  # noqa: PTH110  # Path would raise for a long name.
