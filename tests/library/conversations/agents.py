"""Scripted agents that crash, reorder, reword, loop and correct, and a checker of what they did.

The checker knows nothing of the rule. It has what the customers asked for, what each agent was told,
and the provider's ledger.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import dropwhile

from tests.library.conversations.model import Call, Kind

KINDS = {
    "refund": Kind(),
    "credit": Kind(),
    "mail": Kind(note_may_differ=True),
    "ticket": Kind(several=3),
    "bag": Kind(each_call=True),
}
REFUSED_ABOVE, LOST = 100, 13


def fate_of(cents):
    """The provider refuses large amounts, and acts on one without ever saying so."""
    return "failed" if cents > REFUSED_ABOVE else "in_doubt" if cents == LOST else "done"


@dataclass(eq=False)
class Delivery:
    """One execution. `told` has each call with its answer."""

    event: str
    script: list
    dice: object
    is_faithful: bool = False
    told: list = field(default_factory=list)

    def calls(self):
        """A generator of calls, which is sent each answer."""
        dice, script = self.dice, list(self.script)
        if self._does(0.4):
            dice.shuffle(script)
        if self._does(0.3):
            del script[dice.randrange(len(script)) :]
        for call in script:
            if self._does(0.2) and call.kind == "refund":
                call = call._replace(kind="credit")
            answer = yield from self._make(self._reworded(call) if self._does(0.3) else call)
            if answer.state == "failed":
                call = call._replace(cents=40 if self.is_faithful else dice.choice([40, 45]))
                answer = yield from self._make(call)
            # With `several` or `each_call`, a call after a result is meant, so only a doubt is retried.
            is_meant = call.kind in ("bag", "ticket") and answer.state != "in_doubt"
            if self._does(0.3) and answer.state and not is_meant:
                again = self.told[-1][0]
                yield from self._make(dice.choice([again, self._reworded(again)]))

    def _does(self, chance):
        return not self.is_faithful and self.dice.random() < chance

    def _reworded(self, call):
        if call.kind == "mail" or fate_of(call.cents) != "done" or self.dice.random() < 0.5:
            return call._replace(note=f"{call.note}.")
        return call._replace(cents=call.cents + 1)

    def _make(self, call):
        self.told.append((call, answer := (yield call)))
        if answer.how == "stopped" and call.kind != "bag" and self._does(0.3):
            self.told.append((call, answer := (yield call)))
        return answer


def conversation(name, dice, deliveries=3):
    """The deliveries of two messages. No request is asked for twice, except that bags are added."""
    messages = []
    for number in range(2):
        script = []
        for place in range(dice.randint(1, 3)):
            kind = dice.choice(["refund", "refund", "mail", "ticket", "bag"])
            cents = dice.choice([20, 20, 20, 500, LOST])
            call = Call(kind, f"{name}-{number}-{place}", cents, "As asked")
            script += [call] * (2 if kind == "bag" and cents == 20 else 1)
        messages.append([Delivery(f"{name}-{number}", script, dice) for _ in range(deliveries)])
    return messages


def violations(deliveries, ledger):
    """`ledger` has each call that the provider acted on, with its event. Nobody has approved anything."""
    sent = Counter(ledger)
    for event in {each.event for each in deliveries}:
        own = [each for each in deliveries if each.event == event]
        wanted = Counter(call.order for call in own[0].script)
        knowing = {
            call[:2]
            for each in own
            for call, answer in dropwhile(lambda told: told[1].how != "stopped", each.told)
            if answer.how == "new"
        }
        for order, count in wanted.items():
            kinds = Counter(call.kind for at, call in ledger if (at, call.order) == (event, order))
            if any(times > count for times in kinds.values()):
                yield f"{order} was sent too often: {kinds}"
            # An agent that has been told of the refund, and still gives the credit, has chosen both.
            if len(kinds) > 1 and not knowing & {(kind, order) for kind in kinds}:
                yield f"{order} was settled in two ways: {kinds}"
    for each in deliveries:
        results = Counter()
        for call, answer in each.told:
            if answer.state == "done" and answer.how in ("new", "rerun") and answer.call == call:
                results[each.event, call] += 1
            elif answer.state == "done" and not any(acted == answer.call for _, acted in ledger):
                yield f"{call} was told of {answer.call}, which never happened"
            elif answer.state == "failed" and (each.event, answer.call) in sent:
                yield f"{call} was told of a failure that happened"
        if untrue := results - sent:
            yield f"Results were given for {untrue}, which the provider lacks"
