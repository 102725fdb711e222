"""Read what `${...}` refers to, and keep it out of everything that is stored or logged."""

import os
import re
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

from oncebox._limits import storable
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.catalog.model.walking import walk
from oncebox_dispatcher.outcomes import Hold

# Replacing a shorter value wherever it occurs would damage ids in results.
SHORTEST_SECRET = 6
_URL = re.compile(r"[\w+]+://(?:[^:/@]*:?(?P<password>[^/]*)@)?[^/?#]*(?P<rest>.*)", re.DOTALL)
_SENSITIVE_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|_URL$|_DSN$")


class Secrets:
    """One of these lives for one batch, so that the next batch reads a rotated secret afresh."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._hidden: dict[str, str] = {}

    def reveal(self, name: str) -> str:
        if name not in self._values:
            self._values[name] = _read(name)
            self.hide(self._values[name], f"${{{name}}}")
        return self._values[name]

    def hide(self, value: str, label: str = "[secret]") -> None:
        for form in _forms(value):
            self._hidden.setdefault(form, label)

    def hide_environment(self) -> None:
        """Python code reads its own credentials, so they can be recognised only by their names."""
        for name in filter(_SENSITIVE_NAME.search, os.environ):
            self.hide(os.environ[name], f"${{{name}}}")

    def scrub(self, text: str) -> str:
        if found := [form for form in self._hidden if form in text]:
            for form in sorted(found, key=len, reverse=True):
                text = text.replace(form, self._hidden[form])
        return storable(text)


def _read(name: str) -> str:
    if name.startswith("file:"):
        path = name.removeprefix("file:")
        try:
            value = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise Hold(f"The dispatcher cannot read the file {path}: {cause}.") from None
    else:
        value = os.environ.get(name, "")
    if not value.strip():
        raise Hold(f"${{{name}}} is not set, or is empty. Set it where the dispatcher runs.")
    return value.strip()


@lru_cache(maxsize=256)
def _forms(value: str) -> tuple[str, ...]:
    """The ways in which a provider might echo a value."""
    parts = [value, value.rpartition(" ")[2]]  # A provider may echo only the end of "Bearer TOKEN".
    if url := _URL.fullmatch(value):
        # Results often link to the provider, so only what can be a credential is hidden.
        parts = [url["password"] or "", *re.findall(r"[^/?&=#]{16,}", url["rest"])]
        parts += re.findall(r"(?:key|token|secret|pass|sig|auth)\w*=([^&#]+)", url["rest"], re.I)
        parts += [unquote(part) for part in parts]
    parts = [part for part in parts if len(part) >= SHORTEST_SECRET]
    encoded = [
        escape(os.fsencode(part), safe="") for part in parts for escape in (quote, quote_plus)
    ]
    return tuple({*parts, *encoded})


def lacking(kind: Kind) -> list[str]:
    """Why this process cannot read a kind's references, one sentence for each."""
    templates = (found for _, found in walk(kind) if isinstance(found, Template))
    reasons = []
    for name in sorted({reference.name for each in templates for reference in each.references}):
        try:
            _read(name)
        except Hold as hold:
            reasons.append(str(hold))
    return reasons
