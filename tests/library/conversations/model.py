"""The rule for repeats in docs/conversations.md, for one conversation, written apart from the product.

A call has one name, `order`. Its `cents` is an amount, and its `note` is prose. Nothing here waits, so
the provider's answer is known at once, and nothing ever grows old.
"""

from dataclasses import dataclass, field
from typing import NamedTuple


class Call(NamedTuple):
    kind: str
    order: str
    cents: int
    note: str


@dataclass(frozen=True)
class Kind:
    several: int | None = None
    each_call: bool = False
    note_may_differ: bool = False


@dataclass(eq=False)
class Effect:
    event: str
    call: Call
    state: str
    by: object
    answered: set = field(default_factory=set)
    heard_by: set = field(default_factory=set)

    @property
    def stands(self):
        return self.state != "failed"

    def equals(self, call):
        return call == self.call or call in self.answered


@dataclass(eq=False)
class Execution:
    event: str
    matched: list = field(default_factory=list)
    last: dict = field(default_factory=dict)
    told_of: list = field(default_factory=list)
    stopped_kinds: set = field(default_factory=set)
    stopped_orders: set = field(default_factory=set)
    stopped: list = field(default_factory=list)


class Answer(NamedTuple):
    """`how` is new, review, rerun, loop, reworded, stopped or no_room. `call` is the effect's own."""

    how: str
    state: str | None = None
    call: Call | None = None


@dataclass
class Conversation:
    """`send` gives an effect's ending. The lines in `off` are left out, to show what each is for."""

    kinds: dict
    send: object
    off: frozenset = frozenset()
    effects: list = field(default_factory=list)

    def answer(self, run, call):
        kind = self.kinds[call.kind]
        of_event = [each for each in self.effects if each.event == run.event]
        own = [each for each in of_event if each.call.kind == call.kind]
        unmatched = [each for each in of_event if each not in run.matched]
        counting = [
            each
            for each in self.effects
            if each.call.kind == call.kind and each.stands and not self._is_heard(run, each)
        ]
        if how_and_effect := self._repeat(run, call, own, counting):
            return self._give(run, call, *how_and_effect)
        if sum(each.stands for each in own) >= (kind.several or 1000):
            return Answer("no_room")

        line_5 = [
            each
            for each in unmatched
            if each.stands
            and (
                each not in run.told_of
                or call.kind in {each.call.kind, *run.stopped_kinds}
                or (each.call.order == call.order and call.order not in run.stopped_orders)
            )
            and 5 not in self.off
        ]
        line_6 = [
            each
            for each in counting
            if each in own
            and each.call.order == call.order
            and (not kind.several or each.state != "done")
            and 6 not in self.off
        ]
        line_7 = [
            each
            for each in counting
            if each.equals(call) or (each not in own and each.call[:3] == call[:3])
        ]
        named_again = [each for each in run.stopped if each[:2] == call[:2]]
        is_doubtful = line_6 or line_7 or self._is_late_correction(run, call, own)
        is_doubtful = is_doubtful or any(each in own or not named_again for each in line_5)
        if is_doubtful and not named_again:
            return self._stop(run, call, unmatched if line_5 else [], line_6 + line_7)
        compared = 3 if kind.note_may_differ else 4
        run.stopped = [each for each in run.stopped if each[:compared] != call[:compared]]
        effect = Effect(run.event, call, "awaiting_approval", run)
        if not is_doubtful:
            effect.state = self.send(run.event, call)
        self.effects.append(effect)
        return self._give(run, call, "review" if is_doubtful else "new", effect)

    def _repeat(self, run, call, own, counting):
        """Lines 2 to 4."""
        kind = self.kinds[call.kind]
        equal = sorted((e for e in own if e.equals(call)), key=lambda each: each.call != call)
        for each in equal:
            if each not in run.matched:
                return "rerun", each
        latest = [each for each in own if each.stands and each in run.matched][-1:]
        for each in sorted(counting, key=lambda each: (each in run.matched, each.call != call)):
            needs_a_person = each not in own and each.state != "done"
            is_latest = each in latest or each is run.last.get(call.kind)
            if each.equals(call) and (is_latest or needs_a_person):
                return "loop", each
        for each in sorted(own, key=lambda each: each in run.matched):
            is_reworded = kind.note_may_differ and each.call[:3] == call[:3]
            is_free = each not in run.matched or (not kind.several and each in counting)
            if is_reworded and each.stands and is_free and not each.equals(call):
                return "reworded", each
        return None

    def _is_late_correction(self, run, call, own):
        """It may correct a refusal that a later message has dealt with."""
        for place, each in enumerate(own):
            is_open = not each.stands and each.call.order not in [
                later.call.order for later in own[place + 1 :]
            ]
            follows = each.call.order == call.order or (each is own[-1] and each.by is not run)
            since = self.effects[self.effects.index(each) :]
            is_redone = any(e.event != run.event and e.call.kind == call.kind for e in since)
            if is_open and follows and is_redone:
                return True
        return False

    def _is_heard(self, run, effect):
        heard = run in effect.heard_by or (effect not in run.matched and effect.heard_by)
        return self.kinds[effect.call.kind].each_call and bool(heard)

    def _give(self, run, call, how, effect):
        effect.answered.add(call)
        run.matched.append(effect)
        run.last[call.kind] = effect
        if effect.state in ("done", "failed"):
            effect.heard_by.add(run)
        return Answer(how, effect.state, effect.call)

    def _stop(self, run, call, unmatched, twins):
        run.stopped.append(call)
        run.stopped_orders.add(call.order)
        if unmatched:
            run.told_of += unmatched
            run.stopped_kinds.add(call.kind)
        else:
            for each in twins:
                if each.state == "done":
                    each.heard_by.add(run)
        return Answer("stopped")
