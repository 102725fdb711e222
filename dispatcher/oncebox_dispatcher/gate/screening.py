"""The checks that every effect meets, whether or not its kind has rules."""

from msgspec import Struct

from oncebox._jsontext import dumps, loads_exact
from oncebox._payload_schema import describe_faults
from oncebox._postgres.transactions import Transaction
from oncebox.errors import InvalidInput
from oncebox.states import State
from oncebox_core.catalog.expressions.errors import ExpressionError, MaskedValue, UnfitValue
from oncebox_core.catalog.expressions.language import mask_advice
from oncebox_core.catalog.expressions.scope import Scope, replaced
from oncebox_core.operations import retention, waits
from oncebox_core.operations.approval_links import is_moot
from oncebox_core.operations.concerns import of_its_own
from oncebox_core.operations.follow_ups import make_again
from oncebox_core.operations.masks import copied_masks
from oncebox_core.store.effects import ordering
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Mended, Move, Regated, Unmasked
from oncebox_dispatcher.attempt import Attempt, Lease
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.linking import with_link
from oncebox_dispatcher.gate.stops import held, rejected, soon
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders.base import Call
from oncebox_dispatcher.telemetry.logs import log, where_raised

_PACKED_ABOVE_BYTES = 8192


class Prepared(Struct, frozen=True):
    attempt: Attempt
    call: Call


def obstacle(
    tx: Transaction, job: Job, definition: Definition, scope: Scope, secrets: Secrets
) -> Move | None:
    """What stops an effect of any kind: an undo, its age, a mask, its schema, or the reversal before it."""
    kind = definition.kind
    if job.is_being_undone:
        return undone(job)
    if expired := retention.expiry(job, kind.expires_after):
        return expired
    if job.ask and is_moot(tx, job.ask):
        reason = "The request that it asks about no longer needs this decision."
        return Move(**job.standing(), to_state=State.CANCELLED, event="expired", reason=reason)
    if job.unmade:
        return _mended(tx, job)
    if job.masks:
        return _unmasked(job, frozenset(job.masks), secrets)
    recorded = loads_exact(job.payload) if kind.fills_defaults else scope.values["payload"]
    if faults := kind.payload.faults(recorded):
        return rejected(job, describe_faults(job.kind, faults), definition.version)
    if copied := copied_masks(tx, job):
        reason = (
            f"It has {', '.join(copied)}, which only stands for a secret value. Leave that out."
        )
        return rejected(job, reason, definition.version)
    if job.previous_reversal and ordering.unended_state(tx, job.previous_reversal):
        reason = f"Waiting for effect {job.previous_reversal}, which undoes a later effect."
        return soon(held(job, reason, waits.ending_of(job.previous_reversal)))
    return None


def undone(job: Job) -> Move:
    state, reason = State.CANCELLED, "Its event is undone."
    if job.doubt_since:
        state, reason = (
            State.IN_DOUBT,
            f"{reason} An earlier attempt may have reached the provider.",
        )
    return Move(**job.standing(), to_state=state, event="cancelled", reason=reason)


def _mended(tx: Transaction, job: Job) -> Move:
    try:
        made = make_again(tx, job)
    except (ExpressionError, InvalidInput) as error:
        source = (job.unmade or {})["id"]
        return held(
            job,
            f"Its payload cannot be made from effect {source}: {error} Mend the catalog and apply it.",
        )
    if made is None:
        reason = "What it would tell of is out of date, or the catalog no longer asks for it."
        return Move(**job.standing(), to_state=State.CANCELLED, event="expired", reason=reason)
    return Mended(
        **job.standing(),
        to_state=State.PROPOSED,
        event="mended",
        reason="Its payload could be made now.",
        correction=made.payload,
        masks=sorted(made.masks),
    )


def _unmasked(job: Job, masks: frozenset[str], secrets: Secrets) -> Move:
    payload, values = loads_exact(job.payload), secrets.unmasked(masks)
    restored = replaced(payload, values)
    # If nothing changed, a template has worked on the mask, and that cannot be taken back.
    if restored == payload or any(mask in dumps(restored) for mask in masks):
        return held(job, f"Its payload {mask_advice(masks)}")
    reason = f"{', '.join(sorted(values))} is no longer masked."
    return Unmasked(
        **job.standing(),
        to_state=State.PROPOSED,
        event="unmasked",
        reason=reason,
        correction=restored,
    )


def stale_verdict(job: Job, definition: Definition, secrets: Secrets) -> Regated | None:
    """Sends an effect back to the gate if what it was judged on no longer holds."""
    kind = definition.kind
    concerns = {name for each in of_its_own(job, kind) for name in each.names}
    if not (kind.is_gated or (concerns and job.state == State.READY)):
        return None
    if job.gated_at is None or job.catalog_version != definition.version:
        why = "The kind has changed since this passed the gate."
    elif not concerns <= {*(job.verdict or {}).get("named", ())}:
        why = "A later effect has overtaken it since it passed the gate."
    elif (job.verdict or {}).get("account") != secrets.account_digest:
        why = "Its connection has changed since it passed the gate."
    else:
        age = (job.now - job.gated_at).total_seconds()
        if not (kind.facts or kind.budgets) or age <= kind.facts_valid_for:
            return None
        why = "Its facts have grown old since it passed the gate."
    return Regated(**job.standing(), to_state=State.PROPOSED, event="regated", reason=why)


def prepare(
    job: Job, definition: Definition, lease: Lease, secrets: Secrets, scope: Scope
) -> Prepared | Move:
    """Render the call, or say why that cannot be done."""
    try:
        attempt = with_link(Attempt.begin(job, definition.kind, lease, secrets, scope))
        call = definition.sender.prepare(attempt)
        if job.size > _PACKED_ABOVE_BYTES:
            attempt.scope.pack()
        return Prepared(attempt, call)
    except UnfitValue as error:
        reason = secrets.scrub(str(error))
        return held(job, reason) if job.frozen else rejected(job, reason, definition.version)
    except MaskedValue as error:
        return held(job, str(error))
    except ExpressionError as error:
        return held(job, secrets.scrub(f"{error} Mend the catalog and apply it."))
    except Hold as hold:
        return held(job, secrets.scrub(str(hold)))
    except Exception as error:  # One effect must not keep its batch from being claimed.
        log.error("could not prepare a call", effect=job.id, error=where_raised(error))
        return held(job, f"Its call could not be prepared: {where_raised(error)}.")
