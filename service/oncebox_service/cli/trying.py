"""Commands that show what the gate would do."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from oncebox._jsontext import dumps
from oncebox._limits import checked_json
from oncebox._postgres.database import find_url
from oncebox._tenants import checked_tenant, tenants_key
from oncebox.errors import InvalidInput, UnknownKind, suggest
from oncebox_core.catalog.loading import load_catalog
from oncebox_core.catalog.model.kind import StoredKind
from oncebox_core.operations import simulation
from oncebox_core.operations.scopes import make_scope
from oncebox_core.store import catalogs
from oncebox_core.store.kinds import require_kind
from oncebox_service.cli.options import (
    AsJson,
    CatalogFile,
    DatabaseUrl,
    Kinds,
    Since,
    Tenant,
    import_from,
    json_argument,
    make_filter,
    open_database,
)
from oncebox_service.presenting.terminal import print_json, print_table, say

_SHOWN_CHANGES = 50


def explain(
    kind: str,
    payload: Annotated[str, typer.Option(help="JSON, @FILE, or - for standard input.")],
    key: Annotated[str, typer.Option(help="For rules that read it.")] = "EXAMPLE",
    run: Annotated[str | None, typer.Option(help="The run's claims, as JSON.")] = None,
    catalog: Annotated[
        Path | None, typer.Option(help="A file, in place of the applied one.")
    ] = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
    database_url: DatabaseUrl = None,
) -> None:
    from oncebox_dispatcher.gate import explanation
    from oncebox_dispatcher.secrets import Secrets

    definition = _kind(kind, catalog, database_url)
    if definition.per_tenant != bool(checked_tenant(tenant)):
        advice = (
            "is a per_tenant kind. Give --tenant"
            if definition.per_tenant
            else "has no tenants. Leave --tenant out"
        )
        raise InvalidInput(f"{kind} {advice}.")
    secrets = Secrets.of(definition)
    fields = checked_json("payload", json_argument("payload", payload))
    claims = None if run is None else checked_json("run", json_argument("run", run))
    scope = make_scope(
        definition,
        kind,
        tenants_key(tenant, key),
        fields,
        claims,
        secrets.reveal,
        event_key=key,
        tenant=tenant or "",
    )
    import_from(Path.cwd())
    found = asyncio.run(explanation.explain(find_url(database_url), definition, scope, secrets))
    if as_json:
        print_json(found)
        return
    rows = [("Fact", name, dumps(value)) for name, value in found.facts.items()]
    rows += [
        (
            each.stage.capitalize(),
            each.label,
            str(each.gave).lower() if isinstance(each.gave, bool) else each.gave,
        )
        for each in found.tested
    ]
    rows += [
        ("Budget", b["name"], f"takes {b['amount']} of {b['left']} left") for b in found.budgets
    ]
    print_table((), [*rows, ("Verdict", found.decision, found.reason)])


def _kind(name: str, file: Path | None, database_url: str | None) -> StoredKind:
    if file is None:
        with open_database(database_url) as database, database.transaction() as tx:
            return catalogs.newest_kind(tx, require_kind(tx, name))
    definitions = load_catalog(file).definitions
    if name not in definitions:
        raise UnknownKind(f"{file} has no kind {name}. {suggest(name, definitions)}")
    return StoredKind.model_validate(definitions[name])


def simulate(
    file: CatalogFile,
    kind: Kinds = None,
    since: Since = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
    database_url: DatabaseUrl = None,
) -> None:
    catalog, wanted = load_catalog(file), make_filter(kind, None, None, since)
    with open_database(database_url, tenant) as database:
        report = database.run(simulation.simulate, catalog, wanted).as_json()
    if as_json:
        print_json(report)
        return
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
