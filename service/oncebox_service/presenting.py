"""What the commands, the API and the console all show: timelines, needs, measures and traces."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from oncebox.shared.jsontext import brief, dumps
from oncebox.shared.models import Effect, HistoryEntry, as_dict
from oncebox.shared.sentences import DOUBTS
from oncebox.shared.transactions import Transaction
from oncebox.states import State
from oncebox_core import catalog, stats
from oncebox_core.effects import Event, history, search
from oncebox_core.effects.causes import CAUSES
from oncebox_core.effects.search import Filter, StoppedCall
from oncebox_core.observations import FINDINGS, Observed
from oncebox_core.prospects import Prospect, prospects
from oncebox_core.stats import Measures, Need, Rate
from oncebox_core.tenants import TenantStatus
from oncebox_service.terminal import NOTHING, amount, counted, print_table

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
    "errored": "Attempt {attempt} gave its caller an error",
    "paused": "Attempt {attempt} paused",
    "late_errored": "Attempt {attempt} gave an error, reported late",
    "observed": "Only observed",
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
    actions: list[Prospect]

    def as_json(self) -> dict[str, Any]:
        told = {name: part for name, part in as_dict(self).items() if name != "effect"}
        return as_dict(self.effect) | told


def is_served(tx: Transaction, effect: Effect) -> bool:
    """Whether a dispatcher runs for its kind, or it needs none for its next step."""
    kind = catalog.newest_kind(tx, effect.kind)
    is_its_callers = kind.in_place and (
        effect.state in (State.READY, State.RUNNING) or not kind.is_gated
    )
    return is_its_callers or effect.kind in stats.served_kinds(tx)


def read_story(
    tx: Transaction, effect: Effect, actor: str, kinds: tuple[str, ...] | None = None
) -> Story:
    """`kinds` are those that `actor`, the reader, is limited to."""
    waiting_for = _waiting_for(effect, is_served(tx, effect))
    stops, actions = stops_around(tx, effect, kinds), prospects(tx, effect.id, actor)
    return Story(effect, waiting_for, history.read(tx, effect.id), stops, actions)


def stops_around(
    tx: Transaction, effect: Effect, kinds: tuple[str, ...] | None
) -> list[StoppedCall]:
    """The stopped calls of its event, and those of other events that it is a twin of."""
    found = search.stopped_calls(tx, Event(effect.event_key, effect.tenant or ""), effect.id)
    return [each for each in found if kinds is None or each.kind in kinds]


def tell_stop(stop: StoppedCall) -> str:
    """Why a call was stopped, and what has become of it."""
    twins = " or ".join(f"effect {twin}" for twin in stop.twins)
    if stop.effect_id:
        since = f"It has since been taken up as effect {stop.effect_id}."
    elif stop.review_at:
        since = (
            "It has not been carried out. If it is about something else, such as another order, "
            "it goes to an approver ten minutes after it was stopped."
        )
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


def tell(entry: HistoryEntry, *, with_values: bool = True) -> str:
    """One line of a timeline. A person's decision needs no headline, since its reason says who did what."""
    sentences = []
    detail = entry.detail or {}
    if headline := _HEADLINES.get("stopped" if "stopped" in detail else entry.event):
        run = f" (run {entry.run_id})" if entry.run_id else ""
        sentences.append(f"{headline.format(actor=entry.actor, attempt=entry.attempt)}{run}.")
    if entry.reason:
        sentences.append(entry.reason)
    if entry.event == "replaced" and (refusal := detail.get("refusal")):
        body = (detail.get("reply") or {}).get("body")
        said = "" if body is None or not with_values else f" Its reply: {brief(body, 200)}."
        sentences.append(f"It was told: {refusal}{said}")
    for key, opening in (("differs", "It had"), ("set", "Changed to"), ("changed", "Changed to")):
        if with_values and (fields := detail.get(key)):
            was = detail.get("previous_payload") if key == "changed" else None
            listed = ", ".join(_assignment(name, value, was) for name, value in fields.items())
            sentences.append(f"{opening} {listed}.")
    return " ".join(sentences) or entry.event


def _assignment(name: str, value: object, before: dict[str, Any] | None) -> str:
    was = "" if before is None else f" (from {brief(before.get(name), 60)})"
    return f"{name} = {brief(value, 60)}{was}"


def _waiting_for(effect: Effect, has_worker: bool) -> str | None:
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
        case State.PROPOSED | State.WAITING | State.READY if not has_worker:
            return f"A dispatcher: none is running for {effect.kind}. Start `oncebox dispatch`."
        case State.FAILED if effect.correctable:
            return "The agent, which may still correct it."
        case State.PROPOSED | State.WAITING | State.READY:
            return effect.reason
        case _:
            return None


def tell_observed(observed: Observed) -> str:
    found = [f"{count:,} {would}" for would in FINDINGS if (count := getattr(observed, would))]
    finding = (
        f"Enforcing would have had {', '.join(found)}."
        if found
        else "Enforcing would have changed none."
    )
    if observed.unjudged:
        finding += f" {observed.unjudged:,} wait for a dispatcher to apply the kind's rules."
    return f"{counted(observed.calls, 'call')}. {finding}"


class Score(Struct, frozen=True):
    name: str
    value: str
    basis: str


def scores(report: Measures) -> list[Score]:
    repeats = report.duplicates
    found = [
        _rate("Human intervention rate", report.human_intervention, "effects needed a person"),
        _rate("Rejection rate", report.rejection, "effects were rejected"),
        _rate(
            "First-attempt success rate",
            report.first_attempt_success,
            "were taken by the provider at once",
        ),
        Score(
            "Duplicates absorbed",
            f"{repeats.absorbed:,}",
            f"{repeats.reworded:,} reworded. Besides: {counted(repeats.conflicts, 'conflict')}, "
            + counted(repeats.possible_duplicates, "possible duplicate"),
        ),
    ]
    if (cost := report.cost) is None:
        return found
    spent = f"{amount(cost.cost)} over {counted(cost.runs, 'run')}, {cost.complete:,} complete"
    outcomes = [
        f"{each.outcome}: {each.count:,}" + (f" (worth {amount(each.value)})" if each.value else "")
        for each in report.business_outcomes
    ]
    if len(outcomes) > 5:
        outcomes[5:] = ["and more"]
    return [
        *found,
        Score("Cost per complete workflow", amount(cost.cost_per_complete_workflow), spent),
        Score(
            "Business outcomes",
            f"{report.business_outcome_count:,}",
            ", ".join(outcomes) or "None reported in notes",
        ),
    ]


def _rate(name: str, rate: Rate, what: str) -> Score:
    value = NOTHING if rate.rate is None else f"{rate.rate:.1%}"
    return Score(name, value, f"{rate.count:,} of {rate.of:,} {what}")


class Trouble(Struct, frozen=True):
    word: str
    why: str


def troubles(tenant: TenantStatus) -> list[Trouble]:
    found = []
    for pause in tenant.paused:
        why = f": {pause.reason.rstrip('.')}" if pause.reason else ""
        found.append(Trouble("Paused", f"{pause.kind or 'Every kind'}, by {pause.paused_by}{why}."))
    for word, reasons in (("Failing", tenant.failing), ("Held", tenant.held)):
        found += [Trouble(word, f"{kind}. {reason}") for kind, reason in reasons.items()]
    told = ("approval", "paused", "held", "failing", "blocked")
    return found + [
        Trouble(CAUSES[each.cause].badge, tell_need(each))
        for each in stats.by_cause(tenant.needs)
        if each.cause not in told
    ]


def tell_need(need: Need) -> str:
    if not need.count:
        return "The database may have gone back in time."
    return f"{need.count:,} {need.what}" + (f", of {need.kind}." if need.kind else ".")


def where_to_see(need: Need) -> str:
    command = "reports" if need.cause == "flagged" else f"list --need {need.cause}"
    return f"{need.advice} `oncebox {command}` lists them." if need.count else need.advice


def print_trace(found: dict[str, Any]) -> None:
    rows = [("Run", found["run_id"]), ("Workflow", found["workflow"])]
    rows += [("Tools used", ", ".join(found["tools_used"])), ("Cost", found["cost"])]
    rows += [("Note", dumps(note)) for note in found["notes"]]
    for effect in found["effects"]:
        decision, policy, approval = (
            effect["decision"],
            effect["policy_applied"],
            effect["approval"],
        )
        execution = effect["execution"]
        rows += [
            (f"Effect {effect['id']}", f"{decision['action']}, {effect['state']}"),
            ("  stopped", decision["stopped"] and f"a call of {decision['stopped']}"),
            ("  decision", dumps(decision["asked"])),
            ("  stands", decision["payload"] != decision["asked"] and dumps(decision["payload"])),
            *(("  recommended", dumps(each)) for each in decision["recommendations"]),
        ]
        if policy:
            rule = f"by {policy['rule']}" if policy["rule"] else "by no rule"
            rows += [
                (
                    "  policy",
                    f"{policy['decision']} {rule}, catalog version {policy['catalog_version']}",
                )
            ]
            rows += [("  facts", policy["facts"] and dumps(policy["facts"]))]
        rows += [
            ("  approved", f"by {a['by']} at {a['at']}")
            for a in (approval or {}).get("approvals", [])
        ]
        tries = counted(execution["attempts"], "attempt")
        rows += [
            (
                "  execution",
                f"{execution['idempotency_key']}, {tries}, result {dumps(execution['result'])}",
            )
        ]
    print_table((), [row for row in rows if row[1]])
