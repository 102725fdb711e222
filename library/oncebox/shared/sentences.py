"""Every sentence that a model is told. Each says what happened, what did not, and what to do next.

None of them holds the key.
"""

from typing import TYPE_CHECKING, Any

from oncebox.shared.jsontext import brief, dumps
from oncebox.states import UNSUCCESSFUL, State

if TYPE_CHECKING:
    from oncebox.shared.models import Receipt

_LONGEST_VALUE, _LONGEST_REPLY = 300, 1000


_NOT_CARRIED_OUT = "This call was not carried out"
_NOTHING_AGAIN = "Nothing was done again, because this call repeats an earlier one."
DOUBTS = {
    "other_choice": "something else has been chosen for this event already",
    "same_things": "it names the same things as an earlier call",
    "same_request": "the same request has been made before",
    "late_correction": "it follows an unsuccessful call that may have been dealt with in another way by now",
    "same_error": "the same call has given an error before, and may have acted all the same",
}
_TWIN_STATES = {
    State.DONE: "is done",
    State.FAILED: "has failed",
    State.REJECTED: "was rejected",
    State.CANCELLED: "was cancelled",
    State.ERRORED: "gave an error",
    State.IN_DOUBT: "may or may not have happened",
    State.ACCEPTED: "is accepted by the provider",
    State.AWAITING_APPROVAL: "waits for a person's approval",
    "planned": "is planned",
}


def message_of(receipt: "Receipt", *, in_place: bool = False) -> str:
    kind, twins = receipt.kind, receipt.twins or []
    if receipt.conflict_cause in DOUBTS:
        return stopped(receipt.conflict_cause, twins)
    if receipt.outcome == "conflict":
        return _conflict(receipt) + _listed("What stands", twins)
    now = (in_place and _awaiting_its_caller(receipt)) or _standing(receipt)
    standing = f"(effect {receipt.id}) and {now}.{what_stands(receipt.stands)}"
    if receipt.repeat in ("loop", "reworded"):
        later = _listed("A later call may have changed what it did", twins)
        return f"{_NOTHING_AGAIN} That {kind} was already recorded {standing}{later}"
    opening = {
        "created": f"{kind} is recorded",
        "replaced": f"The corrected {kind} is recorded",
        "duplicate": f"{kind} was already recorded for this event",
    }[receipt.outcome]
    return f"{opening} {standing}"


def stopped(cause: str, twins: list[dict[str, Any]]) -> str:
    has_happened = any(each["state"] not in UNSUCCESSFUL for each in twins)
    advice = (
        "If that settles the request, go on without this call. Only if it is needed as well,"
        if has_happened
        else "Only if you are sure that it is still needed,"
    )
    doubt = DOUBTS[cause]
    if cause == "same_request" and any(each["payload"] is None for each in twins):
        doubt = "it may repeat an earlier call, whose arguments are no longer kept"
    return (
        f"{_NOT_CARRIED_OUT}, because {doubt}.{_listed('Earlier calls, oldest first', twins)} "
        f"{advice} make it again. A person may be asked to approve it."
    )


def _listed(opening: str, twins: list[dict[str, Any]]) -> str:
    return f" {opening}: {'; '.join(map(_described, twins))}." if twins else ""


def _described(twin: dict[str, Any]) -> str:
    number = f" (effect {twin['id']})" if "id" in twin else ""
    asked = f" with {brief(twin['payload'], _LONGEST_REPLY)}" if twin["payload"] else ""
    why = f" ({twin['reason'].rstrip('.')})" if twin.get("reason") else ""
    result = twin.get("result")
    gave = "" if result is None else f", and its result is {brief(result, _LONGEST_REPLY)}"
    state = _TWIN_STATES.get(twin["state"], "is not done yet")
    return f"{twin['kind']}{number}{asked} {state}{why}{gave}"


def planned(kind: str, *, needs_approval: bool) -> str:
    when = "if a person approves it" if needs_approval else "once you finish"
    return f"{kind} is planned, to run {when}; do not call it again."


def already_planned(kind: str, stands: dict[str, Any] | None) -> str:
    return (
        f"Nothing more was planned, because {kind} is already planned; do not call it again."
        f"{what_stands(stands)}"
    )


def planned_otherwise(kind: str, differs: list[str]) -> str:
    return _no_room(f"{kind} is already planned", differs, "")


def what_stands(stands: dict[str, Any] | None) -> str:
    """A further sentence, with its leading space, or nothing if the call stands as it was made."""
    if not stands:
        return ""
    parts = [
        f"{name} = {brief(value, _LONGEST_VALUE)}"
        for name, value in stands.get("payload", {}).items()
    ]
    if "run_at" in stands:
        parts.append(f"its time is {stands['run_at'] or 'at once'}")
    listed = f": {'; '.join(parts)}" if parts else ""
    return f" This call was not used as you made it. Another version stands instead{listed}."


def too_many(kind: str) -> str:
    return (
        f"{_NOT_CARRIED_OUT}, because {kind} has been called as often as one event allows; "
        "do not call it again, and tell a person if it is needed."
    )


def _conflict(receipt: "Receipt") -> str:
    if receipt.conflict_cause == "too_many":
        return too_many(receipt.kind)
    earlier = f"{receipt.kind} was already recorded"
    effect = f" (effect {receipt.id}, {receipt.state})"
    if receipt.conflict_cause == "no_execution":
        advice = (
            "to tell a further call from a rerun, the integrator must pass run.execution, "
            "or the header X-Agent-Execution"
        )
        return _no_room(earlier, receipt.differs, effect, advice)
    return _no_room(earlier, receipt.differs, effect)


def _no_room(
    earlier: str,
    differs: list[str],
    effect: str,
    advice: str = "do not call it again, and tell a person if it is wrong",
) -> str:
    return (
        f"{earlier} for this event with a different {', '.join(differs)}, and that request "
        f"stands{effect}. {_NOT_CARRIED_OUT}; {advice}."
    )


def _awaiting_its_caller(receipt: "Receipt") -> str | None:
    """Nobody else runs a guarded tool, so the model must know to call it again."""
    again = "call it again with the same arguments"
    if receipt.state == State.AWAITING_APPROVAL:
        return f"waits for a person's approval, so it has not happened yet; once it is approved, {again}"
    if receipt.state in (State.PROPOSED, State.WAITING, State.READY):
        return f"has not happened yet ({(receipt.reason or '').rstrip('.')}); later, {again}"
    return None


def ran_corrected(kind: str, changes: dict[str, Any], result: Any) -> str:
    listed = "; ".join(
        f"{name} = {brief(value, _LONGEST_VALUE)}" for name, value in changes.items()
    )
    return (
        f"{kind} was run with other values than this call's: {listed}. Do not call it again. "
        f"Result: {dumps(result)}"
    )


def _standing(receipt: "Receipt") -> str:
    why = (receipt.reason or "").rstrip(".")
    body = (receipt.reply or {}).get("body")
    if (error := _tools_error(body)) is not None:
        why, body = f"{why}: {brief(error, _LONGEST_REPLY)}", None
    answer = error or body
    match receipt.state:
        case State.DONE if receipt.result is None:
            return "is done; do not call it again"
        case State.DONE:
            return "is done; use its result and do not call it again"
        case State.REJECTED if receipt.correctable:
            return f"was rejected ({why}); correct the fields and call it again"
        case State.REJECTED | State.CANCELLED:
            return f"was {receipt.state} ({why}); do not call it again, and tell a person"
        case State.FAILED if receipt.correctable:
            said = "" if body is None else f": {brief(body, _LONGEST_REPLY)}"
            return f"did not happen ({why}{said}); you may correct the fields and call it again"
        case State.FAILED:
            return f"has failed ({why}); do not call it again, and tell a person"
        case State.ERRORED:
            said = "" if answer is None else f" ({brief(answer, _LONGEST_REPLY)})"
            return f"gave an error{said}; you may correct the fields and call it again"
        case State.IN_DOUBT:
            said = "" if answer is None else f" (its answer was {brief(answer, _LONGEST_REPLY)})"
            advice = "a lookup or a person must settle that, so do not call it again"
            return f"may or may not have happened{said}; {advice}"
        case State.ACCEPTED:
            return "is accepted by the provider, which will finish it later; do not call it again"
        case State.AWAITING_APPROVAL:
            return "waits for a person's approval, so it has not happened yet; do not call it again"
        case _ if receipt.twins and receipt.repeat in (None, "rerun"):
            return "is not carried out unless a person approves it; do not call it again"
        case State.READY | State.RUNNING if error is not None:
            said = brief(error, _LONGEST_REPLY)
            return f"is not done yet (the last error was {said}), and is tried again; do not call it again"
        case _:
            return "is not done yet, but needs nothing more; do not call it again"


def _tools_error(body: Any) -> str | None:
    """The text of a function's or an MCP server's error, which a model needs however the effect stands."""
    match body:
        case {"raised": str(message)}:
            return message
        case {"isError": True, "content": list(blocks)}:
            return " ".join(str(each.get("text", "")) for each in blocks if isinstance(each, dict))
    return None


def correctable(error: Exception) -> str:
    return f"Nothing was recorded. {error} Correct that and call it again."
