"""Faults that replace the database with its standby, and what the runbook says to do then."""

import signal
import time
from contextlib import ExitStack, suppress
from functools import partial

from oncebox import WrongState
from oncebox_core.failover import recovery
from tests.chaos.agent import AT_ONCE
from tests.chaos.catalog import LONGEST_FREEZE
from tests.chaos.people import ON_CALL, insist
from tests.support.replicas import Standby, ask
from tests.support.waiting import until

_ACCOUNTS_SECONDS = 6
_BEATS = "SELECT sum(beat) FROM oncebox.witness"


def switch_over_without_loss(fleet, dice):
    """A person is needed only if a dispatcher is not there to vouch for the standby."""
    with fleet.one_at_a_time, ExitStack() as servers:
        standby = Standby(servers, fleet.cluster)
        standby.catch_up()
        fleet.cluster.stop(signal.SIGINT)
        with fleet.people.desk:
            fleet.move_to(standby.promote(), servers.pop_all())
            if _await_gap(fleet, lambda gap: False):
                with suppress(WrongState):
                    insist(fleet.box.outbox.database.run, recovery.end_with_nothing_lost, ON_CALL)


def fail_over_between_two_choices(fleet, dice):
    """One model runs alone in the gap, and its rival is the first to rerun, so that their choices differ."""
    faithful, wayward = (partial(caller.freeze, LONGEST_FREEZE) for caller in fleet.callers)
    fail_over_with_loss(fleet, dice, in_the_gap=faithful, afterwards=wayward)


def fail_over_with_loss(fleet, dice, in_the_gap=None, afterwards=None):
    """The events of the gap are delivered again, and nobody decides anything until it is recovered."""
    with fleet.one_at_a_time, ExitStack() as servers:
        standby = Standby(servers, fleet.cluster)
        safe = [agent.acknowledged() for agent in fleet.sources]
        last_safe = time.monotonic()
        standby.fall_behind()
        if in_the_gap:
            in_the_gap()
        time.sleep(dice.uniform(0.3, 1.5))
        # A heartbeat is lost then, so that the loss is seen even if nothing was sent meanwhile.
        with suppress(AssertionError):
            until(lambda: ask(fleet.cluster, _BEATS) > ask(standby.cluster, _BEATS), patience=20)
        fleet.cluster.stop(signal.SIGQUIT)
        reached = [len(agent.acknowledged()) + AT_ONCE for agent in fleet.sources]
        for agent, keys in zip(fleet.sources, safe, strict=True):
            agent.redeliver_after(keys)
        with fleet.people.desk:
            fleet.people.forget_since(last_safe)
            fleet.move_to(standby.promote(), servers.pop_all())
            if afterwards:
                afterwards()
            for agent, count in zip(fleet.sources, reached, strict=True):
                until(
                    lambda a=agent, n=count: len(a.acknowledged()) >= min(n, a.events), patience=240
                )
            if _await_gap(fleet, lambda gap: gap.is_accounted_for and gap.is_loss_seen):
                with suppress(WrongState):
                    insist(recovery.end_in_doubt, fleet.box.outbox.database, ON_CALL)


def _await_gap(fleet, is_enough):
    """Returns whether a gap is still open."""
    deadline = time.monotonic() + _ACCOUNTS_SECONDS
    while situation := insist(fleet.box.outbox.database.run, recovery.situation):
        if is_enough(situation.gap) or time.monotonic() > deadline:
            return True
        time.sleep(0.3)
    return False
