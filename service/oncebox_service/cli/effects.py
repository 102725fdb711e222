"""Commands that record an effect and look at effects."""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from oncebox._jsontext import brief, dumps
from oncebox._postgres import reading
from oncebox._postgres.transactions import Transaction
from oncebox.errors import Conflict
from oncebox.models import Effect, Intent
from oncebox.outbox import Outbox
from oncebox_core.moments import moment
from oncebox_core.store.effects import provider_reports, search
from oncebox_core.store.effects.search import Filter
from oncebox_core.store.kinds import any_per_tenant, require_kind
from oncebox_service.cli.options import (
    AsJson,
    DatabaseUrl,
    Key,
    Kinds,
    Since,
    States,
    Tenant,
    actor,
    json_argument,
    make_filter,
    open_database,
)
from oncebox_service.presenting import spreadsheet, timeline
from oncebox_service.presenting.terminal import complain, print_json, print_table, say

_JSON_HELP = "JSON, @FILE, or - for standard input."


def record(
    kind: str,
    key: Annotated[str, typer.Option(help="The id of the event that calls for this effect.")],
    payload: Annotated[str, typer.Option(help=_JSON_HELP)],
    run: Annotated[str | None, typer.Option(help=f"Where it came from. {_JSON_HELP}")] = None,
    run_at: Annotated[str | None, typer.Option(help="Not before: 2h, or a moment.")] = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
    database_url: DatabaseUrl = None,
) -> None:
    intent = Intent(
        kind,
        json_argument("payload", payload),
        key,
        None if run is None else json_argument("run", run),
        None if run_at is None else moment("--run-at", run_at, direction=1),
        tenant,
    )
    with open_database(database_url) as database:
        outbox = Outbox(database.engine)
        outbox.actor = actor()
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


def list_effects(
    kind: Kinds = None,
    state: States = None,
    key: Key = None,
    run: Annotated[str | None, typer.Option(help="Only effects of this run.")] = None,
    conversation: Annotated[
        str | None, typer.Option(help="Only those of this conversation.")
    ] = None,
    about: Annotated[
        str | None, typer.Option(help="Only those with this value in a bound or subject field.")
    ] = None,
    since: Since = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many.")] = 50,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print all that match, as CSV.")] = False,
    as_json: AsJson = False,
    tenant: Tenant = None,
    database_url: DatabaseUrl = None,
) -> None:
    wanted = replace(
        make_filter(kind, state, key, since, run), conversation=conversation, about=about
    )
    effects: list[Effect] = []
    with open_database(database_url, tenant) as database, database.transaction() as tx:
        for name in kind or ():
            require_kind(tx, name)
        if as_csv:
            return _print_csv(tx, wanted)
        page = search.Page([], "", has_more=True)
        while page.has_more and len(effects) < limit:
            size = min(limit - len(effects), search.MAX_PAGE)
            page = search.search(tx, wanted, size, page.cursor)
            effects += page.effects
        may_lack_tenant = tenant is None and (key or run or conversation) and any_per_tenant(tx)
    if as_json:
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


def _print_csv(tx: Transaction, wanted: Filter) -> None:
    part = spreadsheet.Part(spreadsheet.HEADING, 0)
    while part.last_id is not None:
        sys.stdout.buffer.write(part.text.encode())
        part = spreadsheet.next_part(tx, wanted, part.last_id)


def reports(
    kind: Kinds = None,
    as_json: AsJson = False,
    tenant: Tenant = None,
    database_url: DatabaseUrl = None,
) -> None:
    with open_database(database_url, tenant) as database:
        found = database.run(provider_reports.unapplied, kind or None, search.MAX_PAGE)
    if as_json:
        print_json(found)
    elif found:
        print_table(
            ("CAME (UTC)", "KIND", "TENANT", "REFERENCE OR KEY", "SAYS", "WHY IT SETTLED NOTHING"),
            (
                (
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
        say("Every report of the last seven days has found its effect.")


def show(
    effect_id: Annotated[int, typer.Argument(metavar="ID")],
    as_json: AsJson = False,
    tenant: Tenant = None,
    database_url: DatabaseUrl = None,
) -> None:
    with open_database(database_url, tenant) as database, database.transaction() as tx:
        story = timeline.read_story(tx, reading.get_effect(tx, effect_id))
        conversation = timeline.read_conversation(tx, story.effect.conversation, of=story.effect)
        twins = search.by_ids(tx, story.effect.twins or [])[::-1]
    if as_json:
        print_json(story.as_json() | {"conversation_effects": [e.id for e in conversation]})
        return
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
    print_table((), (row for row in facts.items() if row[1] is not None))
    print()
    print_table(
        ("TIME (UTC)", "STATE", "WHAT HAPPENED"),
        ((entry.at, entry.state, timeline.tell(entry)) for entry in history),
    )
    if twins:
        _print_others("MAY REPEAT", twins)
    if story.stopped_calls:
        print()
        print_table(
            ("STOPPED (UTC)", "KIND", "PAYLOAD", "WHY"),
            (
                (each.at, each.kind, brief(each.payload, 100), timeline.tell_stop(each))
                for each in story.stopped_calls
            ),
        )
    if len(conversation) > 1:
        _print_others("CONVERSATION", conversation)


def _print_others(heading: str, effects: list[Effect]) -> None:
    print()
    print_table(
        (heading, "KIND", "KEY", "STATE", "PAYLOAD"),
        ((e.id, e.kind, e.idempotency_key, e.state, brief(e.payload, 100)) for e in effects),
    )


def _json(value: object) -> str | None:
    if value is None:
        return None
    text = dumps(value)
    return text if len(text) <= 2000 else f"{text[:2000]}... (--json has it all)"
