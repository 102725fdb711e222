"""Ask systems of record, for facts and lookups."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from oncebox.shared.schemas import Shape
from oncebox_core.catalog import Connection, ExpressionError, Scope, Source, StoredKind, render
from oncebox_dispatcher.outbound import Resources
from oncebox_dispatcher.secrets import Account, Secrets, texts_in
from oncebox_dispatcher.sources.base import Answer, Ask, NoAnswer, SourceReader
from oncebox_dispatcher.sources.calls import HttpReader, McpReader, PythonReader
from oncebox_dispatcher.sources.sql import SqlReader


def make_reader(name: str, kind: StoredKind, source: Source, resources: Resources) -> SourceReader:
    reader = (
        McpReader(name, source, kind.mcp_servers[source.mcp.server], resources)
        if source.mcp
        else plain_reader(name, source, resources)
    )
    reader.fields_read = kind.fields_read_of(source)
    return reader


def plain_reader(name: str, source: Source, resources: Resources) -> SourceReader:
    """The reader for any source but an MCP server."""
    way = SqlReader if source.sql else HttpReader if source.http else PythonReader
    return way(name, source, resources)


class Connections:
    """Reads run in the background, so that one which hangs keeps no other tenant waiting."""

    def __init__(
        self, name: str, section: Connection, reader: SourceReader, secrets: Callable[[], Secrets]
    ) -> None:
        self._name, self._section, self._reader, self._secrets = name, section, reader, secrets
        self._kept: dict[str, tuple[float, Account | NoAnswer]] = {}
        self._reading: dict[str, asyncio.Task[None]] = {}

    def cached(
        self, tenants: Iterable[str], arrived: Callable[[], None]
    ) -> dict[str, Account | NoAnswer]:
        """The cached accounts. The others are read in the background, and `arrived` is called for each."""
        now, found, missing = time.monotonic(), {}, []
        for tenant in tenants:
            if (kept := self._kept.get(tenant)) and kept[0] > now:
                found[tenant] = kept[1]
            else:
                missing.append(tenant)
        ask, secrets = self._reader.begin(), self._secrets() if missing else Secrets()
        for tenant in missing:
            if tenant not in self._reading and len(self._reading) < _MOST_READING:
                self._reading[tenant] = asyncio.create_task(self._keep(tenant, ask, secrets))
            if tenant in self._reading:
                self._reading[tenant].add_done_callback(lambda _: arrived())
        return found

    async def get(self, tenant: str) -> Account | NoAnswer:
        """As `cached`, for one tenant whose caller can wait."""
        if tenant not in self.cached([tenant], lambda: None) and tenant in self._reading:
            await asyncio.shield(self._reading[tenant])
        until, found = self._kept.get(tenant, (0, None))
        is_fresh = until > time.monotonic() - 1
        return found if found and is_fresh else NoAnswer("Too many are being read.")

    def forget(self, secrets: Secrets) -> None:
        """Drop a cached account after a failed call, since its token may have been rotated."""
        if secrets.account and self._kept.get(secrets.tenant, (0, None))[1] is secrets.account:
            del self._kept[secrets.tenant]

    async def read(
        self, tenant: str, secrets: Secrets, ask: Ask | None = None
    ) -> Account | NoAnswer:
        own = secrets.for_tenant(tenant, None)
        scope = Scope({"tenant": tenant, "payload": {"tenant": tenant}}, Shape({}, []), own.reveal)
        answer = await (ask or self._reader.begin())(scope, own)
        found = self._account(answer, scope, own) if isinstance(answer, Answer) else answer
        if isinstance(found, Account):
            return found
        return NoAnswer(
            f"The connection {self._name} could not be read for {tenant}. {found.reason}"
        )

    async def _keep(self, tenant: str, ask: Ask, secrets: Secrets) -> None:
        try:
            found = await self.read(tenant, secrets, ask)
        finally:
            del self._reading[tenant]
        now, kept = time.monotonic(), self._kept
        kept.pop(tenant, None)
        while kept and (len(kept) >= _MOST_KEPT or kept[next(iter(kept))][0] < now):
            del kept[next(iter(kept))]
        seconds = self._section.valid_for if isinstance(found, Account) else _FAILURE_SECONDS
        kept[tenant] = (now + seconds, found)

    def _account(self, answer: Answer, scope: Scope, secrets: Secrets) -> Account | NoAnswer:
        row: Any = answer.value
        if row and self._section.result is not None:
            try:
                row = render(self._section.result, scope.plus(answer=row))
            except ExpressionError as error:
                for text in texts_in(answer.value):  # Any of it may be a secret.
                    secrets.hide(text)
                return NoAnswer(secrets.scrub(f"Its `result` has no value: {error}"))
        rows = row if isinstance(row, list) else [row] if row else []
        if len(rows) != 1 or not isinstance(rows[0], dict):
            count = "no row" if not rows else "several rows" if len(rows) > 1 else "no fields"
            return NoAnswer(f"It gave {count}. A tenant must have exactly one, and case counts.")
        if missing := [name for name in self._section.secret if name not in rows[0]]:
            return NoAnswer(
                f"It has no field {missing[0]}, which its `secret` names. Mend one of them."
            )
        texts = [name for name in self._section.secret if isinstance(rows[0][name], str)]
        trimmed = {name: rows[0][name].strip() for name in texts}
        return Account(self._name, self._section, rows[0] | trimmed)


def make_connections(name: str, kind: StoredKind, resources: Resources) -> Connections | None:
    if kind.connection is None:
        return None
    # It gets a pool and threads of its own, so that slow facts cannot hold it up.
    reader = make_reader(f"{name} connection", kind, kind.connections[kind.connection], resources)
    return Connections(
        kind.connection, kind.connections[kind.connection], reader, partial(Secrets.of, kind)
    )


_MOST_KEPT, _MOST_READING = 20_000, 1000
_FAILURE_SECONDS = 1


async def gather_facts(asks: dict[str, Ask], scope: Scope, secrets: Secrets) -> Scope | NoAnswer:
    """The scope with its facts. They are read in order, so one may use those before it."""
    for name, ask in asks.items():
        answer = await ask(scope, secrets)
        if isinstance(answer, NoAnswer):
            return NoAnswer(f"The fact {name} could not be read. {answer.reason}")
        scope = scope.plus(facts=scope.values["facts"] | {name: answer.value})
    return scope
