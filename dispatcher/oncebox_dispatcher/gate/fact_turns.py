"""Effects whose checks read the same fact pass the gate one at a time.

Three refunds may each find enough money left. So facts are read with no lock, and a verdict counts only
if no effect on the same facts was under way meanwhile. All of an effect's turns are taken at once.
"""

import hashlib
import json
import re
from datetime import timedelta
from typing import Any

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import render
from oncebox_core.catalog.model.gate import Fact
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.operations import waits
from oncebox_core.operations.scopes import without_secrets
from oncebox_core.store.effects import ordering, queue
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.moves import Held
from oncebox_dispatcher.gate.judgement import Case
from oncebox_dispatcher.gate.stops import held, soon

_AMOUNT = re.compile(r"(amount|cents|price|total|sum|quantity|qty)$", re.IGNORECASE)
_UNDER_WAY = (State.READY, State.RUNNING, State.ACCEPTED, State.IN_DOUBT)
# A `sql` effect's row becomes visible a moment after the time at which it counts as done.
_COMMITTING = timedelta(seconds=0.2)


def turns_of(kind: Kind, scope: Scope) -> list[str]:
    """A digest of each fact's question, with its parameters. A fact that has none takes no turn."""
    if not kind.facts_in_turn:
        return []
    scope = without_secrets(kind, scope)
    questions = (_question(fact, scope) for fact in kind.facts_in_turn.values())
    asked = (
        json.dumps([scope.values["tenant"], each], sort_keys=True, default=str).encode()
        for each in questions
        if each
    )
    return sorted({hashlib.blake2b(each, digest_size=12).hexdigest() for each in asked})


def _question(fact: Fact, scope: Scope) -> Any:
    if fact.python and fact.params is None:
        # It is given the whole payload, whose amounts and prose do not say what it is about.
        fields = scope.values["payload"].items()
        return fact.python, {n: v for n, v in fields if n.lower().endswith("id") or _is_a_word(v)}
    if not fact.has_parameters:
        return None
    tool = fact.mcp and [fact.mcp.server, fact.mcp.tool, fact.mcp.arguments]
    request = fact.http and [fact.http.url, fact.http.query]
    source = " ".join((fact.sql or fact.python or "").split())
    try:
        return source, _without_amounts(render([fact.database, fact.params, request, tool], scope))
    except ExpressionError:  # It computes with a connection's fields, so the tenant must do.
        return source, None


def _without_amounts(asked: Any) -> Any:
    """To ask whether 80 is left, and whether 70 is, is to read the same balance."""
    if isinstance(asked, dict):
        return {n: _without_amounts(v) for n, v in asked.items() if not _AMOUNT.search(n)}
    return list(map(_without_amounts, asked)) if isinstance(asked, list) else asked


def _is_a_word(value: Any) -> bool:
    return isinstance(value, str) and " " not in value


class FactTurns:
    """The turns that one batch asks for. They stay locked until its transaction ends."""

    def __init__(self, tx: Transaction, kind: Kind, cases: list[Case]) -> None:
        self._margin = _COMMITTING if kind.sql else timedelta()
        self._stored = {turn: case.job.id for case in reversed(cases) for turn in case.turns}
        holders = ordering.lock_fact_turns(tx, self._stored) if self._stored else []
        self._holders = {each.digest: each for each in holders}
        self._stored |= {each.digest: each.id for each in holders}
        self._last = {each.digest: each.id for each in holders if each.state in _UNDER_WAY}
        self._taken: dict[str, int] = {}
        self._stale: list[int] = []
        self.holds: list[Held] = []

    def admits(self, case: Case) -> bool:
        """If it does not, the effect waits for the one before it, or has its facts read again."""
        job = case.job
        if busy := [turn for turn in case.turns if turn in self._last]:
            self.holds.append(self._hold(job, busy[0]))
            self._last |= dict.fromkeys(busy, job.id)
            return False
        holders = (self._holders[turn] for turn in case.turns if turn in self._holders)
        if any(each.attempt and each.state_since + self._margin > job.now for each in holders):
            self._stale.append(job.id)
            return False
        return True

    def take(self, case: Case) -> None:
        self._taken |= dict.fromkeys(case.turns, case.job.id)
        self._last |= dict.fromkeys(case.turns, case.job.id)

    def store(self, tx: Transaction) -> None:
        changed = {turn: own for turn, own in self._taken.items() if self._stored[turn] != own}
        ordering.give_fact_turns(tx, changed)
        queue.postpone(tx, self._stale, 0)

    def _hold(self, job: Job, turn: str) -> Held:
        which = "another effect"
        if (holder := self._holders.get(turn)) and holder.state in (State.ACCEPTED, State.IN_DOUBT):
            which = f"effect {holder.id}, which is {holder.state.replace('_', ' ')}"
        reason = f"Its checks read the same fact as those of {which}, so it waits for that to end."
        return soon(held(job, reason, waits.ending_of(self._last[turn])), 1)
