"""Keys that arrive from workflow tools, whose expressions fail quietly."""

from oncebox._base import event_key
from oncebox.errors import InvalidInput
from oncebox.models import Key

_NOTHING = frozenset({"undefined", "null", "None", "NaN", "[object Object]", "[undefined]"})


def checked_event_key(given: Key) -> str:
    """A failed expression gives every event the same key, and all but the first would be lost."""
    return found("The key", event_key(given))


def found(what: str, text: str) -> str:
    if text in _NOTHING or "{{" in text:
        raise InvalidInput(
            f"{what} is {text!r}, which looks like an expression that found nothing. "
            "Check that it reads the input event."
        )
    return text
