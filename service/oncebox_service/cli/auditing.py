"""Commands that account for what happened."""

import sys
import time
from typing import Annotated, Any

import typer

from oncebox._jsontext import dumps, encode
from oncebox.errors import OnceboxError
from oncebox_core.store.audit import horizons, runs, seals
from oncebox_service.cli.options import (
    AsJson,
    DatabaseUrl,
    open_database,
)
from oncebox_service.presenting.terminal import print_json, print_table, say

commands = typer.Typer()
audit = typer.Typer(name="audit", help="Check and export the sealed history.", no_args_is_help=True)
_PANEL = "Audit"
_SEAL_PATIENCE_SECONDS = 5


@commands.command(rich_help_panel=_PANEL)
def trace(
    run_id: Annotated[str, typer.Argument(metavar="RUN")],
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Show what a run intended, what ruled on it, and what came of it."""
    with open_database(database_url) as database:
        found = database.run(runs.trace, run_id)
    (print_json if as_json else print_trace)(found)


def print_trace(found: dict[str, Any]) -> None:
    rows = [("Run", found["run_id"]), ("Workflow", found["workflow"])]
    rows += [("Tools used", ", ".join(found["tools_used"])), ("Cost", found["cost"])]
    rows += [("Note", dumps(note)) for note in found["notes"]]
    for effect in found["effects"]:
        decision, policy, approval = (
            effect["decision"],
            effect["policy_applied"],
            effect["approval"],
        )
        execution = effect["execution"]
        rows += [
            (f"Effect {effect['id']}", f"{decision['action']}, {effect['state']}"),
            ("  decision", dumps(decision["payload"])),
            *(("  recommended", dumps(each)) for each in decision["recommendations"]),
        ]
        if policy:
            rule = f"by {policy['rule']}" if policy["rule"] else "by no rule"
            rows += [
                (
                    "  policy",
                    f"{policy['decision']} {rule}, catalog version {policy['catalog_version']}",
                )
            ]
            rows += [("  facts", policy["facts"] and dumps(policy["facts"]))]
        rows += [
            ("  approved", f"by {a['by']} at {a['at']}")
            for a in (approval or {}).get("approvals", [])
        ]
        tries = f"{execution['attempts']} attempt{'s' * (execution['attempts'] != 1)}"
        rows += [
            (
                "  execution",
                f"{execution['idempotency_key']}, {tries}, result {dumps(execution['result'])}",
            )
        ]
    print_table((), [row for row in rows if row[1]])


@audit.command()
def head(database_url: DatabaseUrl = None) -> None:
    """Seal what has been written, and print the chain's head. Keep it somewhere else."""
    with open_database(database_url) as database:
        horizon = database.run(horizons.horizon)
        deadline = time.monotonic() + _SEAL_PATIENCE_SECONDS
        while database.run(seals.head).upto < horizon.upto and time.monotonic() < deadline:
            while database.run(horizons.has_passed, horizon) and database.run(
                seals.seal_block, horizon.upto
            ):
                pass
            time.sleep(0.02)
        say(str(database.run(seals.head)))


@audit.command()
def verify(
    head: Annotated[str | None, typer.Option(help="A head that you kept elsewhere.")] = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Check the history against its seals. Exits with 1 at the first altered or missing row."""
    with open_database(database_url) as database:
        found = database.run(seals.verify, head)
    if found.fault:
        raise OnceboxError(found.fault)
    say(f"{found.sealed_rows} sealed history rows are intact. The head is {found.head}")


@audit.command()
def export(database_url: DatabaseUrl = None) -> None:
    """Write the history and its seals to standard output, as JSON Lines."""
    with open_database(database_url) as database, database.transaction() as db:
        sys.stdout.buffer.writelines(encode(line) + b"\n" for line in seals.export(db))
    sys.stdout.buffer.flush()
