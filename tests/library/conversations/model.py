"""The rules of docs/conversations.md for one event, written apart from the product's SQL.

A payload is a pair of a number and a note. The note is in `may_differ`.
"""

from dataclasses import dataclass, field


@dataclass
class Effect:
    payload: tuple
    execution: str | None
    state: str = "under way"
    matched_by: set = field(default_factory=set)
    answered: set = field(default_factory=set)
    replaced: set = field(default_factory=set)
    corrections: int = 0
    was_retried: bool = False


@dataclass
class Event:
    several: int | None
    may_correct: bool
    effects: list = field(default_factory=list)
    requests: list = field(default_factory=list)

    def can_correct(self, effect):
        is_untouched = not effect.was_retried and effect.corrections < 5
        return self.may_correct and effect.state == "failed" and is_untouched

    def call(self, payload, execution):
        """Returns the outcome, and the place of the effect that answers. A conflict has none."""
        outcome, effect = self._decide(payload, execution)
        if outcome == "conflict":
            return outcome, None
        if outcome == "created":
            self.effects.append(effect := Effect(payload, execution))
        elif outcome == "replaced":
            effect.replaced |= {effect.payload, *effect.answered}
            effect.payload, effect.execution, effect.answered = payload, execution, set()
            effect.state, effect.corrections = "under way", effect.corrections + 1
        elif payload not in effect.replaced:
            effect.answered.add(payload)
        effect.matched_by |= {execution} - {None}
        return outcome, next(n for n, each in enumerate(self.effects) if each is effect)

    def _decide(self, payload, execution):
        if not self.effects:
            return "created", None
        for effect in self.effects:
            if effect.payload == payload:
                again = self.can_correct(effect) and execution and execution == effect.execution
                return "replaced" if again else "duplicate", effect
        for effect in self.effects:
            if payload in effect.answered:
                return "replaced" if self.can_correct(effect) else "duplicate", effect
        for effect in self.effects:
            if payload in effect.replaced:
                return "duplicate", effect
        correctable = list(filter(self.can_correct, self.effects))
        if self.several:
            free = [
                e for e in self.effects if e.state != "failed" and execution not in e.matched_by
            ]
        else:
            free = [] if correctable else self.effects
        for effect in free:
            if effect.payload[0] == payload[0] and (execution or not self.several):
                return "duplicate", effect
        if free:
            return "conflict", None
        if correctable:
            return "replaced", correctable[-1]
        return "created" if execution and len(self.effects) < self.several else "conflict", None

    def settle(self, fate_of):
        for effect in self.effects:
            if effect.state == "under way":
                self.requests.append(effect.payload)
                effect.state = fate_of(effect.payload[0])

    def retry(self, place):
        self.effects[place].state, self.effects[place].was_retried = "under way", True
