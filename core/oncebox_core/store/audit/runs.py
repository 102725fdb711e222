"""Notes on a run, and its audit trace."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from oncebox._jsontext import dumps
from oncebox._limits import MAX_RUN_KIB, checked_json, checked_name
from oncebox._postgres.transactions import Db
from oncebox.errors import InvalidInput, NotFound
from oncebox.models import Effect, HistoryEntry, Key
from oncebox_core.store.effects import search

MAX_TRACE_ROWS = 10_000
# Of the run `run.id`. `run.cost` is the run's cost so far, and a note's is one more to add.
# It is complete if it has effects of its own, not only repeats, and all of those are done.
STANDING = f"""
    SELECT least(links.began, notes.began) AS began,
           coalesce(links.workflow, notes.workflow) AS workflow,
           coalesce(links.cost, 0) + coalesce(notes.cost, 0) AS cost,
           links.is_complete IS TRUE AS is_complete
    FROM (SELECT min(h.at) AS began, max((claims ->> 'cost')::numeric) AS cost,
                 (array_agg(claims ->> 'workflow' ORDER BY h.id)
                      FILTER (WHERE claims ->> 'workflow' <> ''))[1] AS workflow,
                 bool_and(e.state = 'done') FILTER (WHERE i.run ->> 'id' = run.id) AS is_complete
          FROM (SELECT * FROM oncebox.history WHERE run_id = run.id LIMIT {MAX_TRACE_ROWS}) h
          JOIN oncebox.intent i ON i.id = h.effect_id JOIN oncebox.effect e ON e.id = i.id,
          LATERAL (SELECT CASE WHEN h.detail -> 'run' ->> 'id' = run.id THEN h.detail -> 'run'
                               WHEN i.run ->> 'id' = run.id THEN i.run END AS claims) said) links,
         (SELECT min(at) AS began, sum((note ->> 'cost')::numeric) AS cost,
                 (array_agg(note ->> 'workflow' ORDER BY id)
                      FILTER (WHERE note ->> 'workflow' <> ''))[1] AS workflow
          FROM oncebox.run_note WHERE run_id = run.id) notes"""


def add_note(db: Db, run_id: Key, note: Mapping[str, Any], actor: str | None) -> None:
    """The same note twice is kept once."""
    given = {
        name: value
        for name, value in checked_json("note", note, MAX_RUN_KIB).items()
        if value is not None
    }
    if problem := db.value(
        "SELECT oncebox.try_note(:run_id, CAST(:note AS jsonb), :actor)",
        run_id=checked_name("run id", run_id),
        note=dumps(given),
        actor=actor,
    ):
        raise InvalidInput(problem)


@dataclass(frozen=True, slots=True)
class _Note:
    at: datetime
    actor: str
    note: dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Standing:
    workflow: str | None
    cost: Decimal


def trace(db: Db, run_id: str, sees: Callable[[str], bool] = lambda kind: True) -> dict[str, Any]:
    """What a run intended, what ruled on it, and what came of it."""
    run_id = checked_name("run id", run_id)
    of_run = f"WHERE run_id = :run_id ORDER BY id LIMIT {MAX_TRACE_ROWS}"
    links = db.objects(HistoryEntry, f"SELECT * FROM oncebox.history {of_run}", run_id=run_id)
    notes = db.objects(_Note, f"SELECT * FROM oncebox.run_note {of_run}", run_id=run_id)
    linked = search.by_ids(db, [link.effect_id for link in links])
    effects = {effect.id: effect for effect in reversed(linked) if sees(effect.kind)}
    if not effects and (linked or not notes):
        raise NotFound(f"Nothing is recorded for the run {run_id}. Check its id.")
    first_links: dict[int, HistoryEntry] = {}
    for link in links:
        first_links.setdefault(link.effect_id, link)
    claims = {id_: _claims(first_links[id_], effect) for id_, effect in effects.items()}
    said = [*claims.values(), *(note.note for note in notes)]
    (standing,) = db.objects(
        _Standing,
        f"""SELECT workflow, cost::text
            FROM (SELECT CAST(:run_id AS text) AS id) run, LATERAL ({STANDING}) standing""",
        run_id=run_id,
    )
    return {
        "run_id": run_id,
        "workflow": standing.workflow,
        "tools_used": list(dict.fromkeys(t for each in said for t in each.get("tools_used") or [])),
        "cost": standing.cost,
        "notes": [{"at": note.at, "by": note.actor, **note.note} for note in notes],
        "effects": [_step(effects[id_], first_links[id_], claims[id_]) for id_ in effects],
    }


def _claims(link: HistoryEntry, effect: Effect) -> dict[str, Any]:
    run = (link.detail or {}).get("run") or effect.run or {}
    return run if run.get("id") == link.run_id else {}


def _step(effect: Effect, link: HistoryEntry, claims: dict[str, Any]) -> dict[str, Any]:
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
    for found in (effect.result, (effect.reply or {}).get("body")):
        for name in ("reference", "id", "sid", "message_id"):
            if isinstance(found, dict) and name in found:
                return found[name]
    return None
