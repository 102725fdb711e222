"""The commands that set an outbox up, and try its rules out."""

import asyncio
import sys
from collections import defaultdict
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import ValidationError

from oncebox.errors import InvalidInput, UnknownKind, suggest
from oncebox.shared.database import find_url
from oncebox.shared.jsontext import as_text, dumps
from oncebox.shared.limits import checked_json
from oncebox.shared.tenants import checked_tenant, tenants_key
from oncebox.shared.transactions import Transaction
from oncebox_core import access, catalog, gate, publishing
from oncebox_core.access import Role
from oncebox_core.approvals import void_approvals
from oncebox_core.catalog import (
    Catalog,
    Outline,
    StoredKind,
    is_in_place,
    load_catalog,
    require_kind,
    validation_problems,
)
from oncebox_core.effects.scopes import make_scope
from oncebox_core.times import moment
from oncebox_dispatcher.secrets import Secrets
from oncebox_service.cli import options
from oncebox_service.terminal import complain, counted, print_json, print_table, say

DatabaseRole = Annotated[str, typer.Argument(help="A database role.")]


def init(file: options.CatalogFile = options.DEFAULT_CATALOG) -> None:
    starter = "starter.py" if file.suffix == ".py" else "starter.yaml"
    try:
        with file.open("xb") as catalog:
            catalog.write(files("oncebox_service").joinpath(starter).read_bytes())
    except OSError as error:
        raise InvalidInput(f"Cannot write {file}: {error.strerror}. Name a new file.") from None
    say(f"Wrote {file}. Edit it, then run `oncebox up {file}`.")


def check(file: options.CatalogFile = options.DEFAULT_CATALOG) -> None:
    catalog = load_catalog(file)
    say(f"{file} is valid. Its kinds: {', '.join(catalog.definitions) or 'none'}.")
    if guarded := [name for name, kind in catalog.definitions.items() if is_in_place(kind)]:
        say(f"These have no sender, so only a guard can run them: {', '.join(guarded)}.")


def migrate(
    drain: Annotated[
        bool,
        typer.Option(
            "--drain", help="Make older dispatchers stop sending, and wait for their calls."
        ),
    ] = False,
    database_url: options.DatabaseUrl = None,
) -> None:
    from oncebox_service import postgres

    before, after = postgres.migrate(find_url(database_url), drain=drain)
    if before == after:
        say(f"The schema is up to date, at revision {after}.")
    else:
        say(f"The schema is now at revision {after}.")
    if before is None:
        with options.open_database(database_url) as database:
            pin = f"namespace: {database.run(catalog.own_namespace)}"
        say(
            f"Its provider keys are its own. To keep them through a rebuild, put `{pin}` in its catalog."
        )


def apply(
    file: options.CatalogFile = options.DEFAULT_CATALOG,
    replace: options.Replace = False,
    database_url: options.DatabaseUrl = None,
) -> None:
    publish(load_catalog(file), database_url, may_loosen=replace)


def publish(catalog: Catalog, database_url: str | None, *, may_loosen: bool) -> None:
    with options.open_database(database_url) as database:
        applied = database.run(publishing.apply, catalog, options.actor(), may_loosen=may_loosen)
    if not applied.is_new:
        say(f"The catalog is unchanged, at version {applied.version}.")
        return
    lists = {"Added": applied.added, "Changed": applied.changed, "Removed": applied.removed}
    lists |= {"MCP servers": applied.servers, "Webhooks": applied.webhooks}
    changes = " ".join(f"{verb}: {', '.join(names)}." for verb, names in lists.items() if names)
    say(f"Applied catalog version {applied.version}. {changes}")
    if applied.removed:
        say("Unfinished effects of a removed kind wait until a catalog has it again.")


@options.on_outbox()
def grant(
    target: options.Target,
    role: DatabaseRole,
    kind: options.Kinds = None,
    tenant: options.Tenants = None,
    settle: Annotated[
        bool,
        typer.Option("--settle", help="It may pass on providers' reports too. Not for an agent."),
    ] = False,
) -> None:
    with target.open() as database, database.transaction() as tx:
        access.grant(tx, role, kind or (), tenant or (), settles=settle)
        rights = _rights(tx, role)
        if access.can_bypass(tx, role):
            complain(
                f"warning: {role} can also write to the outbox's tables, and so skip the gate."
            )
    say(rights)


@options.on_outbox()
def revoke(
    target: options.Target,
    role: DatabaseRole,
    kind: options.Kinds = None,
    tenant: options.Tenants = None,
    settle: Annotated[bool, typer.Option("--settle", help="Only the right to settle.")] = False,
) -> None:
    with target.open() as database, database.transaction() as tx:
        access.revoke(tx, role, kind or (), tenant or (), only_settling=settle)
        rights = _rights(tx, role)
    say(rights)


def _rights(tx: Transaction, role: str) -> str:
    given = access.grants_of(tx, role)
    settled = _covered([each for each in given if each.settles])
    more = f" It may settle {settled}." if settled else ""
    return f"{role} may record and read {_covered(given) or 'no kind'}.{more}"


def _covered(given: list[access.Grant]) -> str:
    by_tenant: dict[str | None, list[str | None]] = defaultdict(list)
    for each in given:
        by_tenant[each.tenant].append(each.kind)
    parts = []
    for tenant, kinds in by_tenant.items():
        every = "every per_tenant kind" if tenant else "every kind"
        listed = every if None in kinds else ", ".join(filter(None, kinds))
        parts.append(f"{listed} for {tenant}" if tenant else listed)
    return "; ".join(parts)


token_commands = typer.Typer(no_args_is_help=True)


@token_commands.command()
@options.on_outbox()
def create(
    target: options.Target,
    name: Annotated[str, typer.Argument(help="Who it is for. The history shows this name.")],
    role: Annotated[list[Role], typer.Option(help="What it may do. Repeatable.")],
    kind: options.Kinds = None,
    tenant: options.Tenants = None,
    expires: Annotated[str | None, typer.Option(help="When it ends: 90d, or a date.")] = None,
) -> None:
    """Print a new token, alone on standard output. It is not shown again."""
    expires_at = None if expires is None else moment("--expires", expires, direction=1)
    kinds, tenants = kind or (), tenant or ()
    say(target.run(access.create_token, name, role, options.actor(), kinds, expires_at, tenants))


@token_commands.command("list")
@options.on_outbox("as_json")
def list_tokens(target: options.Target) -> None:
    """List tokens, without their secrets."""
    found = target.run(access.list_tokens)
    target.exit_with_json(found)
    print_table(
        ("NAME", "ROLES", "STATUS", "EXPIRES (UTC)", "KINDS", "TENANTS"),
        (
            (
                t.name,
                ", ".join(t.roles),
                t.status,
                t.expires_at or "never",
                ", ".join(t.kinds or ["all"]),
                ", ".join(t.tenants or ["all"]),
            )
            for t in found
        ),
    )


@token_commands.command("revoke")
@options.on_outbox()
def revoke_command(
    target: options.Target,
    name: str,
    void: Annotated[
        bool, typer.Option("--void-approvals", help="Take back its approvals of what is unsent.")
    ] = False,
) -> None:
    """End a token at once."""
    with target.open() as database:
        database.run(access.revoke_token, name)
        say(f"The token {name} is revoked.")
        if void:
            voiding = void_approvals(database, name, options.actor())
            say(f"Voided its approval of {counted(len(voiding.voided), 'effect')}.")
            if voiding.too_late:
                say(
                    f"It approved these too, which were or may have been sent: "
                    f"{', '.join(map(str, voiding.too_late))}."
                )


_SHOWN_CHANGES = 50


def explain(
    kind: str,
    payload: Annotated[str, typer.Option(help="JSON, @FILE, or - for standard input.")],
    key: Annotated[str, typer.Option(help="For rules that read it.")] = "EXAMPLE",
    run: Annotated[str | None, typer.Option(help="The run's claims, as JSON.")] = None,
    catalog: Annotated[
        Path | None, typer.Option(help="A file, in place of the applied one.")
    ] = None,
    as_json: options.AsJson = False,
    tenant: options.Tenant = None,
    database_url: options.DatabaseUrl = None,
) -> None:
    from oncebox_dispatcher import gate

    definition = _kind(kind, catalog, database_url)
    if definition.per_tenant and not checked_tenant(tenant):
        raise InvalidInput(f"{kind} is a per_tenant kind. Give --tenant.")
    if tenant and not definition.per_tenant:
        raise InvalidInput(f"{kind} has no tenants. Leave --tenant out.")
    secrets = Secrets.of(definition)
    fields = checked_json("payload", options.json_argument("payload", payload))
    claims = None if run is None else checked_json("run", options.json_argument("run", run))
    scope = make_scope(definition, kind, tenants_key(tenant, key), fields, claims, secrets.reveal)
    scope = scope.plus(event_key=key, tenant=tenant or "")
    options.import_from(Path.cwd())
    found = asyncio.run(gate.explain(find_url(database_url), definition, fields, scope, secrets))
    if as_json:
        print_json(found)
        return
    rows = [("Fact", name, dumps(value)) for name, value in found.facts.items()]
    rows += [(each.stage.capitalize(), each.label, as_text(each.gave)) for each in found.tested]
    rows += [
        ("Budget", b["name"], f"takes {b['amount']} of {b['left']} left") for b in found.budgets
    ]
    print_table((), [*rows, ("Verdict", found.decision, found.reason)])


def _kind(name: str, file: Path | None, database_url: str | None) -> StoredKind:
    if file is None:
        with options.open_database(database_url) as database, database.transaction() as tx:
            return catalog.newest_kind(tx, require_kind(tx, name))
    definitions = load_catalog(file).definitions
    if name not in definitions:
        raise UnknownKind(f"{file} has no kind {name}. {suggest(name, definitions)}")
    return StoredKind.model_validate(definitions[name])


@options.on_outbox("as_json", "tenant")
def simulate(
    target: options.Target,
    file: options.CatalogFile,
    kind: options.Kinds = None,
    since: options.Since = None,
) -> None:
    catalog, wanted = load_catalog(file), options.make_filter(kind, None, None, since)
    report = target.run(gate.simulate, catalog, wanted).as_json()
    target.exit_with_json(report)
    changes, rate = report["changes"], report["human_intervention_rate"]
    say(f"Replayed {report['effects']} effects. {len(changes)} verdicts would change.")
    if report["lacking_facts"]:
        say(
            f"Left out {report['lacking_facts']} that were judged without a fact which this asks for."
        )
    if report["effects"]:
        say(f"Human intervention rate: {rate['before']:.1%} before, {rate['after']:.1%} after.")
    overruled = [
        c for c in changes if c.would_be == "allow" and c.person in ("rejected", "corrected")
    ]
    if overruled:
        say(f"It would allow {len(overruled)} that a person rejected or corrected.")
    if changes:
        shown = [*overruled, *(c for c in changes if c not in overruled)][:_SHOWN_CHANGES]
        rows = ((c.id, c.kind, c.key, c.was, c.would_be, c.rule, c.person) for c in shown)
        print_table(("ID", "KIND", "KEY", "WAS", "WOULD BE", "RULE", "A PERSON"), rows)
    if len(changes) > _SHOWN_CHANGES:
        say("--json lists them all.")


import_commands = typer.Typer(no_args_is_help=True)


@import_commands.command("mcp")
def import_mcp(
    name: Annotated[str, typer.Argument(help="What the catalog is to call the server.")],
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Its program.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Its Streamable HTTP endpoint.")] = None,
    header: options.Headers = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="For its program. Repeatable.")
    ] = None,
    errors: Annotated[
        Literal["unknown", "refused"], typer.Option(help="What a tool's error says of its write.")
    ] = "unknown",
) -> None:
    """Print a catalog that says how to reach an MCP server, once that has answered."""
    # This is imported late, since the other commands need no MCP SDK.
    from oncebox_service.mcp.importing import INHERITED, ServerSection, list_once, write_catalog

    section = ServerSection(name)
    if url and not (command or env):
        section.reach_by_url(url, list(map(options.header, header or [])))
    elif command and not (url or header):
        section.reach_by_command(command, env or [])
    else:
        raise InvalidInput(
            "Give either --url URL with any --header, or any --env and then -- COMMAND."
        )
    try:
        outline = Outline.model_validate({"mcp_servers": {name: section.keys}, "kinds": {}})
    except ValidationError as error:
        raise InvalidInput(next(validation_problems(error)).message) from None
    secrets = Secrets(INHERITED)
    for variable, value in section.variables.items():
        secrets.define(variable, value)
    asyncio.run(list_once(name, outline.mcp_servers[name], secrets))
    sys.stdout.buffer.write(write_catalog(name, section, errors).encode())
    if section.variables:
        complain(f"Where dispatchers and gateways run, set {', '.join(section.variables)}.")
