"""What a person can do to an effect now, and what would follow. Each operation is asked for its own plan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import get_args

from oncebox.errors import OnceboxError
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import approvals, catalog, interventions, retention, tenants
from oncebox_core.effects import Job, Move, read_job
from oncebox_core.interventions import Order, Resolution

Plan = Callable[[Transaction, Job, Order], Move]


@dataclass(frozen=True, slots=True)
class Prospect:
    """`says` tells what would follow or, if it is not possible, why. `state` is where it would lead."""

    action: str
    resolution: Resolution | None
    is_possible: bool
    state: str | None
    says: str


_PLANS: list[tuple[str, Resolution | None, Plan]] = [
    ("approve", None, approvals.plan_approval),
    ("reject", None, approvals.plan_rejection),
    *(
        ("resolve", each, partial(interventions.plan_resolution, as_=each))
        for each in get_args(Resolution)
    ),
    ("retry", None, interventions.plan_retry),
    ("dismiss", None, interventions.plan_dismissal),
    ("cancel", None, interventions.plan_cancellation),
]


def prospects(
    tx: Transaction, effect_id: int, actor: str, only: str | None = None
) -> list[Prospect]:
    """It leaves out the actions that do not take an effect in this state. It does not look at roles."""
    job, found = read_job(tx, effect_id), []
    for action, resolution, plan in _PLANS:
        if only not in (None, action) or not interventions.takes(tx, action, job):
            continue
        try:
            interventions.require_recovered(tx, effect_id)
            planned = plan(tx, job, Order(actor, revision=job.revision))
            says = _consequence(tx, job, planned)
            found.append(Prospect(action, resolution, True, planned.to_state, says))
        except OnceboxError as refusal:
            found.append(Prospect(action, resolution, False, None, str(refusal)))
    return found


def outlook(
    tx: Transaction, effect_ids: list[int], actor: str, action: str
) -> dict[Resolution | None, dict[str, list[int]]]:
    """For each way to take this action on many effects: what would follow, and for which of them."""
    found: dict[Resolution | None, dict[str, list[int]]] = {}
    for effect_id in effect_ids:
        for each in prospects(tx, effect_id, actor, action):
            found.setdefault(each.resolution, {}).setdefault(each.says, []).append(effect_id)
    return found


def _consequence(tx: Transaction, job: Job, planned: Move) -> str:
    if planned.event == "dismissed":
        spared = ", and is left out of any bulk retry" if job.state == State.FAILED else ""
        return f"It stays as it is, leaves the list of what needs a person{spared}."
    if isinstance(planned, approvals.Approved) and planned.lacking > 0:
        more = "1 more approval" if planned.lacking == 1 else f"{planned.lacking} more approvals"
        return f"It is not sent yet, since it needs {more} after yours."
    part = "The rest of it" if job.progress else "It"
    match planned.to_state:
        case State.DONE if job.is_being_undone:
            return "It is marked done, and the undo goes on. If you are wrong, what never was is reversed."
        case State.DONE:
            return "It is marked done, and what waits for it goes ahead. If you are wrong, it never happens."
        case State.FAILED:
            later = (
                "cannot be retried, since it was cancelled"
                if interventions.withdrawal(tx, job)
                else "can be retried later"
            )
            return f"It is marked failed and is not sent. What depends on it keeps waiting. It {later}."
        case State.REJECTED:
            return f"{part} will never be sent, and the agent cannot make this request again for this event."
        case State.IN_DOUBT:
            return "It is not tried again. An attempt may have reached the provider, so it is left in doubt."
        case State.CANCELLED if planned.event == "resolved":
            return "It was cancelled or undone, so it is marked cancelled and is not sent."
        case State.CANCELLED:
            return f"{part} will never be sent. This cannot be taken back."
    risk = " If you are wrong, it happens twice." if planned.event == "resolved" else ""
    return _how_it_goes_on(tx, job, planned) + risk


def _how_it_goes_on(tx: Transaction, job: Job, planned: Move) -> str:
    kind = catalog.newest_kind(tx, job.kind)
    if job.is_being_undone:
        return "Its event is being undone, so it will be cancelled and not sent."
    if planned.event == "approved" and retention.expiry(job, kind.expires_after):
        return "It has waited too long, so it will be cancelled and not sent."
    if catalog.read_kinds(tx, [job.kind])[job.kind].removed:
        return "It then waits, since its kind has left the catalog."
    if tenants.is_paused(tx, job.kind, job.tenant):
        return "It then waits, since sending is paused. After that it is checked again, and sent if it passes."
    if kind.in_place and not kind.mcp:
        return "It is checked again. If it passes, it runs when its agent next makes this call."
    return "It is checked again, and sent if it passes."
