"""Keep secrets out of what is stored or logged, however a provider echoes them."""

import html
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

UNNAMED = "[secret]"
CREDENTIAL_NAME = re.compile(
    r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|(^|_)(SK|PAT|PW|PIN|AUTH|DSN)(_|$)|.(?<!OLD)PWD"
)
# These describe the machine, and results may well quote them.
_SYSTEM_NAME = re.compile(
    r"_|(OLD)?PWD|SHELL|(COLOR)?TERM.*|USER|LOGNAME|HOSTNAME|LANG.*|TZ|EDITOR|PAGER|DISPLAY"
    r"|(LC|XDG|KUBERNETES|PYTEST|CONDA|VIRTUAL_ENV|DEBIAN)_.*|PY(THON|ENV).*|OTEL_SERVICE_NAME"
    r"|(.*_)?(PATH|HOME|(TMP)?DIR|FILE|PORT|HOST|REGION|ENV(IRONMENT)?|STAGE|MODE|VERSION|LEVEL|MODULE)"
)
# A shorter secret is replaced only as a whole word, since it would otherwise damage ids.
_SHORTEST_ANYWHERE, _SHORTEST = 6, 4
URL = re.compile(r"[\w+]+://(?:[^:/@]*:?(?P<password>[^/]*)@)?[^/?#]*(?P<rest>.*)", re.DOTALL)
_CREDENTIAL_SHAPE = re.compile(
    r"\b(?:[sr]k[_-]|whsec_|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|shpat_|SG\.|AKIA|AIza|eyJ)[\w.-]{8,}"
    r"|(?P<lead>\b(?:Bearer|Basic) (?=\S{8})|://[^:/@\s]*:(?=[^@\s]+@)"
    r"|(?i:(?:api.?key|token|secret|password)[\"']?\s?[=:]\s?[\"']?))[^\s@&\"',]+"
)


def without_credential_shapes(text: str) -> str:
    """Code may have a credential from a vault or a file, which can be known only by its looks."""
    return _CREDENTIAL_SHAPE.sub(lambda found: (found["lead"] or "") + UNNAMED, text)


def label_of(name: str) -> str:
    return f"${{{name}}}"


def may_be_secret(name: str) -> bool:
    """Whether a variable may hold a secret. Any but a system setting may, since code can read any name."""
    return bool(CREDENTIAL_NAME.search(name)) or not _SYSTEM_NAME.fullmatch(name)


@lru_cache(maxsize=1024)
def _holds_a_secret(name: str, value: str) -> bool:
    is_setting = len(value) < _SHORTEST_ANYWHERE or value.isdecimal()
    return bool(CREDENTIAL_NAME.search(name)) or (may_be_secret(name) and not is_setting)


class Scrubber:
    """Replaces each hidden value with its label."""

    def __init__(self) -> None:
        self._hidden: dict[str, str] = {}
        self._shortest_first: list[str] = []

    def hide(self, value: str, label: str = UNNAMED) -> None:
        for form in forms_of(value):
            self._hidden.setdefault(form, label)
            # This gets no name, since the value could not be put back in its place.
            self._hidden.setdefault(b64encode(os.fsencode(form)).decode().rstrip("="), UNNAMED)

    def hide_environment(self, names: Iterable[str] = os.environ) -> None:
        for name in names:
            if _holds_a_secret(name, value := os.environ[name]):
                self.hide(value, label_of(name))

    def scrub(self, text: str) -> str:
        if len(self._shortest_first) != len(self._hidden):
            self._shortest_first = sorted(self._hidden, key=len)
        found = []
        for form in self._shortest_first:
            if len(form) > len(text):
                break
            if form in text:
                found.append(form)
        for form in reversed(found):
            if len(form) >= _SHORTEST_ANYWHERE:
                text = text.replace(form, self._hidden[form])
            else:
                text = self._hidden[form].join(
                    re.split(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", text)
                )
        return text

    def scrub_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.scrub(name): self.scrub_json(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self.scrub_json, value))
        return self.scrub(value) if isinstance(value, str) else value


@lru_cache(maxsize=1024)
def forms_of(value: str) -> tuple[str, ...]:
    """The ways in which a provider might echo a value."""
    parts = [value]
    if re.fullmatch(r"\w+ \S+", value):  # A provider may echo only the end of "Bearer TOKEN".
        parts.append(value.partition(" ")[2])
    if url := URL.fullmatch(value):
        # Results often link to the provider, so only what can be a credential is hidden.
        parts = [url["password"] or "", *re.findall(r"[^/?&=#]{16,}", url["rest"])]
        parts += re.findall(r"(?:key|token|secret|pass|sig|auth)\w*=([^&#]+)", url["rest"], re.I)
        parts += [unquote(part) for part in parts]
    if "\n" in value:  # A key may be echoed in part, or with its line breaks escaped.
        parts += [
            line for line in map(str.strip, value.splitlines()) if len(line) >= _SHORTEST_ANYWHERE
        ]
    parts = [part for part in parts if len(part) >= _SHORTEST]
    raw = map(os.fsencode, parts)
    encoded = [form for each in raw for form in (quote(each), quote(each, ""), quote_plus(each))]
    escaped = [form for part in parts for form in (html.escape(part), part.replace("/", "\\/"))]
    return tuple({*parts, *encoded, *escaped})


# Which words of a server's command are credentials can only be guessed, from their names and looks.
_TAKE_A_PAIR = ("--cookie", "--header", "-H")
_NAMES_A_SECRET = re.compile(
    r"key|token|secret|pass|credential|auth|bearer|cookie|(\b|_)(pat|dsn|pwd|pin)\b|^-[pk]$", re.I
)
_LOOKS_RANDOM = re.compile(r"(?=[\w+=-]*[0-9])(?=[\w+=-]*[A-Za-z])[\w+=-]{20,}")
_SECRET_IN_URL = re.compile(r"\w://[^/\s]*@|\w://\S*\?|\w://\S*/[^/\s]{16,}")
# A flag within a script, a header, an assignment, or a login with its password.
HOLDS_A_SECRET = re.compile(
    r"(?i)(key|token|secret|pass\w*|pwd|authorization|cookie)(\W? ?[=:]| ) *\w|\w:[^\s/:@$]+@|^\w+/\S+@[a-z]"
)


def is_secret(value: str, label: str = "") -> bool:
    if value.startswith(("/", "./")) and exists(str(Path(value).parent)) and exists(value):
        return False
    known = (
        text for name, text in os.environ.items() if CREDENTIAL_NAME.search(name) and len(text) > 5
    )
    is_named = _NAMES_A_SECRET.search(label) or re.match(r"[\w-]+: ", value)
    is_random = not value.startswith(("/", "./")) and _LOOKS_RANDOM.search(value)
    is_embedded = HOLDS_A_SECRET.search(value)
    return bool(
        is_named
        or is_random
        or is_embedded
        or _SECRET_IN_URL.search(value)
        or any(t in value for t in known)
    )


def exists(path: str) -> bool:
    return bool(path) and os.path.exists(path)  # noqa: PTH110  # Path would raise for a long name.


def values_in(command: Sequence[str]) -> Iterator[tuple[str, str, str, bool]]:
    """For each word: any `FLAG=` that it begins with, its value, what names that, and whether it is secret."""
    for before, word in pairwise(["", *command]):
        flag, _, value = word.partition("=")
        if value.strip("=") and re.fullmatch(r"[\w-]+", flag) and before not in _TAKE_A_PAIR:
            yield f"{flag}=", value, flag, is_secret(value, flag)
        else:
            label = before if before.startswith("-") and "=" not in before else ""
            is_login = label in ("-u", "--user") and ":" in word
            is_hidden = is_login or (not word.startswith("--") and is_secret(word, label))
            yield "", word, label or "ARGUMENT", is_hidden
