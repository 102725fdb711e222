"""Commands that say how a deployment and its agents are doing."""

import math
from typing import Annotated

import typer

from oncebox_core.moments import moment
from oncebox_core.operations.reports import fresh_report
from oncebox_service.cli.options import (
    AsJson,
    DatabaseUrl,
    Kinds,
    RedisUrl,
    Tenant,
    duration,
    open_database,
)
from oncebox_service.presenting import scorecard, words
from oncebox_service.presenting.terminal import print_json, print_table, say
from oncebox_service.runtime.settings import load_settings


def doctor(
    kind: Kinds = None,
    long_transaction: Annotated[str, typer.Option(help="What counts as long.")] = "1m",
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
    redis_url: RedisUrl = None,
) -> None:
    from oncebox_service.runtime.doctor import examine

    long_seconds = duration("--long-transaction", long_transaction)
    settings = load_settings(database_url=database_url, redis_url=redis_url)
    findings = examine(settings.database_url, settings.redis_url, kind or [], long_seconds)
    if as_json:
        print_json(findings)
    else:
        rows = []
        for finding in findings:
            rows.append((str(finding.status), finding.check, finding.detail))
            rows += [("", "", f"Fix: {finding.fix}")] if finding.fix else []
        print_table((), rows)
    raise typer.Exit(any(finding.status == "problem" for finding in findings))


def report(
    since: Annotated[str, typer.Option(help="24h, 2026-03-01 (UTC) or a moment.")] = "7d",
    kind: Kinds = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
    database_url: DatabaseUrl = None,
) -> None:
    start, kinds = moment("--since", since, direction=-1), tuple(kind) if kind else None
    with open_database(database_url, tenant) as database:
        found = fresh_report(database, start, kinds, patience_seconds=math.inf)
    if as_json:
        print_json(found)
        return
    say(f"Since {found.since:%Y-%m-%d %H:%M} UTC")
    print_table((), ((each.name, each.value, each.basis) for each in scorecard.scores(found)))
    if len(found.workflows) > 1:
        print()
        print_table(
            ("WORKFLOW", "RUNS", "COMPLETE", "COST", "PER COMPLETE"),
            (
                (w.workflow or "(unnamed)", w.runs, w.complete, *map(words.amount, costs))
                for w in found.workflows
                for costs in [(w.cost, w.cost_per_complete_workflow)]
            ),
        )
