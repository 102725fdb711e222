"""Tell when two actors are one person."""

import re
import string

_WAYS = re.compile("(?:(?:token|user|link|delegate):)*")
# Only ASCII is folded, since some letters of other scripts have an ASCII letter as their lower case.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def bare_name(actor: str) -> str:
    """The name without the way in by which they came."""
    return _WAYS.sub("", actor, count=1)


def person(actor: str) -> str:
    return bare_name(actor).translate(_LOWER)
