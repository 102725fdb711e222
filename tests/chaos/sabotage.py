"""Run `oncebox` with one safeguard removed, to show that the checker notices.

Usage: python -m tests.chaos.sabotage SAFEGUARD dispatch ...
"""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from oncebox.shared.outcomes import NotSent, Refused, Unknown
from oncebox_core.effects import moves
from oncebox_core.effects.moves import Settlement
from oncebox_core.failover import queries
from oncebox_dispatcher import lookups
from oncebox_dispatcher.attempts import claim, settlement
from oncebox_dispatcher.secrets import Secrets
from oncebox_dispatcher.senders import mcp, python, smtp
from oncebox_service import cli
from tests.chaos import failovers, faults
from tests.chaos.catalog import IN_PLACE, RECORDED


def remove_fence():
    """A report is written whatever has become of its attempt."""
    statement = moves._statement

    def unfenced(shape):
        sql = statement(shape)
        for guard in (moves.FENCE, "e.lease_id = m.lease_id") if shape is Settlement else ():
            assert guard in sql
            sql = sql.replace(guard, "true")
        return sql

    moves._statement = unfenced


def remove_sticky_doubt():
    """A refusal is taken to speak for earlier attempts too."""
    next_step = settlement.next_step

    def forgetful(kind, tries_so_far, outcome, lease_seconds):
        if isinstance(outcome, Refused):
            tries_so_far = replace(tries_so_far, in_doubt_for=None)
        return next_step(kind, tries_so_far, outcome, lease_seconds)

    settlement.next_step = forgetful


def remove_key_window():
    """A provider is taken to remember its keys for ever."""
    settlement.may_repeat = claim.may_repeat = lambda kind, *_: not kind.at_most_once


def never_repeat():
    """Every unknown outcome is left to a person, also where the provider has the key."""
    settlement.may_repeat = claim.may_repeat = lambda *_: False


def remove_the_hold_after_a_failover():
    os.environ["ONCEBOX_ON_REWIND"] = "continue"


def remove_the_lost_claims():
    """Kinds hold after a failover, but dispatchers say nothing of what they sent in the gap."""
    queries.store_lost_claims = lambda *_: None


def remove_the_account_check():
    Secrets.account_digest = None


def take_pending_for_absent():
    lookups._Reading._flaw = lambda *_: None


def take_unknown_for_not_sent(sender, method):
    """An exception or an error is taken to mean that nothing was done."""
    careful = getattr(sender, method)

    async def careless(*arguments):
        outcome = await careful(*arguments)
        return NotSent(outcome.reason) if isinstance(outcome, Unknown) else outcome

    return lambda: setattr(sender, method, careless)


@dataclass
class Safeguard:
    """It is removed from dispatchers by `remove`, or by `sql`, which replaces text in SQL functions.

    `deck` has the faults that it is there for, where a run with all of them would rarely need it. Without it,
    the checker must find `violation`, in one of `kinds` if any are given. Each source's last `redelivered`
    events come again once everything is archived.
    """

    remove: Callable = lambda: None
    sql: Sequence = ()
    deck: tuple = ()
    violation: str = "duplicate"
    kinds: tuple = ()
    redelivered: int = 15

    def is_missed_in(self, result):
        return any(
            name == self.violation and (not self.kinds or about[0] in self.kinds)
            for name, about in result.violations
        )


_LOST_REPLIES = (faults.drop_replies, faults.hang_the_provider)
_FAILOVERS = (faults.fail_over_with_loss, *[faults.refuse_repeats] * 4)
_RERUNS_A_DOUBT = [("is_safe_to_repeat", "SELECT NOT e.erased", "SELECT true OR NOT e.erased")]
_CALM = (faults.kill_an_agent,)
SAFEGUARDS = {
    # Two of the three dispatchers are cut off, since one may hold only calls that are safe to repeat.
    "fence": Safeguard(
        remove_fence, deck=(faults.cut_a_dispatcher_off, *[faults.cut_connections] * 4)
    ),
    "sticky-doubt": Safeguard(remove_sticky_doubt, deck=(faults.refuse_repeats,)),
    "key-window": Safeguard(remove_key_window, deck=(faults.forget_keys,)),
    "failover-hold": Safeguard(remove_the_hold_after_a_failover, deck=_FAILOVERS),
    "lost-claims": Safeguard(remove_the_lost_claims, deck=_FAILOVERS),
    "lost-choice": Safeguard(
        sql=[("lost_choices", "WHERE i.id = effect_id", "WHERE false AND i.id = effect_id")],
        deck=(failovers.fail_over_between_two_choices,),
        kinds=RECORDED,
    ),
    "account-check": Safeguard(remove_the_account_check, deck=(faults.move_the_tenants_accounts,)),
    "pending-check": Safeguard(take_pending_for_absent, deck=_LOST_REPLIES),
    "function-doubt": Safeguard(
        take_unknown_for_not_sent(python.PythonSender, "_call"), deck=_LOST_REPLIES
    ),
    "mcp-doubt": Safeguard(take_unknown_for_not_sent(mcp.McpSender, "_send"), deck=_LOST_REPLIES),
    "rerun-matching": Safeguard(
        sql=[
            ("judge", "WHEN is_reworded AND", "WHEN is_reworded AND NOT c.has_several AND"),
            ("judge", "AND s.unmatched <> '{}'", "AND s.unmatched <> '{}' AND NOT c.has_several"),
        ],
        deck=(faults.kill_an_agent,),
    ),
    "correction-rule": Safeguard(
        sql=[
            ("stands", "IF e.state NOT IN (", "IF e.state NOT IN ('done', "),
            ("is_refusal", "ARRAY['failed'::text", "ARRAY['done'::text, 'failed'::text"),
            ("is_agents_refusal", "RETURN ", "RETURN e.state = 'done' OR "),
            ("replace_payload", "IF old.state = 'failed'", "IF old.state IN ('failed', 'done')"),
            # The state machine would refuse the move by itself.
            ("require_transition", "IF NOT EXISTS", "IF source <> 'done' AND NOT EXISTS"),
        ],
        deck=(faults.kill_an_agent,),
    ),
    "smtp-doubt": Safeguard(
        take_unknown_for_not_sent(smtp.SmtpSender, "_send"), deck=_LOST_REPLIES, kinds=("letter",)
    ),
    "other-choice": Safeguard(
        sql=[("judge", "WHEN s.unmatched <> '{}' THEN 'other", "WHEN false THEN 'other")],
        deck=_CALM,
        kinds=(*RECORDED, *IN_PLACE),
    ),
    "event-turn": Safeguard(
        sql=[
            ("take_turn", "oncebox.digest(scope)", "oncebox.digest(to_jsonb(random()))"),
            # On two cores, two calls are rarely judged at the same moment unless that takes longer.
            (
                "carry_out",
                "v := oncebox.judge(c, s);",
                "v := oncebox.judge(c, s); PERFORM pg_sleep(0.1);",
            ),
        ],
        deck=_CALM,
        kinds=(*RECORDED, *IN_PLACE),
    ),
    "guard-doubt": Safeguard(
        sql=_RERUNS_A_DOUBT, deck=(faults.kill_a_caller_in_mid_call,), kinds=IN_PLACE[:2]
    ),
    "gateway-doubt": Safeguard(
        sql=_RERUNS_A_DOUBT, deck=(faults.kill_the_gateway_in_mid_call,), kinds=IN_PLACE[2:]
    ),
    "archive-memory": Safeguard(
        sql=[("restore_event", "IF NOT FOUND THEN", "IF true THEN")],
        deck=(faults.kill_the_archiver,),
    ),
    "erased-stop": Safeguard(
        sql=[("survey", "count(names) > 0", "count(*) > 0")],
        deck=_CALM,
        kinds=(*RECORDED, *IN_PLACE),
        redelivered=200,
    ),
    "keyed-repeat": Safeguard(never_repeat, deck=_LOST_REPLIES, violation="needless hold"),
    "refusal-rule": Safeguard(
        sql=[("stands", "IF e.state NOT IN (", "IF c.execution IS NOT NULL OR e.state NOT IN (")],
        deck=_CALM,
        violation="dropped correction",
    ),
    "true-outcome": Safeguard(
        sql=[
            ("end_attempt", "'refused' THEN 'failed'", "'refused' THEN 'done'"),
            ("require_transition", "IF NOT EXISTS", "IF event <> 'refused' AND NOT EXISTS"),
        ],
        deck=_CALM,
        violation="untrue answer",
    ),
}


def weaken_the_database(box, name):
    for change in SAFEGUARDS[name].sql:
        box.rewrite_function(*change)


if __name__ == "__main__":
    SAFEGUARDS[sys.argv.pop(1)].remove()
    cli.main()
