"""Outcomes that come late: a provider's report, or an attempt's after its lease was lost."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from oncebox.shared.jsontext import dumps, loads_exact
from oncebox.shared.limits import storable
from oncebox.shared.tenants import in_scope
from oncebox.shared.transactions import Transaction, guard_transaction, id_array
from oncebox.states import CANCELLABLE, State
from oncebox_core.effects import Job, Move, history, jobs, move, queue
from oncebox_core.effects.jobs import is_full, set_columns
from oncebox_core.effects.moves import CORRECT, DUE_NOW, Settlement
from oncebox_core.times import format_duration

KEPT_DAYS = 7
_ADD = """INSERT INTO oncebox.handle (effect_id, generation, digest, since)
          SELECT e.id, {generation}, oncebox.handle_of(e.kind, e.tenant, {name}), {since}"""
_ADD_KEYS = _ADD.format(
    generation="e.generation",
    name="'key', e.provider_key",
    since="coalesce(e.doubt_since, e.state_since)",
)


class NewReference(Struct, frozen=True):
    """The provider has given a reference to what was first sent at `since`."""

    id: int
    generation: int
    reference: str
    since: datetime


def add_keys(tx: Transaction, ids: list[int]) -> None:
    """Store these effects' provider keys, so that a provider's report can find them."""
    if ids:
        tx.values(
            f"""{_ADD_KEYS} FROM oncebox.effect e
                WHERE e.id = ANY (CAST(:ids AS bigint[])) AND e.provider_key IS NOT NULL
                ON CONFLICT DO NOTHING""",
            ids=id_array(ids),
        )


def add_keys_of_unsettled(tx: Transaction, kind: str) -> None:
    """Let reports find the effects that were sent before the kind accepted reports."""
    tx.values(
        f"""{_ADD_KEYS} FROM oncebox.effect e
            WHERE e.kind = :kind AND e.finished_at IS NULL AND e.provider_key IS NOT NULL
            ON CONFLICT DO NOTHING""",
        kind=kind,
    )


def add_references(tx: Transaction, namings: list[NewReference]) -> None:
    """Store the provider's references, and apply any report that arrived before them."""
    if not namings:
        return
    add = _ADD.format(generation="n.generation", name="'reference', n.reference", since="n.since")
    tx.values(
        f"""WITH n AS (
                SELECT * FROM jsonb_to_recordset(CAST(:namings AS jsonb))
                    AS n (id bigint, generation integer, reference text, since timestamptz)
            ), searched AS (
                INSERT INTO oncebox.term SELECT oncebox.term_of(to_jsonb(reference)), n.id
                FROM n JOIN oncebox.intent i ON i.id = n.id AND i.digests IS NULL ON CONFLICT DO NOTHING)
            {add} FROM n JOIN oncebox.effect e ON e.id = n.id ON CONFLICT DO NOTHING""",
        namings=dumps(namings),
    )
    names = [each.reference for each in namings]
    _apply(tx, "reference = ANY (CAST(:names AS text[])) AND flag IS NULL", names=names)


def _apply(tx: Transaction, which: str, **params: Any) -> int:
    sql = f"""WITH due AS MATERIALIZED (SELECT r FROM oncebox.report r WHERE {which} FOR UPDATE SKIP LOCKED)
              SELECT (oncebox.apply_report(r, false)).outcome FROM due"""
    return len(tx.values(sql, **params))


def drop_naming(tx: Transaction, tenant: str, name: str) -> bool:
    sql = "DELETE FROM oncebox.report WHERE tenant = :tenant AND :name IN (reference, provider_key) RETURNING 1"
    return bool(tx.values(sql, tenant=tenant, name=name))


def drop_holding(tx: Transaction, text: str) -> int:
    sql = f"""DELETE FROM oncebox.report WHERE {in_scope(tx)}
              AND strpos(lower(concat_ws(' ', reference, provider_key, reason, result)), lower(:text)) > 0
             RETURNING 1"""
    return len(tx.values(sql, text=text))


def drop_of_tenant(tx: Transaction, tenant: str) -> None:
    tx.values("DELETE FROM oncebox.report WHERE tenant = :tenant", tenant=tenant)


@dataclass(frozen=True, slots=True)
class Unapplied:
    """A provider's report that settled nothing. `flag` says why, or is None if it fits no effect yet."""

    id: str
    at: datetime
    kind: str
    tenant: str | None
    reference: str | None
    provider_key: str | None
    outcome: str
    reason: str | None
    actor: str
    flag: str | None
    effect_id: int | None


_OF_KINDS = "coalesce(kind = ANY (CAST(:kinds AS text[])), true)"
_ID = "left(encode(digest, 'hex'), 16)"
_UNAPPLIED = f"""SELECT {_ID} AS id, at, kind, nullif(tenant, '') AS tenant, reference, provider_key,
                        outcome, reason, actor, flag, effect_id FROM oncebox.report WHERE {_OF_KINDS}"""


def unapplied(tx: Transaction, kinds: Sequence[str] | None, limit: int) -> list[Unapplied]:
    """The flagged ones come first, and among each sort the newest."""
    return tx.objects(
        Unapplied,
        f"{_UNAPPLIED} AND {in_scope(tx)} ORDER BY flag IS NULL, at DESC LIMIT :limit",
        kinds=kinds and list(kinds),
        limit=limit,
    )


def count_unapplied(tx: Transaction, kinds: Sequence[str] | None) -> int:
    sql = f"SELECT count(*) FROM oncebox.report WHERE {_OF_KINDS} AND {in_scope(tx)}"
    return int(tx.value(sql, kinds=kinds and list(kinds)))


def flags_of(tx: Transaction, effect_ids: list[int]) -> dict[int, list[str]]:
    """Why each report about these effects was flagged."""
    return tx.decoded(
        dict[int, list[str]],
        """SELECT coalesce(json_object_agg(effect_id, flags), '{}')::text FROM (
               SELECT effect_id, array_agg(flag ORDER BY at) AS flags FROM oncebox.report
               WHERE effect_id = ANY (CAST(:ids AS bigint[])) AND flag IS NOT NULL GROUP BY 1) own""",
        ids=id_array(effect_ids),
    )


def ever_flagged(tx: Transaction, effect_ids: list[int]) -> set[int]:
    """Those with a flagged report, dismissed or not. One that is `done` may have been returned."""
    return set(
        tx.values(
            """SELECT effect_id FROM oncebox.report
               WHERE effect_id = ANY (CAST(:ids AS bigint[])) AND flag IS NOT NULL
               UNION SELECT effect_id FROM oncebox.history
               WHERE effect_id = ANY (CAST(:ids AS bigint[])) AND event = 'dismissed' AND detail ? 'flags'""",
            ids=id_array(effect_ids),
        )
    )


def drop_flags_of(tx: Transaction, effect_id: int) -> None:
    tx.values("DELETE FROM oncebox.report WHERE effect_id = :id AND flag IS NOT NULL", id=effect_id)


def find_flagged(tx: Transaction, report_id: str, kinds: Sequence[str] | None) -> Unapplied | None:
    return tx.object(
        Unapplied,
        f"{_UNAPPLIED} AND {in_scope(tx)} AND flag IS NOT NULL AND {_ID} = :id FOR UPDATE",
        kinds=kinds and list(kinds),
        id=storable(report_id),
    )


def drop_flagged(tx: Transaction, report: Unapplied, actor: str, reason: str) -> None:
    """The report is of no effect, so its kind's history says who dismissed it."""
    tx.values(
        f"""WITH gone AS (DELETE FROM oncebox.report WHERE flag IS NOT NULL AND {_ID} = :id RETURNING *)
            INSERT INTO oncebox.kind_history (kind, tenant, event, actor, reason)
            SELECT kind, tenant, 'report_dismissed', :actor, :reason FROM gone""",
        id=report.id,
        actor=actor,
        reason=reason,
    )


BATCH = 200
_FROZEN_SECONDS = 10


def doubt_overdue(tx: Transaction, kind: str, deadline: float, actor: str) -> bool:
    """Put one batch in doubt. Returns whether there may be more."""
    guard_transaction(tx, _FROZEN_SECONDS)
    jobs = queue.lock_accepted_longer(tx, kind, deadline, BATCH)
    reason = f"The provider accepted it, but has not said how it ended within {format_duration(deadline)}."
    overdue = (Overdue.of(job, State.IN_DOUBT, "overdue", reason) for job in jobs)
    return bool(move(tx, overdue, actor)) and is_full(jobs, BATCH)


def review_kept_reports(tx: Transaction, within_seconds: float = KEPT_DAYS * 86400) -> bool:
    """A report and the reply that it belongs to may commit side by side, and see nothing of each other.

    Those that fit nothing are only read, and only if they came within this time. Returns whether there
    may be more.
    """
    guard_transaction(tx, _FROZEN_SECONDS)
    dropped = tx.values(
        f"""DELETE FROM oncebox.report WHERE digest = ANY (ARRAY(
                SELECT digest FROM oncebox.report WHERE at < now() - interval '{KEPT_DAYS} days'
                  AND flag IS NULL ORDER BY at LIMIT {BATCH} FOR UPDATE SKIP LOCKED)) RETURNING 1"""
    )
    applied = _apply(tx, f"look_at <= statement_timestamp() ORDER BY look_at LIMIT {BATCH}")
    fitted = _apply(
        tx,
        f"""look_at = 'infinity' AND at > now() - make_interval(secs => :within) AND (
                SELECT true FROM oncebox.handle h WHERE h.since <= r.at AND h.digest IN (
                    oncebox.handle_of(r.kind, r.tenant, 'reference', r.reference),
                    oncebox.handle_of(r.kind, r.tenant, 'key', r.provider_key)) LIMIT 1) LIMIT {BATCH}""",
        within=float(within_seconds),
    )
    return BATCH in (len(dropped), applied, fitted)


class SettlementResult(Enum):
    """What became of a settlement."""

    SETTLED = auto()
    ROW_LOCKED = auto()  # Nothing was written, so it must be tried again.
    NOTHING_NEW = auto()
    FORGOTTEN = auto()  # The database has gone back to a time before the effect was recorded.
    LATE = auto()
    POSSIBLE_DUPLICATE = auto()


def settle_alone(
    tx: Transaction, claimed: Job, report: Settlement, actor: str, *, only_if_held: bool
) -> SettlementResult:
    """Store one attempt's settlement, even if its lease was lost. `claimed` is the effect at its claim.

    With `only_if_held`, a settlement with no lease is dropped, since its claim never committed.
    """
    if not jobs.is_recorded(tx, claimed):
        return SettlementResult.NOTHING_NEW if only_if_held else SettlementResult.FORGOTTEN
    job = jobs.try_lock_job(tx, report.id)
    if job is None:
        return SettlementResult.ROW_LOCKED
    if move(tx, [with_late_confirmation(job, report)], actor):
        return SettlementResult.SETTLED
    if job.alive_until and job.alive_until > job.now and not report.lingers_for:
        queue.set_alive(tx, [job.id], 0)
    since = history.of_attempt(tx, job.id, report.attempt)
    # An earlier commit of this very report may have gone through without our hearing of it.
    is_stored = any(
        e.actor == actor and e.event.removeprefix("late_") == report.event for e in since
    )
    if only_if_held or is_stored:
        return SettlementResult.NOTHING_NEW
    was_declared_unsent = any(
        entry.event in ("resolved", "found_absent") and entry.state != State.DONE for entry in since
    )
    may_be_duplicate = was_declared_unsent and report.event in ("confirmed", "accepted", "unknown")
    _keep_late_report(tx, job, claimed, report, actor, may_be_duplicate)
    if isinstance(report, Accepted) and report.naming:
        add_references(tx, [report.naming])
    return SettlementResult.POSSIBLE_DUPLICATE if may_be_duplicate else SettlementResult.LATE


def with_late_confirmation(job: Job, settlement: Settlement) -> Settlement:
    """However this attempt ended, the effect is done if an older attempt has been confirmed."""
    if job.late_confirmation is None or settlement.to_state == State.DONE:
        return settlement
    reason, late = "It was confirmed while this attempt ran.", job.late_confirmation
    if isinstance(settlement, Accepted):  # A report has no reply, and may have no result.
        late = {name: value for name, value in late.items() if value is not None}
    return replace(settlement, to_state=State.DONE, doubt=False, reason=reason, **late)


def _keep_late_report(
    tx: Transaction,
    job: Job,
    claimed: Job,
    report: Settlement,
    actor: str,
    may_be_duplicate: bool,
) -> None:
    """A confirmation means that the effect has happened, so it must not be sent again."""
    event, is_confirmed = f"late_{report.event}", report.event == "confirmed"
    if job.erased:
        report = replace(report, reply=None, result=None, reason=None, detail=None)
    reason = f"Attempt {report.attempt} reported after it had lost its lease."
    flag = {"possible_duplicate": True} if may_be_duplicate else {}
    if may_be_duplicate:
        reason += " It had been declared not to have happened, so this is a possible duplicate."
        set_columns(tx, job.id, possible_duplicate=True)
    if is_confirmed and job.state not in (State.RUNNING, State.DONE):
        # If it has been corrected since, what happened is still what this attempt sent.
        is_corrected = not job.erased and job.payload != claimed.payload
        confirmed = ConfirmedLate.of(
            job,
            State.DONE,
            event,
            reason,
            correction=loads_exact(claimed.payload) if is_corrected else None,
            detail=flag or None,
            reply=report.reply,
            result=report.result,
        )
        move(tx, [confirmed], actor)
        return
    is_stoppable = job.state in (*CANCELLABLE, State.IN_DOUBT)
    if isinstance(report, Accepted) and is_stoppable and job.generation == claimed.generation:
        accepted = AcceptedLate.of(
            job,
            State.ACCEPTED,
            event,
            reason,
            reference=report.reference,
            detail=(report.detail or {}) | flag,
            reply=report.reply,
            result=report.result,
        )
        move(tx, [accepted], actor)
        return
    if is_confirmed and job.state == State.RUNNING:
        set_columns(tx, job.id, late_confirmation={"reply": report.reply, "result": report.result})
    detail = {"reply": report.reply, "reason": report.reason} | flag
    history.note(tx, job.id, event, actor, reason, detail, attempt=report.attempt)


class Accepted(Settlement, kw_only=True):
    """The end of an attempt that the provider accepted, or that it gave a reference."""

    CHANGES = f"{Settlement.CHANGES}, was_accepted = true, reference = m.reference"

    reference: str | None = None
    naming: NewReference | None = None

    @classmethod
    def after_writing(cls, tx: Transaction, moved: list["Accepted"]) -> None:
        add_references(tx, [each.naming for each in moved if each.naming])


class AcceptedLate(Move, kw_only=True):
    """An attempt that had lost its lease turns out to have been accepted."""

    CHANGES = f"""{DUE_NOW}, doubt_since = NULL, reached = true, was_accepted = true,
                  reference = m.reference, reply = m.reply, result = m.result"""

    reference: str | None
    reply: Any
    result: Any


class Overdue(Move, kw_only=True):
    CHANGES = f"{DUE_NOW}, doubt_since = clock_timestamp()"


class ConfirmedLate(Move, kw_only=True):
    """An attempt that had lost its lease turns out to have succeeded."""

    CHANGES = f"""doubt_since = NULL, correctable = false, reached = true,
                  reply = m.reply, result = m.result, {CORRECT}"""

    correction: dict[str, Any] | None

    reply: Any
    result: Any
