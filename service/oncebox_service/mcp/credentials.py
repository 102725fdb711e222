"""Guess, from names and looks, which words of a server's command are credentials."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from oncebox.shared.secrets import CREDENTIAL_NAME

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
