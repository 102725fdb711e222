"""An effect's history in words, for every place that shows it to a person."""

from dataclasses import dataclass
from typing import Any

from oncebox._jsontext import brief
from oncebox._postgres.transactions import Transaction
from oncebox._sentences import DOUBTS
from oncebox.models import Effect, HistoryEntry, as_dict
from oncebox.states import State
from oncebox_core.store.audit import history
from oncebox_core.store.effects import search, stopped_calls
from oncebox_core.store.effects.events import Event
from oncebox_core.store.effects.search import Filter
from oncebox_core.store.effects.stopped_calls import StoppedCall
from oncebox_core.store.stats import dispatchers

MOST_SHOWN = 200
_HEADLINES = {
    "recorded": "Recorded by {actor}",
    "duplicate": "Repeated by {actor}; absorbed",
    "conflict": "Repeated by {actor} with another payload; refused",
    "stopped": "A call by {actor} may repeat this; stopped",
    "replaced": "Corrected by {actor}",
    "claimed": "Attempt {attempt} started by {actor}",
    "confirmed": "Attempt {attempt} confirmed",
    "accepted": "Attempt {attempt} accepted",
    "late_accepted": "Accepted, late",
    "overdue": "Overdue",
    "rewound": "Taken as sent",
    "sent_back": "Sent back",
    "not_sent": "Attempt {attempt} not sent",
    "refused": "Attempt {attempt} refused",
    "unknown": "Attempt {attempt} has an unknown outcome",
    "lease_lost": "Attempt {attempt} lost its lease",
    "late_confirmed": "Confirmed, late",
    "late_not_sent": "Attempt {attempt} not sent, reported late",
    "late_refused": "Attempt {attempt} refused, reported late",
    "late_unknown": "Attempt {attempt} unknown, reported late",
    "allowed": "Passed the gate",
    "sent_to_review": "Sent to review",
    "regated": "Back to the gate",
    "held": "Held",
    "unmasked": "Unmasked",
    "rejected": "Rejected",
    "window_closed": "Not repeated",
    "account_changed": "Not repeated",
}


@dataclass(frozen=True, slots=True)
class Story:
    effect: Effect
    waiting_for: str | None
    history: list[HistoryEntry]
    stopped_calls: list[StoppedCall]

    def as_json(self) -> dict[str, Any]:
        told = {name: part for name, part in as_dict(self).items() if name != "effect"}
        return as_dict(self.effect) | told


def read_story(tx: Transaction, effect: Effect, kinds: tuple[str, ...] | None = None) -> Story:
    """`kinds` are those that the reader is limited to."""
    waiting_for = _waiting_for(effect, dispatchers.served_kinds(tx))
    return Story(effect, waiting_for, history.read(tx, effect.id), stops_around(tx, effect, kinds))


def stops_around(
    tx: Transaction, effect: Effect, kinds: tuple[str, ...] | None
) -> list[StoppedCall]:
    """The stopped calls of its event, and those of other events that it is a twin of."""
    found = stopped_calls.of_event(tx, Event(effect.event_key, effect.tenant or ""), effect.id)
    return [each for each in found if kinds is None or each.kind in kinds]


def tell_stop(stop: StoppedCall) -> str:
    """Why a call was stopped, and what has become of it."""
    twins = " or ".join(f"effect {twin}" for twin in stop.twins)
    if stop.effect_id:
        since = f"It has since been taken up as effect {stop.effect_id}."
    elif stop.review_at:
        since = "If it names something new, it goes to review ten minutes after it was stopped."
    else:
        since = "It was not carried out."
    return f"It may repeat {twins}, because {DOUBTS[stop.cause]}. {since}"


def read_conversation(
    tx: Transaction,
    conversation: str | None,
    kinds: tuple[str, ...] | None = None,
    of: Effect | None = None,
) -> list[Effect]:
    """Its newest effects, as many as a page holds, in the order recorded. `of` is one of them."""
    if conversation is None:
        return []
    wanted = Filter(kinds, conversation=conversation, tenant=of.tenant if of else None)
    return search.search(tx, wanted, MOST_SHOWN).effects[::-1]


def tell(entry: HistoryEntry) -> str:
    """What people decide needs no headline: its reason says who did what."""
    sentences = []
    detail = entry.detail or {}
    if headline := _HEADLINES.get("stopped" if "stopped" in detail else entry.event):
        run = f" (run {entry.run_id})" if entry.run_id else ""
        sentences.append(f"{headline.format(actor=entry.actor, attempt=entry.attempt)}{run}.")
    if entry.reason:
        sentences.append(entry.reason)
    if entry.event == "replaced" and (refusal := detail.get("refusal")):
        body = (detail.get("reply") or {}).get("body")
        said = "" if body is None else f" Its reply: {brief(body, 200)}."
        sentences.append(f"It was told: {refusal}{said}")
    for key, opening in (("differs", "It had"), ("set", "Changed to"), ("changed", "Changed to")):
        if fields := detail.get(key):
            was = detail.get("previous_payload") if key == "changed" else None
            listed = ", ".join(_assignment(name, value, was) for name, value in fields.items())
            sentences.append(f"{opening} {listed}.")
    return " ".join(sentences) or entry.event


def _assignment(name: str, value: object, before: dict[str, Any] | None) -> str:
    was = "" if before is None else f" (from {brief(before.get(name), 60)})"
    return f"{name} = {brief(value, 60)}{was}"


def _waiting_for(effect: Effect, served_kinds: list[str]) -> str | None:
    """What must happen for the effect to move on. None once it has ended for good."""
    match effect.state:
        case State.IN_DOUBT:
            return (
                "A lookup, if the kind has one, or a person. Ask the provider whether it happened, then run "
                f"`oncebox resolve {effect.id} --as done|not-sent|failed`."
            )
        case State.AWAITING_APPROVAL:
            return f"A person: `oncebox approve {effect.id} --revision {effect.revision}`, or `reject`."
        case State.ACCEPTED:
            return "The provider's report, or a lookup. At the kind's deadline it is put in doubt."
        case State.RUNNING:
            return f"The provider's answer to attempt {effect.attempt}."
        case State.PROPOSED | State.WAITING | State.READY if effect.kind not in served_kinds:
            return f"A dispatcher: none is running for {effect.kind}. Start `oncebox dispatch`."
        case State.FAILED if effect.correctable:
            return "The agent, which may still correct it."
        case State.PROPOSED | State.WAITING | State.READY:
            return effect.reason
        case _:
            return None
