"""Run `oncebox` with one safeguard removed, to show that the checker notices.

Usage: python -m tests.chaos.sabotage SAFEGUARD dispatch ...
"""

import sys
from dataclasses import replace

from oncebox_core.store.effects import leases
from oncebox_dispatcher import attempt
from oncebox_dispatcher.delivery import claim, next_step
from oncebox_dispatcher.outcomes import Refused
from oncebox_service import cli


def remove_fence():
    """A report is written whatever has become of its attempt."""
    for guard in (
        "(e.state, e.revision, e.attempt) = (m.from_state, m.revision, m.attempt)",
        "e.lease_id = m.lease_id",
    ):
        assert guard in leases._SETTLE._sql
        leases._SETTLE._sql = leases._SETTLE._sql.replace(guard, "true")


def remove_sticky_doubt():
    """A refusal is taken to speak for earlier attempts too."""

    def forgetful(kind, course, outcome, lease_seconds):
        if isinstance(outcome, Refused):
            course = replace(course, in_doubt_for=None)
        return next_step.next_step(kind, course, outcome, lease_seconds)

    attempt.next_step = forgetful


def remove_key_window():
    """A provider is taken to remember its keys for ever."""
    claim.may_repeat = next_step.may_repeat = lambda kind, *_: not kind.at_most_once


SAFEGUARDS = {
    "fence": remove_fence,
    "sticky-doubt": remove_sticky_doubt,
    "key-window": remove_key_window,
}

if __name__ == "__main__":
    SAFEGUARDS[sys.argv.pop(1)]()
    cli.main()
