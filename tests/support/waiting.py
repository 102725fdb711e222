import os
import time

PATIENCE_SECONDS = int(os.environ.get("TEST_PATIENCE_SECONDS", 90))


def until(condition, describe=lambda: "", patience=PATIENCE_SECONDS):
    """Return the condition's first true value. The deadline only ends a test that hangs."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting. {describe()}"
        time.sleep(0.02)
    return value
