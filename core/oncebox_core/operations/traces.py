"""The audit trace of a run."""

from collections.abc import Collection
from decimal import Decimal
from typing import Any

from oncebox._limits import checked_name
from oncebox._postgres.transactions import Transaction
from oncebox.errors import NotFound
from oncebox.models import Effect, HistoryEntry
from oncebox_core.store.access.callers import Caller
from oncebox_core.store.audit import history, runs
from oncebox_core.store.audit.runs import RunNote, RunStanding
from oncebox_core.store.effects import jobs, search


def trace(tx: Transaction, run_id: str, caller: Caller | None = None) -> dict[str, Any]:
    """What a run intended, what ruled on it, and what came of it, as far as the caller may see."""
    run_id = checked_name("run id", run_id)
    links, notes = runs.history_of(tx, run_id), runs.notes_of(tx, run_id)
    linked = search.by_ids(tx, [link.effect_id for link in links])
    effects = {effect.id: effect for effect in reversed(linked) if _sees(caller, effect)}
    # A note has no kind, so it is shown to all only if nothing else of the run is kept from them.
    is_whole = caller is None or caller.kinds is None or 0 < len(effects) == len(linked)
    if caller and not is_whole:
        notes = [note for note in notes if note.actor == caller.actor]
    if not (effects or notes):
        raise NotFound(
            f"Nothing is recorded for the run {run_id}. Check its id, and its tenant if it has one."
        )
    first_links: dict[int, HistoryEntry] = {}
    for link in links:
        first_links.setdefault(link.effect_id, link)
    claims = {id_: _claims(first_links[id_], effect) for id_, effect in effects.items()}
    said = [*claims.values(), *(note.note for note in notes)]
    standing = runs.standing_of(tx, run_id) if is_whole else _standing(claims.values(), notes)
    return {
        "run_id": run_id,
        "workflow": standing.workflow,
        "tools_used": list(dict.fromkeys(t for each in said for t in each.get("tools_used") or [])),
        "cost": standing.cost,
        "notes": [{"at": note.at, "by": note.actor, **note.note} for note in notes],
        "effects": [_step(tx, effects[id_], first_links[id_], claims[id_]) for id_ in effects],
    }


def _sees(caller: Caller | None, effect: Effect) -> bool:
    return caller is None or caller.sees(effect.kind)


def _standing(claims: Collection[dict[str, Any]], notes: list[RunNote]) -> RunStanding:
    """As the store sums up a whole run, but over only these claims and notes."""
    said = [*claims, *(note.note for note in notes)]
    costs = [max((each.get("cost") or 0 for each in claims), default=0)]
    costs += [note.note.get("cost") or 0 for note in notes]
    workflow = next((each["workflow"] for each in said if each.get("workflow")), None)
    return RunStanding(workflow, sum((Decimal(str(cost)) for cost in costs), Decimal()))


def _claims(link: HistoryEntry, effect: Effect) -> dict[str, Any]:
    run = (link.detail or {}).get("run") or effect.run or {}
    return run if run.get("id") == link.run_id else {}


def _asked(tx: Transaction, effect: Effect, link: HistoryEntry) -> Any:
    """The payload that the run itself gave. A repeat is stored as its differences from the caller's."""
    if effect.erased:
        return None
    entries = history.read(tx, effect.id) if effect.revision > 1 else []
    replaced = [e.detail or {} for e in entries if e.id > link.id and e.event == "replaced"]
    if replaced:
        standing = replaced[0].get("previous_payload")
    else:
        standing = jobs.recorded_payload(tx, effect.id) if entries else None
    differs = (link.detail or {}).get("differs") or {}
    asked = (standing or effect.payload) | differs
    return {
        name: value for name, value in asked.items() if value is not None or name not in differs
    }


def _step(
    tx: Transaction, effect: Effect, link: HistoryEntry, claims: dict[str, Any]
) -> dict[str, Any]:
    verdict, approvals = effect.verdict, effect.approvals or []
    policy = verdict and {
        "decision": verdict["decision"],
        "rule": verdict["rule"],
        "catalog_version": effect.catalog_version,
        "facts": effect.facts,
        "budgets": verdict.get("budgets", []),
    }
    approval = None
    if approvals:
        last = approvals[-1]
        approval = {"approved_by": last["by"], "approved_at": last["at"], "approvals": approvals}
    return {
        "id": effect.id,
        "state": effect.state,
        "reason": effect.reason,
        "decision": {
            "action": effect.kind,
            "outcome": "created" if link.event == "recorded" else link.event,
            "step": claims.get("step"),
            "payload": effect.payload,
            "asked": _asked(tx, effect, link),
            "recommendations": claims.get("recommendations") or [],
            "recorded_by": link.actor,
            "recorded_at": link.at,
        },
        "policy_applied": policy,
        "approval": approval,
        "execution": {
            "idempotency_key": effect.idempotency_key,
            "provider_key": effect.provider_key,
            "provider_reference": _reference(effect),
            "attempts": effect.attempt,
            "result": effect.result,
            "finished_at": effect.finished_at,
        },
    }


def _reference(effect: Effect) -> Any:
    """The provider's own id for what it did: `reference` in the result, else what most call it."""
    if effect.reference:
        return effect.reference
    for found in (effect.result, (effect.reply or {}).get("body")):
        for name in ("reference", "id", "sid", "message_id"):
            if isinstance(found, dict) and name in found:
                return found[name]
    return None
