"""What a kind's own `replies` rules make of a reply."""

from typing import Any

from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.senders import ReplyRule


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
