"""The commands for whoever is on call: health, recovery, archiving and tenants."""

import math
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from oncebox.errors import InvalidInput
from oncebox.shared.jsontext import brief
from oncebox_core import archive_files, archiving, failover, observations, tenants
from oncebox_core.catalog import require_kind
from oncebox_core.failover import Lost, Situation
from oncebox_core.interventions import Order
from oncebox_core.stats import by_cause, measure, measure_afresh
from oncebox_core.times import moment
from oncebox_service import presenting, terminal
from oncebox_service.cli import options
from oncebox_service.cli.deciding import DryRun
from oncebox_service.presenting import troubles
from oncebox_service.settings import load_settings
from oncebox_service.terminal import complain, counted, print_json, print_table, say


def doctor(
    kind: options.Kinds = None,
    long_transaction: Annotated[str, typer.Option(help="What counts as long.")] = "1m",
    as_json: options.AsJson = False,
    database_url: options.DatabaseUrl = None,
    redis_url: options.RedisUrl = None,
) -> None:
    from oncebox_service.doctor import examine

    long_seconds = options.duration("--long-transaction", long_transaction)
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


@options.on_outbox("as_json", "tenant")
def report(
    target: options.Target,
    since: Annotated[str, typer.Option(help="24h, 2026-03-01 (UTC) or a moment.")] = "7d",
    kind: options.Kinds = None,
    server: options.Server = None,
    caller: options.Caller = None,
    observed: Annotated[
        bool, typer.Option("--observed", help="What enforcing would have done to observed calls.")
    ] = False,
) -> None:
    start, kinds = moment("--since", since, direction=-1), options.kinds_of(target, kind, server)
    if observed:
        _report_observed(target, start, kinds, caller)
        return
    with target.open() as database:
        if caller:
            found = database.run(measure, start, kinds, caller=caller)
        else:
            found = measure_afresh(database, start, kinds, patience_seconds=math.inf)
    target.exit_with_json(found)
    say(f"Since {found.since:%Y-%m-%d %H:%M} UTC")
    print_table((), ((each.name, each.value, each.basis) for each in presenting.scores(found)))
    print()
    say("Needs a person now:" if found.needs else "Nothing needs a person now.")
    for need in by_cause(found.needs):
        say(f"  {presenting.tell_need(need)} {presenting.where_to_see(need)}")
    if len(found.workflows) > 1:
        print()
        print_table(
            ("WORKFLOW", "RUNS", "COMPLETE", "COST", "PER COMPLETE"),
            (
                (w.workflow or "(unnamed)", w.runs, w.complete, *map(terminal.amount, costs))
                for w in found.workflows
                for costs in [(w.cost, w.cost_per_complete_workflow)]
            ),
        )


def _report_observed(
    target: options.Target, since: datetime, kinds: tuple[str, ...] | None, caller: str | None
) -> None:
    found = target.run(observations.report, since, kinds, caller)
    target.exit_with_json(found)
    say(f"Observed since {since:%Y-%m-%d %H:%M} UTC{'' if found else ': no call.'}")
    for each in found:
        print()
        say(f"{each.kind}, called by {each.caller}: {presenting.tell_observed(each)}")
        if each.examples:
            rows = ((e.id, e.key, brief(e.payload, 60), e.reason or e.would) for e in each.examples)
            print_table(("EFFECT", "EVENT", "CALL", "FINDING"), rows)


def _flag(name: str, meaning: str) -> Any:
    return typer.Option(name, help=meaning)


@options.on_outbox("as_json")
def recover(
    target: options.Target,
    doubt: Annotated[
        bool, _flag("--doubt", "Put in doubt what may have been sent, and release the rest.")
    ] = False,
    nothing_lost: Annotated[
        bool, _flag("--nothing-lost", "Release everything, after a planned move.")
    ] = False,
    rewound: Annotated[
        bool, _flag("--rewound", "Say that it was restored, where that cannot be noticed.")
    ] = False,
) -> None:
    if nothing_lost and (doubt or rewound):
        raise InvalidInput("--nothing-lost contradicts --doubt and --rewound. Choose one.")
    with target.open() as database:
        if rewound:
            database.run(failover.declare_gap)
        situation = database.run(failover.situation)
        if target.as_json:
            print_json(situation)
        elif situation:
            _show(situation)
        tell = complain if target.as_json else say
        if doubt:
            count = failover.end_in_doubt(database, options.actor())
            tell(
                f"Put {counted(count, 'effect')} in doubt, and released the rest. See `oncebox "
                f"list --state in_doubt`."
            )
        elif nothing_lost:
            database.run(failover.end_with_nothing_lost, options.actor())
            tell("Released every kind.")
        elif situation and not target.as_json:
            say(_advice(situation))
        elif not target.as_json:
            say("The database shows no sign of having gone back in time.")
            _show_unrecorded(database.run(failover.unrecorded_claims))


def _show_unrecorded(calls: list[Lost]) -> None:
    if calls:
        say(
            "An earlier gap made these calls. Have their events delivered again, to get them on record."
        )
        print_table(("KIND", "KEY"), ((each.kind, each.key) for each in calls))


def _show(situation: Situation) -> None:
    gap = situation.gap
    say(f"The database may have gone back in time. {gap.cause}")
    print_table((), [("Last known (UTC)", gap.since), ("Noticed (UTC)", gap.noticed_at)])
    print_table(
        ("KIND", "NOW", "UNFINISHED", "LOST CLAIMS", "OF THOSE, RECORDED"),
        (
            (s.kind, "held" if s.is_held else "goes on", s.unfinished, s.lost, s.recorded)
            for s in situation.stakes
        ),
    )


def _advice(situation: Situation) -> str:
    gap = situation.gap
    if gap.guarded_kinds and (gap.holds_in_place or gap.is_accounted_for):
        return (
            f"Dispatchers cannot vouch for the guarded calls of {', '.join(gap.guarded_kinds)}. If this was a "
            "planned move that lost nothing, use --nothing-lost. Otherwise have the events of the gap "
            "delivered again, and then use --doubt."
        )
    if gap.is_accounted_for and not gap.is_loss_seen:
        return "Every dispatcher has found its last commit, so work goes on by itself in a moment."
    if gap.is_accounted_for:
        return (
            "Every dispatcher has written down its lost claims, which --json lists. "
            "--doubt puts only those in doubt, also if they are recorded again later."
        )
    silent = f" These have not: {', '.join(gap.owing)}." if gap.owing else ""
    planned = " If this was a planned move that lost nothing, use --nothing-lost."
    return (
        f"Not every dispatcher of that time has written down all that it sent.{silent} So --doubt "
        "takes every unfinished effect for sent, and cannot know those that are recorded again "
        "afterwards. Have the events of the gap delivered again first."
        f"{'' if situation.lost else planned}"
    )


@options.on_outbox("as_json")
def archive(
    target: options.Target,
    folder: Annotated[Path, typer.Argument(help="Where the files go. It is made if need be.")],
    older_than: Annotated[
        str, typer.Option(metavar="90d", help="How long ago an event must have ended.")
    ],
) -> None:
    seconds = options.duration("--older-than", older_than)
    with target.open() as database:
        done = archiving.archive(database, folder, seconds)
    target.exit_with_json(done)
    notes = f" and {counted(done.notes, 'note')}" if done.notes else ""
    say(f"Archived {counted(done.effects, 'effect')}{notes}, in {counted(done.files, 'file')}.")
    for why, count in done.left.items():
        say(f"Left in the database, of effects that {why}: {count:,}.")


_NAMED = 20


@options.on_outbox("tenant", "as_json")
def list_tenants(target: options.Target, kind: options.Kinds = None) -> None:
    with target.open() as database, database.transaction() as tx:
        found = tenants.standings(
            tx, tuple(require_kind(tx, name) for name in kind) if kind else None
        )
    target.exit_with_json(found)
    if found:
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
    reason: options.Reason = None,
    by: options.By = None,
    dry_run: DryRun = False,
    archive: options.Archive = None,
    as_json: options.AsJson = False,
    database_url: options.DatabaseUrl = None,
) -> None:
    if len(given := {named, tenant} - {None}) != 1:
        raise InvalidInput("Name one tenant, as in `oncebox offboard acme`.")
    name = given.pop() or ""
    with options.open_database(database_url) as database:
        done = tenants.offboard(database, name, Order(options.actor(by), reason), dry_run=dry_run)
        if as_json:
            print_json(done)
        else:
            _report(done, dry_run=dry_run)
        if not dry_run and (files := archive_files.erase_due(database, archive)) and not as_json:
            say(f"Rewrote {counted(files, 'file')} of the archive.")
    raise typer.Exit(bool(done.unsettled or done.still_needed) and not dry_run)


def _report(done: tenants.Offboarded, *, dry_run: bool) -> None:
    cancelled, erased = counted(done.cancelled, "effect"), counted(done.erased, "effect")
    if dry_run:
        archived = f", plus {done.archived:,} in the archive" if done.archived else ""
        say(f"Would cancel {cancelled}, and erase up to {erased}{archived}. Nothing was changed.")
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
