"""Where people reach the console."""

import os

VARIABLE = "ONCEBOX_PUBLIC_URL"


def public_url() -> str:
    """It has no slash at its end, and is empty if it is not set."""
    return os.environ.get(VARIABLE, "").strip().rstrip("/")
