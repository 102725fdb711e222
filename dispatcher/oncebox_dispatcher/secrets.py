"""Read what `${...}` refers to, and keep it out of everything that is stored or logged."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from oncebox.shared.jsontext import as_text, encode
from oncebox.shared.limits import storable
from oncebox.shared.outcomes import Hold
from oncebox.shared.secrets import UNNAMED, URL, Scrubber, forms_of, label_of
from oncebox_core.approvals import LINK_TOKEN
from oncebox_core.catalog import Connection, Expression, ExpressionError, Kind, Scope, StoredKind
from oncebox_core.effects import Job

_SHORTEST_LINK = 55


@dataclass(frozen=True, eq=False)
class Account:
    name: str
    connection: Connection = field(repr=False)
    fields: dict[str, Any] = field(repr=False)

    @cached_property
    def digest(self) -> str:
        """A digest that changes when the account does, but not when only a secret is rotated."""
        named = {n: value for n, value in self.fields.items() if n not in self.connection.secret}
        text = json.dumps([self.name, named], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @cached_property
    def secrets(self) -> list[str]:
        return list(texts_in([self.fields[name] for name in self.connection.secret]))

    @cached_property
    def hidden(self) -> list[str]:
        """Every text is a secret, unless the connection lists its field as plain."""
        others = [value for name, value in self.fields.items() if name not in self.connection.plain]
        return self.secrets + [text for text in texts_in(others) if not _SETTING.fullmatch(text)]

    @cached_property
    def is_named(self) -> bool:
        """Whether a field that is no secret says which account this is. A shared address does not."""
        return any(
            name not in self.connection.secret and not _OF_THE_PROVIDER.search(name)
            for name in self.fields
        )


class Secrets(Scrubber):
    """One of these lives for one batch, so that the next batch reads a rotated secret afresh.

    The variables in `plain` are no secrets, and so are never masked. Each tenant gets a copy
    with its own `account`, so that no call can be given another's.
    """

    def __init__(self, plain: Collection[str] = ()) -> None:
        super().__init__()
        self.tenant = ""
        self.account: Account | None = None
        self._plain = plain
        self._hides_environment = False
        self._values: dict[str, str] = {}

    @classmethod
    def of(cls, kind: StoredKind) -> "Secrets":
        """The secrets of a whole kind, since a lookup or a fact may echo one that only its sender used."""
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
            if url := URL.fullmatch(
                secret
            ):  # This URL is declared secret, so its path is hidden too.
                own.hide(url["rest"].strip("/"))
        for text in account.hidden if account else ():
            if text != tenant:
                own.hide(text)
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
        scope = scope.plus(**self.variables)
        secret = {"", *self.account.fields} - {*self.account.connection.plain}
        for each in expressions:
            if each.path is None and each.connection_fields & secret:
                with suppress(ExpressionError):
                    if isinstance(made := each.value(scope), str):
                        self.hide(made)
        return scope

    def define(self, name: str, value: str) -> None:
        """Give a variable its value, in place of the environment's."""
        self._values[name] = value
        if name not in self._plain:
            self.hide(value, label_of(name))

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
                if label_of(name) in masks and forms_of(value := self.reveal(name)) == (value,):
                    found[label_of(name)] = value
        return found

    def hide_environment(self, names: Iterable[str] = os.environ) -> None:
        if not self._hides_environment:
            self._hides_environment = True
            super().hide_environment(name for name in names if name not in self._plain)

    def scrub(self, text: str) -> str:
        text = super().scrub(text)
        # A lookup, a fact or a webhook may show an approver's link, where no secret of its own is known.
        return storable(LINK_TOKEN.sub(UNNAMED, text) if len(text) > _SHORTEST_LINK else text)

    def fingerprint(self, kind: Kind) -> str | None:
        """A digest of the credentials in use, to notice a change of account. It is too short to reveal them."""
        if self.account:
            used = [] if self.account.is_named else self.account.secrets
        else:
            used = [self._values.get(name, "") for name in kind.account_references]
        return _fingerprint(*used) if used and all(used) and kind.can_happen_twice else None


def may_be_another_account(job: Job, kind: Kind, secrets: Secrets) -> bool:
    """Whether a call now may reach another account than its last attempt did."""
    now = secrets.fingerprint(kind)
    return None not in (job.credentials, now) and job.credentials != now


@lru_cache(maxsize=1024)
def _fingerprint(*values: str) -> str:
    return hashlib.sha256(encode(values)).hexdigest()[:6]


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


_SETTING = re.compile(r"true|false|[0-9.]{1,5}")
_OF_THE_PROVIDER = re.compile(
    r"(url|uri|host|endpoint|base|region|version|port|tenant)$", re.IGNORECASE
)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif value is not None:
        yield as_text(value)
