"""The checks that every effect meets, whether or not its kind has rules."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from oncebox.errors import InvalidInput
from oncebox.shared.jsontext import dumps, encode, loads_exact
from oncebox.shared.limits import storable
from oncebox.shared.outcomes import Hold
from oncebox.shared.schemas import describe_faults
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import approvals, catalog, retention
from oncebox_core.approvals import (
    SECRET_VARIABLE,
    SHORTEST_SECRET,
    LinkTerms,
    with_corrections_sent_back,
)
from oncebox_core.catalog import ExpressionError, MaskedValue, Scope, UnfitValue, mask_advice
from oncebox_core.effects import Job, Move, follow_ups, holds, move
from oncebox_core.effects.follow_ups import render_again
from oncebox_core.effects.moves import Held, Regated, Rejected, Rerendered, Unmasked
from oncebox_core.effects.scopes import copied_masks
from oncebox_core.gate import own_concerns
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders.base import Attempt, Call, Lease
from oncebox_dispatcher.telemetry import log, where_raised
from oncebox_dispatcher.worker import Definition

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
    if job.ask and approvals.is_outdated_ask(tx, job.ask):
        reason = "The request that it asks about no longer needs this decision."
        return Move.of(job, State.CANCELLED, "expired", reason)
    if kind.fault:
        return held(job, kind.fault)
    if job.unmade:
        return _rerendered(tx, job)
    if job.masks:
        return _unmasked(job, frozenset(job.masks), secrets)
    recorded = loads_exact(job.payload) if kind.fills_defaults else scope.values["payload"]
    if faults := kind.faults_in(recorded):
        return rejected(job, describe_faults(job.kind, faults), definition.version)
    if copied := copied_masks(tx, job):
        reason = (
            f"It has {', '.join(copied)}, which only stands for a secret value. Leave that out."
        )
        return rejected(job, reason, definition.version)
    if job.previous_reversal and holds.unended_state(tx, job.previous_reversal):
        reason = f"Waiting for effect {job.previous_reversal}, which undoes a later effect."
        return soon(held(job, reason, holds.ending_of(job.previous_reversal)))
    return None


def undone(job: Job) -> Move:
    state, reason = State.CANCELLED, "Its event is undone."
    if job.doubt_since:
        state, reason = (
            State.IN_DOUBT,
            f"{reason} An earlier attempt may have reached the provider.",
        )
    return Move.of(job, state, "cancelled", reason)


def _rerendered(tx: Transaction, job: Job) -> Move:
    try:
        made = render_again(tx, job)
    except (ExpressionError, InvalidInput) as error:
        source = (job.unmade or {})["id"]
        return held(
            job,
            f"Its payload cannot be made from effect {source}: {error} Mend the catalog and apply it.",
        )
    if made is None:
        reason = "What it would tell of is out of date, or the catalog no longer asks for it."
        return Move.of(job, State.CANCELLED, "expired", reason)
    return Rerendered.of(
        job,
        State.PROPOSED,
        "mended",
        "Its payload could be made now.",
        correction=made.payload,
        masks=sorted(made.masks),
    )


def _unmasked(job: Job, masks: frozenset[str], secrets: Secrets) -> Move:
    payload, values = loads_exact(job.payload), secrets.unmasked(masks)
    restored = catalog.replaced(payload, values)
    # If nothing changed, a template has worked on the mask, and that cannot be taken back.
    if restored == payload or any(mask in dumps(restored) for mask in masks):
        return held(job, f"Its payload {mask_advice(masks)}")
    reason = f"{', '.join(sorted(values))} is no longer masked."
    return Unmasked.of(job, State.PROPOSED, "unmasked", reason, correction=restored)


def stale_verdict(job: Job, definition: Definition, secrets: Secrets) -> Regated | None:
    """Sends an effect back to the gate if what it was judged on no longer holds."""
    kind = definition.kind
    concerns = {name for each in own_concerns(job, kind) for name in each.names}
    if not (kind.is_gated or (concerns and job.state == State.READY)):
        return None
    if job.gated_at is None or job.catalog_version != definition.version:
        why = "The kind has changed since this passed the gate."
    elif not concerns <= {*(job.verdict or {}).get("named", ())}:
        why = "A reason for review has come up since it passed the gate."
    elif (job.verdict or {}).get("account") != secrets.account_digest:
        why = "Its connection has changed since it passed the gate."
    else:
        age = (job.now - job.gated_at).total_seconds()
        if not (kind.facts or kind.budgets) or age <= kind.facts_valid_for:
            return None
        why = "Its facts have grown old since it passed the gate."
    return Regated.of(job, State.PROPOSED, "regated", why)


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


_SOONEST_RECHECK_SECONDS, _LATEST_RECHECK_SECONDS = 2, 256
_LOOKS, _LOOKS_SECONDS = 100, 5


def rejected(job: Job, reason: str, catalog_version: int) -> Rejected:
    return Rejected.of(
        job, State.REJECTED, "rejected", storable(reason), catalog_version=catalog_version
    )


def held(job: Job, reason: str, until: holds.HoldKey | None = None) -> Held:
    """The move that holds an effect. `until` is what will wake it. Without that, it is only rechecked.

    An effect that may have been sent stays `ready`, where the gate cannot change its request.
    """
    state, reason = State.READY if job.frozen else State.WAITING, storable(reason)
    # The view `effects` shows a subject's present head, so a new head needs no new history row.
    is_same = reason == job.reason or (until == holds.SUBJECT and job.hold_type == "subject")
    until = until or holds.fault(job, reason)
    return Held.of(
        job,
        state,
        "held",
        reason,
        delay=_recheck_delay(job) if job.state == state else _SOONEST_RECHECK_SECONDS,
        hold_type=until.type,
        hold_key=until.key,
        is_news=state != job.state or not is_same,
    )


def soon(hold: Held, seconds: float = _SOONEST_RECHECK_SECONDS) -> Held:
    """Recheck a new hold after `seconds`, however many effects are held.

    What it waits for may be ending just now, in a transaction that cannot see this hold yet.
    """
    return replace(hold, delay=seconds, is_paced=False) if hold.is_news else hold


def _recheck_delay(job: Job) -> float:
    """The longer an effect has stood still, the less often it is looked at."""
    waited = (job.now - job.state_since).total_seconds()
    delay = _SOONEST_RECHECK_SECONDS
    while delay < min(waited / 4, _LATEST_RECHECK_SECONDS):
        delay *= 2
    return delay


def write_stops(tx: Transaction, kind: str, stops: list[Move], actor: str) -> list[Move]:
    """Write these moves, and return those that changed something. An unchanged hold is only prolonged."""
    paced = _paced(tx, kind, [stop for stop in stops if isinstance(stop, Held)])
    news = with_corrections_sent_back(tx, (stop for stop in stops if not isinstance(stop, Held)))
    news += [hold for hold in paced if hold.is_news]
    holds.prolong(tx, [hold for hold in paced if not hold.is_news])
    move(tx, news, actor)
    approvals.ask_approvers(tx, news)
    return news


def _paced(tx: Transaction, kind: str, stops: list[Held]) -> list[Held]:
    """Spread out rechecks, so that their cost stays the same however many effects are held.

    Those with one cause queue up together, and so do all of a kind that will be woken anyway.
    """
    paced = [stop for stop in stops if not stop.is_paced]
    queues: dict[str | None, list[Held]] = defaultdict(list)
    for stop in stops:
        if stop.is_paced:
            queues[stop.hold_key if stop.hold_type == "fault" else None].append(stop)
    lasts = holds.nth_last_recheck(tx, kind, list(queues), _LOOKS)
    for last, queue in zip(lasts, queues.values(), strict=True):
        start = 0 if last is None else max(0, last + _LOOKS_SECONDS)
        for place, stop in enumerate(queue):
            delay = max(stop.delay, start + place // _LOOKS * _LOOKS_SECONDS)
            paced.append(replace(stop, delay=delay))
    return paced


def wake_effects_with_same_hold(tx: Transaction, passed: Iterable[Job]) -> None:
    """Once a held effect gets through, the cause has likely passed for the others that it held."""
    held = (job for job in passed if job.state == State.WAITING and job.hold_type == "fault")
    for key, count in Counter(job.hold_key or "" for job in held).items():
        holds.wake_next(tx, key, min(count * 2 + _LOOKS, holds.MOST_WOKEN))


def with_link(attempt: Attempt) -> Attempt:
    """Put an approver's link into the payload, or raise `Hold`. The stored provider key never includes it."""
    job, secrets = attempt.job, attempt.secrets
    if job.ask is None:
        return attempt
    if attempt.kind.sql:
        raise Hold(
            "It carries an approver's link, which must not be stored in a table. Mend the catalog."
        )
    secret, base = secrets.reveal(SECRET_VARIABLE), follow_ups.public_url()
    if len(secret) < SHORTEST_SECRET:
        raise Hold(
            f"{SECRET_VARIABLE} must have {SHORTEST_SECRET} characters or more. Set a longer one."
        )
    if not base.startswith(("http://", "https://")):
        raise Hold(
            f"{follow_ups.PUBLIC_URL_VARIABLE} must be the console's address. Set it where dispatchers run."
        )
    terms = LinkTerms(**job.ask["terms"])
    secrets.hide(terms.signature(secret))
    texts = {job.ask["marker"]: f"{base}/approve/{terms.token(secret)}"}
    payload = msgspec.Raw(encode(catalog.replaced(loads_exact(job.payload), texts)))
    scope = attempt.scope.plus(payload=catalog.replaced(attempt.scope.values["payload"], texts))
    return msgspec.structs.replace(
        attempt, job=msgspec.structs.replace(job, payload=payload), scope=scope
    )
