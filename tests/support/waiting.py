import os
import time

PATIENCE_SECONDS = int(os.environ.get("TEST_PATIENCE_SECONDS", 90))


def until(condition, describe=lambda: "", patience=PATIENCE_SECONDS):
    """Return the condition's first true value. The deadline only ends a test that hangs."""
    deadline, pause = time.monotonic() + patience, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting. {describe()}"
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)  # Asking costs CPU time that the awaited work needs.
    return value
