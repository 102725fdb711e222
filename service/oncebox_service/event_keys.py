"""Keys that arrive from workflow tools, whose expressions fail quietly."""

from oncebox.errors import InvalidInput
from oncebox.source import event_key

_NOTHING = frozenset({"undefined", "null", "None", "NaN", "[object Object]", "[undefined]"})


def checked_event_key(given: str) -> str:
    """A failed expression gives every event the same key, and all but the first would be lost."""
    key = event_key(given)
    if key in _NOTHING or "{{" in key:
        raise InvalidInput(
            f"The key is {key!r}, which looks like an expression that found nothing. "
            "Check that it reads the input event's id."
        )
    return key
