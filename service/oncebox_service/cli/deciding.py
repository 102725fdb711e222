"""Commands for what people decide."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer
from msgspec import Struct

from oncebox.errors import InvalidInput, OnceboxError
from oncebox.shared.database import Database
from oncebox.shared.models import Effect
from oncebox.shared.transactions import Transaction
from oncebox_core import approvals, archive_files, interventions, retention, tenants
from oncebox_core.effects import search
from oncebox_core.effects.search import Filter
from oncebox_core.interventions import Order, Resolution
from oncebox_core.undo import undo_event
from oncebox_service.cli import options
from oncebox_service.terminal import complain, counted, print_json, print_table, say

_SAMPLE = 20

EffectId = Annotated[
    int | None, typer.Argument(metavar="[ID]", help="One effect. Or choose many by the filters.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Correct a field. It is gated again."),
]
Act = Callable[[Transaction, int], Effect]


class Selection(Struct, frozen=True):
    """Which effects a command is about, and how it reports."""

    effect_id: int | None
    wanted: Filter
    order: Order
    dry_run: bool
    as_json: bool
    tenant: str | None
    database_url: str | None

    def apply(self, operation: str, act: Act) -> None:
        if self.effect_id is not None and self.wanted != Filter():
            raise InvalidInput("Give an id or filters, not both.")
        with options.open_database(self.database_url, self.tenant) as database:
            if self.effect_id is not None:
                self._one(database, self.effect_id, act)
            elif self.dry_run:
                self._preview(database, operation)
            else:
                self._many(database, operation, act)

    def _select(self, database: Database, operation: str) -> list[int]:
        ids = database.run(interventions.select_for, operation, self.wanted)
        spared = database.run(search.count_spared, self.wanted) if operation == "retry" else {}
        for why, count in spared.items():
            complain(f"Left out {counted(count, 'effect')} that {why}.")
        return ids

    def _one(self, database: Database, effect_id: int, act: Act) -> None:
        with database.transaction() as tx:
            effect = act(tx, effect_id)
            if self.dry_run:
                tx.values("ROLLBACK")
        if self.as_json:
            print_json(effect)
        else:
            verb = "would be" if self.dry_run else "is"
            say(f"Effect {effect.id} {verb} {effect.state}. {effect.reason or ''}")

    def _preview(self, database: Database, operation: str) -> None:
        ids = self._select(database, operation)
        if self.as_json:
            print_json({"dry_run": True, "matched": ids})
            return
        say(f"Would {operation} {counted(len(ids), 'effect')}. Nothing was changed.")
        if sample := database.run(search.by_ids, ids[-_SAMPLE:]):
            rows = ((e.id, e.kind, e.idempotency_key, e.state) for e in sample)
            print_table(("ID", "KIND", "KEY", "STATE"), rows)
        if len(ids) > _SAMPLE:
            say(f"And {len(ids) - _SAMPLE} more.")

    def _many(self, database: Database, operation: str, act: Act) -> None:
        result = interventions.apply_to_all(database, self._select(database, operation), act)
        if self.as_json:
            print_json(result)
        else:
            say(f"Changed {counted(len(result.changed), 'effect')}.")
            for effect_id, why in result.skipped.items():
                complain(f"Skipped {effect_id}: {why}")
        raise typer.Exit(bool(result.skipped))


def _selection(
    effect_id: EffectId = None,
    reason: options.Reason = None,
    by: options.By = None,
    kind: options.Kinds = None,
    state: options.States = None,
    key: options.Key = None,
    since: options.Since = None,
    dry_run: DryRun = False,
    as_json: options.AsJson = False,
    tenant: options.Tenant = None,
    database_url: options.DatabaseUrl = None,
) -> Selection:
    wanted, order = options.make_filter(kind, state, key, since), Order(options.actor(by), reason)
    return Selection(effect_id, wanted, order, dry_run, as_json, tenant, database_url)


@options.options_of(_selection)
def approve(
    chosen: Selection,
    changes: Changes = None,
    revision: Annotated[
        int | None, typer.Option(help="Only if it is still the one you saw.")
    ] = None,
) -> None:
    order, fields = replace(chosen.order, revision=revision), options.assignments("--set", changes)
    chosen.apply("approve", partial(approvals.approve, order=order, changes=fields))


@options.options_of(_selection)
def reject(chosen: Selection) -> None:
    chosen.apply("reject", partial(approvals.reject, order=chosen.order))


@options.options_of(_selection)
def retry(chosen: Selection, changes: Changes = None) -> None:
    fields = options.assignments("--set", changes)
    chosen.apply("retry", partial(interventions.retry, order=chosen.order, changes=fields))


@options.options_of(_selection)
def dismiss(chosen: Selection) -> None:
    chosen.apply("dismiss", partial(interventions.dismiss, order=chosen.order))


@options.options_of(_selection)
def cancel(chosen: Selection) -> None:
    chosen.apply("cancel", partial(interventions.cancel, order=chosen.order))


@options.options_of(_selection)
def resolve(
    chosen: Selection,
    as_: Annotated[Resolution, typer.Option("--as", help="not-sent sends it again.")],
    result: Annotated[str | None, typer.Option(help="With --as done: its result, as JSON.")] = None,
) -> None:
    found = None if result is None else options.json_argument("result", result)
    chosen.apply(
        "resolve", partial(interventions.resolve, order=chosen.order, as_=as_, result=found)
    )


PausedKind = Annotated[
    str | None, typer.Argument(metavar="[KIND]", help="With --tenant, leave it out for all.")
]


def _what(kind: str | None, tenant: str | None) -> str:
    return f"{kind} of {tenant}" if kind and tenant else kind or f"The tenant {tenant}"


@options.on_outbox("reason", "by", "tenant")
def pause(target: options.Target, kind: PausedKind = None) -> None:
    changed = target.run(tenants.pause, kind, target.order)
    say(f"{_what(kind, target.tenant)} {'is paused' if changed else 'was paused already'}.")


@options.on_outbox("reason", "by", "tenant")
def resume(target: options.Target, kind: PausedKind = None) -> None:
    changed = target.run(tenants.resume, kind, target.order)
    say(f"{_what(kind, target.tenant)} {'is resumed' if changed else 'was not paused'}.")


EventKey = Annotated[str, typer.Argument(metavar="KEY", help="The event's key.")]


@options.on_outbox("reason", "by", "as_json", "tenant")
def undo(target: options.Target, key: EventKey) -> None:
    undone = target.run(undo_event, key, target.order)
    target.exit_with_json(undone)
    rows = [(effect, "is cancelled") for effect in undone.cancelled]
    rows += [
        (effect, "may have been sent; the rest follows once it has ended")
        for effect in undone.waiting_on
    ]
    rows += [(effect, f"is reversed by effect {by}") for effect, by in undone.reversals.items()]
    rows += [(effect, f"cannot be reversed: {why}") for effect, why in undone.irreversible.items()]
    for effect, what in rows:
        say(f"Effect {effect} {what.rstrip('.')}.")
    if not rows:
        say("Nothing of it happened, so there is nothing to undo.")


@options.on_outbox("reason", "by", "tenant")
def erase(
    target: options.Target,
    key: EventKey,
    reports: Annotated[
        bool,
        typer.Option(
            "--reports", help="Take KEY as any text, and erase the kept reports that hold it."
        ),
    ] = False,
    archive: options.Archive = None,
) -> None:
    with target.open() as database:
        if reports:
            say(f"Erased {counted(database.run(retention.erase_reports, key), 'report')}.")
            return
        result = database.run(retention.erase, key, target.order)
        if files := archive_files.erase_due(database, archive):
            say(f"Rewrote {counted(files, 'file')} of the archive.")
    say(f"Erased {counted(len(result.erased), 'effect')}.")
    if result.still_needed:
        listed = ", ".join(map(str, result.still_needed))
        raise OnceboxError(
            f"Left alone, since the event is unfinished: {listed}. End it, then erase again."
        )
