"""What a reply means: by the kind's own `replies` rules, or else by the usual marks of an error."""

from typing import Any

from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.senders import ReplyRule
from oncebox_dispatcher.outcomes import Confirmed, NotSent, Outcome, Pending, Refused, Unknown


def marked_as_error(mark: str, reply: dict[str, Any]) -> Unknown:
    """Such an answer does not say whether anything was done first, and a repeat would be given it again."""
    reason = (
        f"It answered as if all was well, but {mark}. A rule in `replies` can say what that means."
    )
    return Unknown(reason, reply, is_final=True, is_outage=False)


def as_ruled(verdict: str, said: str, reply: dict[str, Any]) -> Outcome:
    """The outcome that a kind's own rule gives to an answer of a function or a tool."""
    match verdict:
        case "done":
            return Confirmed(reply)
        case "accepted":
            return Pending(reply)
        case "retry":
            return NotSent(said, reply)
        case "failed":
            return Refused(said, reply, ends_doubt=True)
    return Unknown(said, reply, is_final=verdict == "in_doubt", is_outage=False)


def ruling(rules: list[ReplyRule], scope: Scope, reply: dict[str, Any]) -> tuple[str | None, str]:
    """The verdict, if any rule gives one, and a sentence on that."""
    if not rules:
        return None, ""
    scope = scope.plus(reply=reply)
    try:
        for rule in rules:
            if rule.when.holds(scope):
                return rule.then, f" It matched `{rule.when.source}`."
    except ExpressionError as error:
        return "unknown", f" The rule {error}"
    return None, ""
