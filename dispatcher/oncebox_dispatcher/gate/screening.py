"""The checks that every effect meets, whether or not its kind has rules."""

from dataclasses import dataclass

from oncebox._payload_schema import describe_faults
from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.catalog.expressions.language import ExpressionError, Scope, UnfitValue
from oncebox_core.operations import retention
from oncebox_core.store.effects import ordering
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Move, Regated
from oncebox_dispatcher.attempt import Attempt, Lease
from oncebox_dispatcher.definitions import Definition
from oncebox_dispatcher.gate.stops import held, rejected
from oncebox_dispatcher.outcomes import Hold
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders.base import Call
from oncebox_dispatcher.telemetry.logs import log, where_raised


@dataclass(frozen=True, slots=True)
class Prepared:
    attempt: Attempt
    call: Call


def obstacle(tx: Transaction, job: Job, definition: Definition, scope: Scope) -> Move | None:
    """What stops an effect of any kind: its age, its schema, or the reversal before it."""
    if expired := retention.expiry(job, definition.kind.expires_after):
        return expired
    if faults := definition.kind.payload.faults(scope.values["payload"]):
        return rejected(job, describe_faults(job.kind, faults), definition.version)
    if job.waits_for and ordering.unended_state(tx, job.waits_for):
        return held(job, f"Waiting for effect {job.waits_for}, which undoes a later effect.")
    return None


def stale_verdict(job: Job, definition: Definition) -> Regated | None:
    """Sends an effect back to the gate if what it was judged on no longer holds."""
    kind = definition.kind
    if not kind.is_gated:
        return None
    if job.gated_at is None or job.catalog_version != definition.version:
        why = "The kind has changed since this passed the gate."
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
        attempt = Attempt.begin(job, definition.kind, lease, secrets, scope)
        return Prepared(attempt, definition.sender.prepare(attempt))
    except UnfitValue as error:
        reason = secrets.scrub(str(error))
        return held(job, reason) if job.frozen else rejected(job, reason, definition.version)
    except ExpressionError as error:
        return held(job, secrets.scrub(f"{error} Mend the catalog and apply it."))
    except Hold as hold:
        return held(job, secrets.scrub(str(hold)))
    except Exception as error:  # One effect must not keep its batch from being claimed.
        log.error("could not prepare a call", effect=job.id, error=where_raised(error))
        return held(job, f"Its call could not be prepared: {where_raised(error)}.")
