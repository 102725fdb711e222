"""Commands that set an outbox up: its catalog, its schema and who may use it."""

from collections import defaultdict
from importlib.resources import files
from typing import Annotated

import typer

from oncebox._postgres.database import find_url
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput
from oncebox_core.catalog.loading import Catalog, load_catalog
from oncebox_core.operations import publishing
from oncebox_core.store import catalogs
from oncebox_core.store.access import grants
from oncebox_service.cli.options import (
    DEFAULT_CATALOG,
    CatalogFile,
    DatabaseUrl,
    Kinds,
    Replace,
    Tenants,
    actor,
    open_database,
)
from oncebox_service.presenting.terminal import complain, say

Role = Annotated[str, typer.Argument(help="A database role.")]


def init(file: CatalogFile = DEFAULT_CATALOG) -> None:
    starter = "starter.py" if file.suffix == ".py" else "starter.yaml"
    try:
        with file.open("xb") as catalog:
            catalog.write(files("oncebox_service").joinpath(starter).read_bytes())
    except OSError as error:
        raise InvalidInput(f"Cannot write {file}: {error.strerror}. Name a new file.") from None
    say(f"Wrote {file}. Edit it, then run `oncebox up {file}`.")


def check(file: CatalogFile = DEFAULT_CATALOG) -> None:
    catalog = load_catalog(file)
    say(f"{file} is valid. Its kinds: {', '.join(catalog.definitions) or 'none'}.")


def migrate(
    drain: Annotated[
        bool,
        typer.Option(
            "--drain", help="Make older dispatchers stop sending, and wait for their calls."
        ),
    ] = False,
    database_url: DatabaseUrl = None,
) -> None:
    from oncebox_service.postgres import provision

    before, after = provision.migrate(find_url(database_url), drain=drain)
    if before == after:
        say(f"The schema is up to date, at revision {after}.")
    else:
        say(f"The schema is now at revision {after}.")
    if before is None:
        with open_database(database_url) as database:
            pin = f"namespace: {database.run(catalogs.own_namespace)}"
        say(
            f"Its provider keys are its own. To keep them through a rebuild, put `{pin}` in its catalog."
        )


def apply(
    file: CatalogFile = DEFAULT_CATALOG, replace: Replace = False, database_url: DatabaseUrl = None
) -> None:
    publish(load_catalog(file), database_url, may_loosen=replace)


def publish(catalog: Catalog, database_url: str | None, *, may_loosen: bool) -> None:
    with open_database(database_url) as database:
        applied = database.run(publishing.apply, catalog, actor(), may_loosen=may_loosen)
    if not applied.is_new:
        say(f"The catalog is unchanged, at version {applied.version}.")
        return
    lists = {"Added": applied.added, "Changed": applied.changed, "Removed": applied.removed}
    lists |= {"MCP servers": applied.servers, "Webhooks": applied.webhooks}
    changes = " ".join(f"{verb}: {', '.join(names)}." for verb, names in lists.items() if names)
    say(f"Applied catalog version {applied.version}. {changes}")
    if applied.removed:
        say("Unfinished effects of a removed kind wait until a catalog has it again.")


def grant(
    role: Role,
    kind: Kinds = None,
    tenant: Tenants = None,
    settle: Annotated[
        bool,
        typer.Option("--settle", help="It may pass on providers' reports too. Not for an agent."),
    ] = False,
    database_url: DatabaseUrl = None,
) -> None:
    with open_database(database_url) as database, database.transaction() as tx:
        grants.grant(tx, role, kind or (), tenant or (), settles=settle)
        rights = _rights(tx, role)
        if grants.can_bypass(tx, role):
            complain(
                f"warning: {role} can also write to the outbox's tables, and so skip the gate."
            )
    say(rights)


def revoke(
    role: Role,
    kind: Kinds = None,
    tenant: Tenants = None,
    settle: Annotated[bool, typer.Option("--settle", help="Only the right to settle.")] = False,
    database_url: DatabaseUrl = None,
) -> None:
    with open_database(database_url) as database, database.transaction() as tx:
        grants.revoke(tx, role, kind or (), tenant or (), only_settling=settle)
        rights = _rights(tx, role)
    say(rights)


def _rights(tx: Transaction, role: str) -> str:
    given = grants.grants_of(tx, role)
    settled = _covered([each for each in given if each.settles])
    more = f" It may settle {settled}." if settled else ""
    return f"{role} may record and read {_covered(given) or 'no kind'}.{more}"


def _covered(given: list[grants.Grant]) -> str:
    by_tenant: dict[str | None, list[str | None]] = defaultdict(list)
    for each in given:
        by_tenant[each.tenant].append(each.kind)
    parts = []
    for tenant, kinds in by_tenant.items():
        every = "every per_tenant kind" if tenant else "every kind"
        listed = every if None in kinds else ", ".join(filter(None, kinds))
        parts.append(f"{listed} for {tenant}" if tenant else listed)
    return "; ".join(parts)
