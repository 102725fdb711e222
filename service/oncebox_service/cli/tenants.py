"""Commands for tenants as a whole."""

from collections.abc import Sequence
from typing import Annotated

import typer

from oncebox.errors import InvalidInput
from oncebox_core.operations import offboarding
from oncebox_core.operations.orders import Order
from oncebox_core.store.kinds import require_kind
from oncebox_core.store.stats import tenants
from oncebox_service.cli.deciding import DryRun
from oncebox_service.cli.options import (
    AsJson,
    By,
    DatabaseUrl,
    Kinds,
    Reason,
    Tenant,
    actor,
    open_database,
)
from oncebox_service.presenting.tenants import troubles
from oncebox_service.presenting.terminal import print_json, print_table, say
from oncebox_service.presenting.words import counted

_NAMED = 20


def list_tenants(
    kind: Kinds = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    with open_database(database_url, tenant) as database, database.transaction() as tx:
        found = tenants.standings(
            tx, tuple(require_kind(tx, name) for name in kind) if kind else None
        )
    if as_json:
        print_json(found)
    elif found:
        print_table(
            ("TENANT", "BACKLOG", "APPROVALS", "IN DOUBT", "BREAKER", "TROUBLE"),
            (
                (
                    t.tenant,
                    t.backlog,
                    t.awaiting_approval,
                    t.in_doubt,
                    f"open: {', '.join(t.breakers)}" if t.breakers else "closed",
                    " ".join(f"{each.word}: {each.why}" for each in troubles(t)),
                )
                for t in found
            ),
        )
    else:
        say("No effect has a tenant.")


def offboard(
    named: Annotated[str | None, typer.Argument(metavar="TENANT")] = None,
    tenant: Annotated[str | None, typer.Option(hidden=True)] = None,
    reason: Reason = None,
    by: By = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    if len(given := {named, tenant} - {None}) != 1:
        raise InvalidInput("Name one tenant, as in `oncebox offboard acme`.")
    name = given.pop() or ""
    with open_database(database_url) as database:
        done = offboarding.offboard(database, name, Order(actor(by), reason), dry_run=dry_run)
    if as_json:
        print_json(done)
    else:
        _report(done, dry_run=dry_run)
    raise typer.Exit(bool(done.unsettled or done.still_needed) and not dry_run)


def _report(done: offboarding.Offboarded, *, dry_run: bool) -> None:
    cancelled, erased = counted(done.cancelled, "effect"), counted(done.erased, "effect")
    if dry_run:
        say(f"Would cancel {cancelled}, and erase up to {erased}. Nothing was changed.")
    else:
        say(
            f"Cancelled {cancelled}, and erased {erased}. Keys, run ids and who decided what are kept."
        )
        say(f"{done.tenant} stays paused, until `oncebox resume --tenant {done.tenant}`.")
    if done.revoked:
        say(
            f"{'Would revoke' if dry_run else 'Revoked'} its own tokens: {', '.join(done.revoked)}."
        )
    left: list[tuple[str, Sequence[object], str]] = [
        ("These effects may have been sent", done.unsettled, "Resolve them, then offboard again."),
        ("These are kept until their events end", done.still_needed, "Offboard again then."),
        ("These tokens still have access", done.tokens, "`oncebox token revoke` ends each."),
        ("These roles still have access", done.roles, "`oncebox revoke ROLE --tenant` ends that."),
    ]
    for what, items, advice in left:
        if items:
            more = f" and {len(items) - _NAMED:,} more" if items[_NAMED:] else ""
            say(f"{what}: {', '.join(map(str, items[:_NAMED]))}{more}. {advice}")
