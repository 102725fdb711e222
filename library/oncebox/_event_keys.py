"""Keys that arrive from workflow tools, whose expressions fail quietly."""

from oncebox._limits import checked_name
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


def event_key(key: Key) -> str:
    """The key is checked before the model runs, so that no model is ever told that it is at fault."""
    checked = checked_name("key", key)
    if not checked.strip():
        raise InvalidInput("The key is empty. Take it from the input event, such as its order id.")
    return checked
