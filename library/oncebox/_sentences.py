"""A receipt in words that a model or a person can act on. None of them holds the key."""

from typing import TYPE_CHECKING, Any

from oncebox._jsontext import brief
from oncebox.states import State

if TYPE_CHECKING:
    from oncebox.models import Receipt

_LONGEST_VALUE, _LONGEST_REPLY = 300, 1000


def message_of(receipt: "Receipt") -> str:
    if receipt.outcome == "conflict":
        return _conflict(receipt)
    opening = {
        "created": f"{receipt.kind} is recorded",
        "replaced": f"The corrected {receipt.kind} is recorded",
        "duplicate": f"{receipt.kind} was already recorded for this event",
    }[receipt.outcome]
    return f"{opening} (effect {receipt.id}) and {_standing(receipt)}.{what_stands(receipt.stands)}"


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
        f"{kind} has been called as often as one event allows, so this call was not recorded; "
        "do not call it again, and tell a person if it is needed."
    )


def _conflict(receipt: "Receipt") -> str:
    if receipt.conflict_cause == "too_many":
        return too_many(receipt.kind)
    opening = (
        f"{receipt.kind} was already recorded for this event with a different "
        f"{', '.join(receipt.differs)}, and that request stands (effect {receipt.id}, {receipt.state})"
    )
    if receipt.conflict_cause == "no_execution":
        return (
            f"{opening}; to tell a further call from a rerun, the integrator must pass "
            "run.execution, or the header X-Agent-Execution."
        )
    return f"{opening}; do not call it again, and tell a person if it is wrong."


def _standing(receipt: "Receipt") -> str:
    why = (receipt.reason or "").rstrip(".")
    body = (receipt.reply or {}).get("body")
    if (error := _tools_error(body)) is not None:
        why, body = f"{why}: {brief(error, _LONGEST_REPLY)}", None
    match receipt.state:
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
            return f"has failed ({why}); only a person can retry it, so tell one"
        case State.IN_DOUBT:
            said = "" if error is None else f" (the server said {brief(error, _LONGEST_REPLY)})"
            advice = "a lookup or a person must settle that, so do not call it again"
            return f"may or may not have happened{said}; {advice}"
        case State.ACCEPTED:
            return "is accepted by the provider, which will finish it later; do not call it again"
        case State.AWAITING_APPROVAL:
            return "waits for a person's approval; do not call it again"
        case _:
            return "is not done yet, but needs nothing more; do not call it again"


def _tools_error(body: Any) -> str | None:
    """The text of an MCP server's error, which a model needs however the effect stands."""
    match body:
        case {"isError": True, "content": list(blocks)}:
            return " ".join(str(each.get("text", "")) for each in blocks if isinstance(each, dict))
    return None


def correctable(error: Exception) -> str:
    return f"Nothing was recorded. {error} Correct that and call it again."
