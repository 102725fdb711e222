"""Commands that account for what happened."""

import sys
from typing import Annotated

import typer

from oncebox._jsontext import encode
from oncebox.errors import OnceboxError
from oncebox_core.operations import audit, traces
from oncebox_core.store.audit import seals
from oncebox_service.cli.options import (
    AsJson,
    DatabaseUrl,
    Tenant,
    open_database,
)
from oncebox_service.presenting.terminal import print_json, say
from oncebox_service.presenting.traces import print_trace

audit_commands = typer.Typer(no_args_is_help=True)
_SEAL_PATIENCE_SECONDS = 5


def trace(
    run_id: Annotated[str, typer.Argument(metavar="RUN")],
    as_json: AsJson = False,
    tenant: Tenant = None,
    database_url: DatabaseUrl = None,
) -> None:
    with open_database(database_url, tenant) as database:
        found = database.run(traces.trace, run_id)
    (print_json if as_json else print_trace)(found)


@audit_commands.command()
def head(database_url: DatabaseUrl = None) -> None:
    """Seal what has been written, and print the chain's head. Keep it somewhere else."""
    with open_database(database_url) as database:
        say(str(audit.seal_everything(database, _SEAL_PATIENCE_SECONDS)))


@audit_commands.command()
def verify(
    head: Annotated[str | None, typer.Option(help="A head that you kept elsewhere.")] = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Check the history against its seals. Exits with 1 at the first altered or missing row."""
    with open_database(database_url) as database:
        found = database.run(audit.verify, head)
    if found.fault:
        raise OnceboxError(found.fault)
    say(f"{found.sealed_rows} sealed history rows are intact. The head is {found.head}")


@audit_commands.command()
def export(database_url: DatabaseUrl = None) -> None:
    """Write the history and its seals to standard output, as JSON Lines."""
    with open_database(database_url) as database, database.transaction() as tx:
        sys.stdout.buffer.writelines(encode(line) + b"\n" for line in seals.export(tx))
    sys.stdout.buffer.flush()
