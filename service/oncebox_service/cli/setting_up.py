"""Commands that set an outbox up: its catalog, its schema and who may use it."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from oncebox._postgres.database import find_url
from oncebox._postgres.transactions import Db
from oncebox.errors import InvalidInput
from oncebox_core.catalog.loading import Catalog, load_catalog
from oncebox_core.store import catalogs
from oncebox_core.store.access import grants
from oncebox_service.cli.options import (
    DEFAULT_CATALOG,
    CatalogFile,
    DatabaseUrl,
    Kinds,
    actor,
    open_database,
)
from oncebox_service.presenting.terminal import complain, say

commands = typer.Typer()
_PANEL = "Set up"
Role = Annotated[str, typer.Argument(help="A database role.")]


@commands.command(rich_help_panel=_PANEL)
def init(file: CatalogFile = DEFAULT_CATALOG) -> None:
    """Write a starter catalog."""
    try:
        with file.open("xb") as catalog:
            catalog.write(files("oncebox_service").joinpath("starter.yaml").read_bytes())
    except OSError as error:
        raise InvalidInput(f"Cannot write {file}: {error.strerror}. Name a new file.") from None
    say(f"Wrote {file}. Edit it, then run `oncebox up {file}`.")


@commands.command(rich_help_panel=_PANEL)
def check(file: CatalogFile = DEFAULT_CATALOG) -> None:
    """Validate a catalog. It needs no database and no secrets."""
    catalog = checked_catalog(file)
    say(f"{file} is valid. Its kinds: {', '.join(catalog.definitions) or 'none'}.")


def checked_catalog(file: Path) -> Catalog:
    catalog = load_catalog(file)
    for warning in catalog.warnings:
        complain(warning)
    return catalog


@commands.command(rich_help_panel=_PANEL)
def migrate(database_url: DatabaseUrl = None) -> None:
    """Create or upgrade the outbox's schema. Safe to run at any time, also twice at once."""
    from oncebox_service.postgres import provision

    before, after = provision.migrate(find_url(database_url))
    if before == after:
        say(f"The schema is up to date, at revision {after}.")
    else:
        say(f"The schema is now at revision {after}.")


@commands.command(rich_help_panel=_PANEL)
def apply(file: CatalogFile = DEFAULT_CATALOG, database_url: DatabaseUrl = None) -> None:
    """Publish a catalog as a new version. Running processes pick it up."""
    publish(checked_catalog(file), database_url)


def publish(catalog: Catalog, database_url: str | None) -> None:
    with open_database(database_url) as database:
        applied = database.run(catalogs.apply, catalog, actor())
    if not applied.is_new:
        say(f"The catalog is unchanged, at version {applied.version}.")
        return
    lists = {"Added": applied.added, "Changed": applied.changed, "Removed": applied.removed}
    changes = " ".join(f"{verb}: {', '.join(names)}." for verb, names in lists.items() if names)
    say(f"Applied catalog version {applied.version}. {changes}")
    if applied.removed:
        say("Unfinished effects of a removed kind wait until a catalog has it again.")


@commands.command(rich_help_panel=_PANEL)
def grant(role: Role, kind: Kinds = None, database_url: DatabaseUrl = None) -> None:
    """Let a database role record and read effects, and nothing else."""
    with open_database(database_url) as database, database.transaction() as db:
        grants.grant(db, role, kind or ())
        rights = _rights(db, role)
        if grants.can_bypass(db, role):
            complain(
                f"warning: {role} can also write to the outbox's tables, and so skip the gate."
            )
    say(rights)


@commands.command(rich_help_panel=_PANEL)
def revoke(role: Role, kind: Kinds = None, database_url: DatabaseUrl = None) -> None:
    """Take back a grant."""
    with open_database(database_url) as database, database.transaction() as db:
        grants.revoke(db, role, kind or ())
        rights = _rights(db, role)
    say(rights)


def _rights(db: Db, role: str) -> str:
    kinds = grants.granted_kinds(db, role)
    listed = "every kind" if None in kinds else ", ".join(filter(None, kinds)) or "no kind"
    return f"{role} may record and read {listed}."
