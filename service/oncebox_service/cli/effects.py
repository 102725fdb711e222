"""Commands that record an effect and look at effects."""

import sys
from dataclasses import replace
from typing import Annotated, Literal

import typer

from oncebox.errors import Conflict, NotFound, OnceboxError
from oncebox.outbox import Outbox
from oncebox.shared import reading
from oncebox.shared.jsontext import brief, dumps, encode
from oncebox.shared.models import Effect, Intent
from oncebox.shared.transactions import Transaction
from oncebox_core import audit, interventions
from oncebox_core.catalog import any_per_tenant, require_kind
from oncebox_core.effects import search
from oncebox_core.effects.causes import CauseName
from oncebox_core.reports import count_unapplied, unapplied
from oncebox_core.times import moment, time_zone
from oncebox_service import downloads, presenting
from oncebox_service.cli import options
from oncebox_service.presenting import print_trace
from oncebox_service.terminal import complain, print_json, print_table, say

_JSON_HELP = "JSON, @FILE, or - for standard input."


def record(
    kind: str,
    key: Annotated[str, typer.Option(help="The id of the event that calls for this effect.")],
    payload: Annotated[str, typer.Option(help=_JSON_HELP)],
    run: Annotated[str | None, typer.Option(help=f"Where it came from. {_JSON_HELP}")] = None,
    run_at: Annotated[str | None, typer.Option(help="Not before: 2h, or a moment.")] = None,
    as_json: options.AsJson = False,
    tenant: options.Tenant = None,
    database_url: options.DatabaseUrl = None,
) -> None:
    intent = Intent(
        kind,
        options.json_argument("payload", payload),
        key,
        None if run is None else options.json_argument("run", run),
        None if run_at is None else moment("--run-at", run_at, direction=1),
        tenant,
    )
    with options.open_database(database_url) as database:
        outbox = Outbox(database.engine)
        outbox.actor = options.actor()
        try:
            receipt = outbox.commit(intent)
        except Conflict as conflict:
            receipt = conflict.receipt
    if as_json:
        print_json(receipt.as_json())
    else:
        (complain if receipt.outcome == "conflict" else say)(
            f"{receipt.outcome}: {receipt.message}"
        )
    raise typer.Exit(receipt.outcome == "conflict")


@options.on_outbox("as_json", "tenant")
def list_effects(
    target: options.Target,
    kind: options.Kinds = None,
    state: options.States = None,
    key: options.Key = None,
    run: Annotated[str | None, typer.Option(help="Only effects of this run.")] = None,
    conversation: Annotated[
        str | None, typer.Option(help="Only those of this conversation.")
    ] = None,
    about: Annotated[
        str | None,
        typer.Option(help="Only those with this provider's id, or bound or subject value."),
    ] = None,
    need: Annotated[
        CauseName | None, typer.Option(help="Only those that need a person for this.")
    ] = None,
    server: options.Server = None,
    caller: options.Caller = None,
    since: options.Since = None,
    until: Annotated[
        str | None, typer.Option(help="Only those before this date or moment.")
    ] = None,
    time: Annotated[
        Literal["recorded", "done"], typer.Option(help="What --since and --until are of.")
    ] = "recorded",
    zone: Annotated[
        str | None, typer.Option(help="The time zone of those and of --csv, such as Europe/Berlin.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many.")] = 50,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all that match, as CSV.")] = False,
) -> None:
    tz = time_zone(zone)
    wanted = replace(
        options.make_filter(None, state, key, None, run),
        since=None if since is None else moment("--since", since, -1, tz),
        until=None if until is None else moment("--until", until, -1, tz),
        by_done=time == "done",
        need=need,
        kinds=options.kinds_of(target, kind, server),
        conversation=conversation,
        about=about,
        caller=caller,
    )
    effects: list[Effect] = []
    with target.open() as database, database.transaction() as tx:
        for name in kind or ():
            require_kind(tx, name)
        if as_csv:
            return _print_csv(tx, downloads.begin(tx, wanted, tz))
        page = search.Page([], "", has_more=True)
        while page.has_more and len(effects) < limit:
            size = min(limit - len(effects), search.MAX_PAGE)
            page = search.search(tx, wanted, size, page.cursor)
            effects += page.effects
        may_lack_tenant = (
            target.tenant is None and (key or run or conversation) and any_per_tenant(tx)
        )
    if target.as_json:
        print_json(effects)
    elif effects:
        print_table(
            ("ID", "KIND", "KEY", "STATE", "RECORDED (UTC)", "REASON"),
            ((e.id, e.kind, e.idempotency_key, e.state, e.created_at, e.reason) for e in effects),
        )
    else:
        advice = " For a tenant's, add --tenant, and give the key without the tenant."
        say(f"No effects match.{advice if may_lack_tenant else ''}")
    if page.has_more:
        complain(f"There are more than these {limit}. Raise --limit, or narrow the filters.")


def _print_csv(tx: Transaction, download: downloads.Download) -> None:
    part = download.heading
    while part.last_id is not None:
        sys.stdout.buffer.write(part.text.encode())
        part = download.part_after(tx, part.last_id)


@options.on_outbox("reason", "by", "as_json", "tenant")
def reports(
    target: options.Target,
    kind: options.Kinds = None,
    dismiss: Annotated[
        str | None, typer.Option(metavar="ID", help="Say that this flagged one needs nothing more.")
    ] = None,
) -> None:
    if dismiss is not None:
        if not target.run(interventions.dismiss_report, dismiss, target.order):
            raise NotFound("No report with that id is flagged. `oncebox reports` lists them.")
        return say("The report is dismissed.")
    found = target.run(unapplied, kind or None, search.MAX_PAGE)
    target.exit_with_json(found)
    if found:
        print_table(
            (
                "ID",
                "CAME (UTC)",
                "KIND",
                "TENANT",
                "REFERENCE OR KEY",
                "SAYS",
                "WHY IT SETTLED NOTHING",
            ),
            (
                (
                    r.id,
                    r.at,
                    r.kind,
                    r.tenant,
                    r.reference or r.provider_key,
                    r.outcome,
                    r.flag or "It fits no effect so far.",
                )
                for r in found
            ),
        )
    else:
        say("No report is flagged, or waits for its effect.")
    if len(found) == search.MAX_PAGE:
        complain(f"These are {len(found):,} of {target.run(count_unapplied, kind or None):,}.")


@options.on_outbox("as_json", "tenant")
def show(target: options.Target, effect_id: Annotated[int, typer.Argument(metavar="ID")]) -> None:
    with target.open() as database, database.transaction() as tx:
        story = presenting.read_story(tx, reading.get_effect(tx, effect_id), options.actor())
        conversation = presenting.read_conversation(tx, story.effect.conversation, of=story.effect)
        twins = search.by_ids(tx, story.effect.twins or [])[::-1]
    target.exit_with_json(story.as_json() | {"conversation_effects": [e.id for e in conversation]})
    effect, history, waiting_for = story.effect, story.history, story.waiting_for
    facts = {
        "Effect": f"{effect.id}, {effect.kind}",
        "Tenant": effect.tenant,
        "Key": effect.idempotency_key,
        "Conversation": effect.conversation,
        "State": effect.state,
        "Reason": None if effect.reason == waiting_for else effect.reason,
        "Waiting for": waiting_for,
        "Corrected by": effect.followed_by and f"Effect {effect.followed_by}",
        "Next look (UTC)": effect.due_at
        if effect.state == "waiting" or (effect.attempt and effect.state != "running")
        else None,
        "Warning": "This may have happened twice." if effect.possible_duplicate else None,
        "Safe to repeat until": effect.window_closes_at,
        "Provider key": effect.provider_key,
        "Reference": effect.reference,
        "Payload": _json(effect.payload),
        "Revision": effect.revision if effect.state == "awaiting_approval" else None,
        "Facts": _json(effect.facts or None),
        "Budgets": _json((effect.verdict or {}).get("budgets")),
        "Recommendations": _json((effect.run or {}).get("recommendations") or None),
        "Result": _json(effect.result),
        "Last reply": None if effect.result is not None else _json(effect.reply),
    }
    for each in story.actions:
        command = each.action + (f" --as {each.resolution}" if each.resolution else "")
        facts[f"{'If you' if each.is_possible else 'Cannot'} {command}"] = each.says
    print_table((), (row for row in facts.items() if row[1] is not None))
    print()
    print_table(
        ("TIME (UTC)", "STATE", "WHAT HAPPENED"),
        ((entry.at, entry.state, presenting.tell(entry)) for entry in history),
    )
    if twins:
        _print_others("MAY REPEAT", twins)
    if story.stopped_calls:
        print()
        print_table(
            ("STOPPED (UTC)", "KIND", "PAYLOAD", "WHY"),
            (
                (each.at, each.kind, brief(each.payload, 100), presenting.tell_stop(each))
                for each in story.stopped_calls
            ),
        )
    if len(conversation) > 1:
        _print_others("CONVERSATION", conversation)


def _print_others(heading: str, effects: list[Effect]) -> None:
    print()
    print_table(
        (heading, "KIND", "KEY", "STATE", "PAYLOAD", "REASON"),
        (
            (e.id, e.kind, e.idempotency_key, e.state, brief(e.payload, 100), e.reason)
            for e in effects
        ),
    )


def _json(value: object) -> str | None:
    if value is None:
        return None
    text = dumps(value)
    return text if len(text) <= 2000 else f"{text[:2000]}... (--json has it all)"


audit_commands = typer.Typer(no_args_is_help=True)
_SEAL_PATIENCE_SECONDS = 5


@options.on_outbox("as_json", "tenant")
def trace(target: options.Target, run_id: Annotated[str, typer.Argument(metavar="RUN")]) -> None:
    found = target.run(audit.trace, run_id)
    (print_json if target.as_json else print_trace)(found)


@audit_commands.command()
@options.on_outbox()
def head(target: options.Target) -> None:
    """Seal what has been written, and print the chain's head. Keep it somewhere else."""
    with target.open() as database:
        say(str(audit.seal_everything(database, _SEAL_PATIENCE_SECONDS)))


@audit_commands.command()
@options.on_outbox()
def verify(
    target: options.Target,
    head: Annotated[str | None, typer.Option(help="A head that you kept elsewhere.")] = None,
    archive: options.Archive = None,
) -> None:
    """Check the history and the archive against the seals. Exits with 1 at the first altered or missing row."""
    found = target.run(audit.verify, head, archive)
    if found.fault:
        raise OnceboxError(found.fault)
    say(f"{found.sealed_rows} sealed history rows are intact. The head is {found.head}")


@audit_commands.command()
@options.on_outbox()
def export(target: options.Target) -> None:
    """Write the history and its seals to standard output, as JSON Lines."""
    with target.open() as database, database.transaction() as tx:
        sys.stdout.buffer.writelines(encode(line) + b"\n" for line in audit.export(tx))
    sys.stdout.buffer.flush()
