"""Keys come from expressions that may have found nothing, and then fail quietly."""

import re

from oncebox._limits import checked_name
from oncebox.errors import InvalidInput
from oncebox.models import Key

# The SQL function `key_problem` has the same pattern, for callers that have no library.
_NOTHING = re.compile(
    r"^\s*(nan|<?nil>?|\[undefined\]|[A-Za-z]+[-_:/])\s*$|(^|[-_:/ ])(null|NULL|NaN)\s*$"
    r"|(^|[-_:/ ])(None|undefined|\[object Object\]|<no value>|\{[a-z_.]+\})([-_:/ ]|$)"
    r"|\$\{|\{\{[^#]*$"
)


def found(what: str, text: str) -> str:
    """A failed expression gives every event the same key, and all but the first would be lost."""
    if _NOTHING.search(text):
        raise InvalidInput(
            f"{what} is {text!r}, which looks like an expression that found nothing. "
            "Check that it reads the input event."
        )
    return text


def checked_event_key(key: Key) -> str:
    """The key is checked before the model runs, so that no model is ever told that it is at fault."""
    checked = checked_name("key", key)
    if not checked.strip():
        raise InvalidInput("The key is empty. Take it from the input event, such as its order id.")
    return found("The key", checked)
