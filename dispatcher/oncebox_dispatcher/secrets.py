"""Read what `${...}` refers to, and keep it out of everything that is stored or logged."""

import copy
import html
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from oncebox._limits import storable
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.language import Expression
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.kind import Kind, StoredKind
from oncebox_core.catalog.model.names import SENSITIVE_NAME
from oncebox_core.operations.approval_links import LINK_TOKEN
from oncebox_core.operations.masks import UNNAMED, label_of
from oncebox_dispatcher.accounts import Account
from oncebox_dispatcher.outcomes import Hold

# Replacing a shorter value wherever it occurs would damage ids in results.
SHORTEST_SECRET = 6
_SHORTEST_LINK = 55
_URL = re.compile(r"[\w+]+://(?:[^:/@]*:?(?P<password>[^/]*)@)?[^/?#]*(?P<rest>.*)", re.DOTALL)


class Secrets:
    """One of these lives for one batch, so that the next batch reads a rotated secret afresh.

    The variables in `plain` are no secrets, and so are never masked. Each tenant gets a copy
    with its own `account`, so that no call can be given another's.
    """

    def __init__(self, plain: Collection[str] = ()) -> None:
        self.tenant = ""
        self.account: Account | None = None
        self._plain = plain
        self._hides_environment = False
        self._values: dict[str, str] = {}
        self._hidden: dict[str, str] = {}

    @classmethod
    def of(cls, kind: StoredKind) -> "Secrets":
        """All of the kind's are hidden, since a lookup or a fact may echo what only its sender used."""
        secrets = cls(kind.plain)
        for name in kind.references:
            with suppress(Hold):
                secrets.reveal(name)
        if kind.runs_python:
            secrets.hide_environment()
        return secrets

    def for_tenant(self, tenant: str, account: Account | None) -> "Secrets":
        own = copy.copy(self)
        own.tenant, own.account = tenant, account
        own._values, own._hidden = dict(self._values), dict(self._hidden)  # noqa: SLF001
        for secret in account.secrets if account else ():
            own.hide(secret)
            if url := _URL.fullmatch(secret):  # It is declared a secret, so all of its path is one.
                own.hide(url["rest"].strip("/"))
        return own

    @property
    def account_digest(self) -> str | None:
        return self.account.digest if self.account else None

    @property
    def variables(self) -> dict[str, Any]:
        """What expressions see of the tenant. No expression can name `hosts`, which URLs are held to."""
        if self.account is None:
            return {"tenant": self.tenant}
        hosts = self.account.connection.hosts
        return {"tenant": self.tenant, "connection": self.account.fields, "hosts": hosts}

    def connect(self, scope: Scope, expressions: Iterable[Expression]) -> Scope:
        """The scope with the tenant's connection. What these expressions make of a secret is one too."""
        if self.account is None:
            return scope
        scope, secret = scope.plus(**self.variables), {"", *self.account.connection.secret}
        for each in expressions:
            if each.path is None and each.connection_fields & secret:
                with suppress(ExpressionError):
                    if isinstance(made := each.value(scope), str):
                        self.hide(made)
        return scope

    def define(self, name: str, value: str) -> None:
        """Give a variable its value, in place of the environment's."""
        self._values[name] = value
        self._hide_variable(name, value)

    def reveal(self, name: str) -> str:
        if name not in self._values:
            self.define(name, _read(name))
        return self._values[name]

    def unmasked(self, masks: Collection[str]) -> dict[str, str]:
        """The value behind each mask whose variable has since been declared plain.

        A mask that may stand for a part of the value, or for an encoding of it, is left out.
        """
        found = {}
        for name in self._plain:
            with suppress(Hold):
                if label_of(name) in masks and _forms(value := self.reveal(name)) == (value,):
                    found[label_of(name)] = value
        return found

    def _hide_variable(self, name: str, value: str) -> None:
        if name not in self._plain:
            self.hide(value, label_of(name))

    def hide(self, value: str, label: str = UNNAMED) -> None:
        for form in _forms(value):
            self._hidden.setdefault(form, label)

    def hide_environment(self) -> None:
        if self._hides_environment:
            return
        self._hides_environment = True
        for name in filter(SENSITIVE_NAME.search, os.environ):
            self._hide_variable(name, os.environ[name])

    def scrub(self, text: str) -> str:
        if found := [form for form in self._hidden if form in text]:
            for form in sorted(found, key=len, reverse=True):
                text = text.replace(form, self._hidden[form])
        # A lookup, a fact or a webhook may show an approver's link, where no secret of its own is known.
        return storable(LINK_TOKEN.sub(UNNAMED, text) if len(text) > _SHORTEST_LINK else text)


def _read(name: str) -> str:
    if name.startswith("file:"):
        path = name.removeprefix("file:")
        try:
            value = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise Hold(f"This process cannot read the file {path}: {cause}.") from None
    else:
        value = os.environ.get(name, "")
    if not value.strip():
        raise Hold(
            f"${{{name}}} is not set, or is empty. Set it where dispatchers and gateways run."
        )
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
    if "\n" in value:  # A key may be echoed in part, or with its line breaks escaped.
        parts += map(str.strip, value.splitlines())
    parts = [part for part in parts if len(part) >= SHORTEST_SECRET]
    encoded = [
        escape(os.fsencode(part), safe="") for part in parts for escape in (quote, quote_plus)
    ]
    escaped = [form for part in parts for form in (html.escape(part), part.replace("/", "\\/"))]
    return tuple({*parts, *encoded, *escaped})


def lacking(kinds: Mapping[str, Kind]) -> dict[str, list[str]]:
    """For each kind whose references this process cannot all read, a sentence about each of those."""
    reasons = {}
    for name in {name for kind in kinds.values() for name in kind.references}:
        try:
            _read(name)
        except Hold as hold:
            reasons[name] = str(hold)
    missing = {name: sorted(kind.references & reasons.keys()) for name, kind in kinds.items()}
    return {name: [reasons[each] for each in names] for name, names in missing.items() if names}
