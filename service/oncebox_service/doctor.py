"""Examine a deployment, and name the fix for whatever is wrong."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct
from pydantic import ValidationError

from oncebox.errors import OnceboxError
from oncebox.shared.database import (
    DATABASE_ERRORS,
    NEEDED_REVISION,
    Database,
    connect,
    describe,
    find_url,
    require_schema,
    schema_revision,
    url_of,
)
from oncebox.shared.tenants import tenant_and_name
from oncebox.shared.transactions import Transaction
from oncebox_core import archive_files, catalog, failover, stats
from oncebox_core.catalog import StoredServer, require_kind
from oncebox_core.stats import Need, Presence
from oncebox_core.times import format_duration
from oncebox_dispatcher.secrets import lacking
from oncebox_service import needing_extra, presenting

Status = Literal["ok", "warning", "problem"]
_Fault = tuple[Status, str, str | None]
_UNSAFE_WHEN_OFF = {
    "fsync": "a power cut can lose or corrupt what was committed, so effects may be sent twice",
    "full_page_writes": "a power cut can corrupt the outbox, unless the file system prevents that",
    "synchronous_commit": "a crash can lose effects that agents were told are recorded",
    "autovacuum": "claims slow down without end",
}


class Finding(Struct, frozen=True):
    check: str
    status: Status
    detail: str
    fix: str | None = None


def examine(
    database_url: str | None,
    redis_url: str | None,
    only: list[str],
    long_seconds: float,
) -> list[Finding]:
    findings: list[Finding] = []
    try:
        database = Database(connect(find_url(database_url)))
        try:
            database.run(lambda tx: findings.extend(_database(tx, only, long_seconds)))
            if any(finding.check == "secrets" for finding in findings):
                findings += _mcp_servers(database, only)
        finally:
            database.engine.dispose()
    except OnceboxError as error:
        if findings:
            raise
        findings.append(_refusal("connection", error))
    except DATABASE_ERRORS as error:
        fix = (
            "Check that PostgreSQL is running, and ONCEBOX_DATABASE_URL's host, user and password."
        )
        findings.append(Finding("connection", "problem", describe(error), fix))
    return [*findings, _redis(redis_url)] if redis_url else findings


def _refusal(check: str, error: OnceboxError) -> Finding:
    """An error's first sentence is its cause, and the rest its fix."""
    cause, _, fix = str(error).partition(". ")
    return Finding(check, "problem", f"{cause.rstrip('.')}.", fix or "Correct it.")


def _database(tx: Transaction, only: list[str], long_seconds: float) -> Iterator[Finding]:
    asked = ("server_version", "transaction_read_only", "synchronous_standby_names")
    settings = stats.server_settings(tx, *asked, *_UNSAFE_WHEN_OFF)
    if settings["transaction_read_only"] == "on":
        yield Finding("connection", "problem", "The database is read-only.", "Use the primary.")
    else:
        yield Finding("connection", "ok", f"PostgreSQL {settings['server_version'].split()[0]}.")
    yield from _or_ok("durability", _durability(tx, settings), "Commits are durable.")
    yield from _or_ok("transactions", _transactions(tx, long_seconds), "None has been open long.")
    try:
        require_schema(tx)
    except OnceboxError as error:
        yield _refusal("schema", error)
        return
    found = schema_revision(tx)
    if found == NEEDED_REVISION:
        yield Finding("schema", "ok", f"Revision {found}.")
    else:
        newer = f"Revision {found} is newer than this release's {NEEDED_REVISION}."
        yield Finding("schema", "warning", newer, "Finish the upgrade. Meanwhile this still works.")
    if not stats.may_read_tables(tx):
        fix = "Run this as the outbox's owner, as the dispatchers do."
        yield Finding("dispatchers", "warning", "This role may not look at them.", fix)
        return
    if failover.is_rewound(tx):
        detail = "The database may have gone back in time, so kinds hold."
        yield Finding("memory", "problem", detail, "Run `oncebox recover`.")
    if archive_files.count_unerased(tx):
        detail = "A file of the archive still holds what has been erased."
        yield Finding("archive", "warning", detail, "Run `oncebox archive` where its folder is.")
    if failover.is_timeline_hidden(tx):
        detail = (
            "The server hides its timeline, as Aurora does. So a failover or restore is noticed only by a "
            "dispatcher that is running, or that finds an earlier one's file."
        )
        fix = "Keep ONCEBOX_STATE_DIR on lasting storage. If that is lost too, run `oncebox recover --rewound`."
        yield Finding("memory", "warning", detail, fix)
    wanted = [require_kind(tx, kind) for kind in only]
    health = [
        k for k in stats.kind_health(tx, cap=1) if not k.removed and k.name in (wanted or [k.name])
    ]
    kinds = [each.name for each in health if each.needs_dispatcher]
    if not health:
        yield Finding("catalog", "problem", "It has no kinds.", "Run `oncebox apply FILE`.")
        return
    live = stats.live_dispatchers(tx)
    serving = f"{len(live)} live, and they serve {'those kinds' if only else 'every kind'}."
    serving = serving if kinds else "None is needed, since guards run every kind."
    yield from _or_ok("dispatchers", _dispatchers(kinds, live), serving)
    needs = stats.needs(tx, tuple(wanted) or None)
    yield from _or_ok("people", _needs(needs), "Nothing needs a person.")
    yield from _or_ok("secrets", _secrets(tx, kinds, live), "Every ${...} reference is set.")


def _or_ok(check: str, faults: Iterator[_Fault], fine: str) -> list[Finding]:
    return [Finding(check, *fault) for fault in faults] or [Finding(check, "ok", fine)]


def _durability(tx: Transaction, settings: dict[str, str]) -> Iterator[_Fault]:
    for name, harm in _UNSAFE_WHEN_OFF.items():
        # Neon's own servers keep what is committed, so its PostgreSQL needs neither of the first two.
        if settings[name] == "off" and not (
            name in ("fsync", "full_page_writes") and stats.is_neon(tx)
        ):
            fix = f"Set {name} = on, for the server and wherever a database or role overrides it."
            status: Status = "problem" if name in ("fsync", "synchronous_commit") else "warning"
            yield status, f"{name} is off: {harm}.", fix
    if settings["synchronous_commit"] == "local" and settings["synchronous_standby_names"]:
        yield (
            "problem",
            "synchronous_commit is local: a failover can lose effects that agents were told are recorded.",
            "Set synchronous_commit = on, for the server and wherever a database or role overrides it.",
        )
    if stats.has_only_asynchronous_replicas(tx):
        yield (
            "warning",
            "Its replicas are asynchronous: a failover can lose effects, and then needs `oncebox recover`.",
            "Set synchronous_standby_names, or have your events delivered again after a failover.",
        )


def _transactions(tx: Transaction, long_seconds: float) -> Iterator[_Fault]:
    oldest = stats.oldest_transaction(tx)
    if oldest and oldest.seconds > long_seconds:
        fix = "Commit it or roll it back, by its name in pg_prepared_xacts."
        if oldest.pid:
            fix = (
                f"End it with `SELECT pg_terminate_backend({oldest.pid})`, "
                "and set idle_in_transaction_session_timeout."
            )
        who = f"{oldest.role} ({oldest.application or 'no application name'})"
        age = format_duration(oldest.seconds)
        yield "warning", f"{who} has had one open for {age}, which slows claims down.", fix
    elif not stats.sees_all_transactions(tx):
        yield (
            "warning",
            "Those of other roles cannot be seen.",
            "Grant this role pg_read_all_stats.",
        )


def _dispatchers(kinds: list[str], live: list[Presence]) -> Iterator[_Fault]:
    if unserved := [kind for kind in kinds if not any(kind in each.kinds for each in live)]:
        fix = "Start `oncebox dispatch`, or check its --kind flags and its log."
        yield "problem", f"None is running for {', '.join(unserved)}.", fix
    for each in live:
        named = map(tenant_and_name, each.hung)
        if hung := [kind + (own and f" for {own}") for own, kind in named if kind in kinds]:
            fix = "Restart it, and give the function a timeout of its own."
            yield (
                "problem",
                f"In {each.name}, calls that hang fill the slots of {', '.join(hung)}.",
                fix,
            )
    if len(versions := sorted({each.version or "an older one" for each in live})) > 1:
        yield "warning", f"They run several releases: {', '.join(versions)}.", "Finish the upgrade."


def _needs(needs: list[Need]) -> Iterator[_Fault]:
    for need in stats.by_cause(needs):
        names = sorted({each.tenant for each in needs if each.tenant and each.cause == need.cause})
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
        whose = f" Tenants: {listed}." if names else ""
        yield "warning", presenting.tell_need(need) + whose, presenting.where_to_see(need)


def _secrets(tx: Transaction, kinds: list[str], live: list[Presence]) -> Iterator[_Fault]:
    """Check variables by what dispatchers report. For a kind with no dispatcher, check this process's."""
    for kind in kinds:
        serving = [each for each in live if kind in each.kinds]
        places: dict[str, list[str]] = defaultdict(list)
        for each in serving:
            for reason in each.lacks.get(kind, []):
                places[reason].append(each.name)
        for reason in (
            () if serving else lacking({kind: catalog.newest_kind(tx, kind)}).get(kind, [])
        ):
            places[reason].append("this shell")
        for reason, names in places.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            fix = f"Provide it and restart, or leave the kind to others with --except-kind {kind}."
            yield (
                "problem",
                f"{kind}, in {names[0]}{more}: {reason}",
                fix,
            )


def _mcp_servers(database: Database, only: list[str]) -> Iterator[Finding]:
    """It reaches each server as a dispatcher would, so it starts those that have a command."""
    kinds = database.run(catalog.newest_definitions)
    for name, stored in database.run(catalog.read_servers).items():
        if not only or stored["tools"].keys() & {*only}:
            with needing_extra("Checking an MCP server", "serve"):
                faults = _drifts(name, stored, kinds, url_of(database.engine))
                yield from _or_ok("mcp", faults, f"The tools of {name} match the catalog.")


def _drifts(name: str, stored: dict[str, Any], kinds: dict[str, Any], url: str) -> Iterator[_Fault]:
    # These are imported late, since the MCP SDK is optional.
    from oncebox_service.mcp.importing import NotSetUp, Unreachable, drifts, list_once

    try:
        definition = StoredServer.model_validate(stored)
        if not (definition.url or definition.command):
            yield (
                "ok",
                f"Only its gateways know where {name} is, so its tools were not compared.",
                None,
            )
            return
        if definition.roots:
            yield "ok", f"{name} is each tenant's own, so its tools were not compared.", None
            return
        tools = asyncio.run(list_once(name, definition, database_url=url))
    except ValidationError:
        yield "warning", f"Only a newer release can read the server {name}.", "Finish the upgrade."
    except NotSetUp as error:
        yield "warning", str(error), "To compare its tools, run this where a dispatcher runs."
    except Unreachable as error:
        yield "problem", str(error), "Its effects are tried again until it answers."
    else:
        for each in drifts(name, definition, kinds, tools):
            yield "problem" if each.breaks_calls else "warning", each.detail, each.fix


def _redis(url: str) -> Finding:
    # These are imported late, since Redis is optional.
    from redis import RedisError

    from oncebox_dispatcher import relay

    try:
        with relay.connect(url) as client:
            client.ping()
    except OnceboxError as error:
        return _refusal("redis", error)
    except RedisError as error:
        fix = "Check Redis and ONCEBOX_REDIS_URL. Until then, dispatchers poll slowly."
        return Finding("redis", "problem", describe(error), fix)
    return Finding("redis", "ok", "It answers.")
