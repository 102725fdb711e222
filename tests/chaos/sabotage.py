"""Run `oncebox` with one safeguard removed, to show that the checker notices.

Usage: python -m tests.chaos.sabotage SAFEGUARD dispatch ...
"""

import sys

from msgspec.structs import replace

from oncebox_core.store.effects import transitions
from oncebox_core.store.effects.moves import Settlement
from oncebox_dispatcher.delivery import claim, next_step, settlement
from oncebox_dispatcher.outcomes import Refused
from oncebox_service import cli


def remove_fence():
    """A report is written whatever has become of its attempt."""
    statement = transitions._statement

    def unfenced(shape):
        sql = statement(shape)
        for guard in (transitions.FENCE, "e.lease_id = m.lease_id") if shape is Settlement else ():
            assert guard in sql
            sql = sql.replace(guard, "true")
        return sql

    transitions._statement = unfenced


def remove_sticky_doubt():
    """A refusal is taken to speak for earlier attempts too."""

    def forgetful(kind, course, outcome, lease_seconds):
        if isinstance(outcome, Refused):
            course = replace(course, in_doubt_for=None)
        return next_step.next_step(kind, course, outcome, lease_seconds)

    settlement.next_step = forgetful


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
