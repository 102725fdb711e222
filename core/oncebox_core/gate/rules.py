"""Checks and policy: what the rules make of a payload and its facts. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from oncebox.shared.jsontext import brief, differing
from oncebox.shared.sentences import DOUBTS
from oncebox.shared.transactions import Transaction, id_array
from oncebox.states import State
from oncebox_core.catalog import ExpressionError, Kind, Rule, Scope, Similar, folded, person
from oncebox_core.effects import Job
from oncebox_core.effects.holds import Correction
from oncebox_core.effects.jobs import IS_PARTIAL

Decision = Literal["allow", "review", "deny", "reject", "hold"]


class Tested(Struct, frozen=True):
    """One expression, and what it gave: true, false or an error."""

    stage: Literal["check", "rule"]
    label: str
    gave: bool | str


class Verdict(Struct, frozen=True):
    """`reject` is a failed check, which a corrected payload may pass. `deny` stands."""

    decision: Decision
    reason: str | None = None
    rule: str | None = None
    approvals: int = 1
    approvers: list[str] = []
    delegates: list[str] = []
    tested: list[Tested] = []


def judge(kind: Kind, scope: Scope) -> Verdict:
    """An error never falls through to the next check or rule."""
    tested = []
    for check in kind.checks:
        try:
            passed = check.that.holds(scope)
            tested.append(Tested("check", check.that.source, passed))
            if not passed:
                return Verdict("reject", check.otherwise.text(scope), tested=tested)
        except ExpressionError as error:
            tested.append(Tested("check", check.that.source, str(error)))
            return Verdict("hold", f"A check could not be made: {error}", tested=tested)
    try:
        return _by_policy(kind, scope, tested)
    except _NoApprovers as error:
        return Verdict("hold", str(error), tested=tested)


class _NoApprovers(Exception):
    """An empty list of approvers would admit anyone, so the effect must wait instead."""


def _approvers(rule: Rule, scope: Scope) -> list[str]:
    if rule.approvers_from is None:
        return rule.approvers
    opening = f"The rule {rule.name} cannot name its approvers:"
    try:
        names = rule.approvers_from.value(scope, needed=True)
    except ExpressionError as error:
        raise _NoApprovers(f"{opening} {error}") from None
    if not isinstance(names, list) or not all(isinstance(n, str) and n.strip() for n in names):
        raise _NoApprovers(f"{opening} `{rule.approvers_from.source}` gave no list of names.")
    names = list(dict.fromkeys(names))
    if (count := len(set(map(person, names)))) < rule.approvals:
        raise _NoApprovers(
            f"{opening} it needs {rule.approvals}, and `{rule.approvers_from.source}` gave {count}."
        )
    return names


def _by_policy(kind: Kind, scope: Scope, tested: list[Tested]) -> Verdict:
    if kind.policy is None:
        return Verdict("allow", tested=tested)
    for place, rule in enumerate(kind.policy):
        try:
            matches = rule.when is None or rule.when.holds(scope)
        except ExpressionError as error:
            tested.append(Tested("rule", rule.name, str(error)))
            return replace(_unapplied(kind.policy[place:], scope, error), tested=tested)
        tested.append(Tested("rule", rule.name, matches))
        if matches:
            return _ruling(rule, scope, tested)
    return Verdict("review", "No rule allows it, so a person must review it.", tested=tested)


def _unapplied(remaining: list[Rule], scope: Scope, error: ExpressionError) -> Verdict:
    """Any rule from the broken one on might have matched, so the review must satisfy them all."""
    reason = f"The rule {remaining[0].name} could not be applied: {error}"
    approvals = max(rule.approvals for rule in remaining)
    lists = [set(names) for rule in remaining if (names := _approvers(rule, scope))]
    approvers = sorted(set.intersection(*lists)) if lists else []
    if lists and len(approvers) < approvals:
        return Verdict("hold", f"{reason} No one review would satisfy every rule that might match.")
    return Verdict("review", reason, remaining[0].name, approvals, approvers)


def _ruling(rule: Rule, scope: Scope, tested: list[Tested]) -> Verdict:
    said = {"allow": "allows it", "review": "asks for review", "deny": "denies it"}[rule.then]
    why = f": {rule.reason.rstrip('.')}" if rule.reason else ""
    reason = f"The rule {rule.name} {said}{why}."
    approvers = _approvers(rule, scope)
    return Verdict(rule.then, reason, rule.name, rule.approvals, approvers, rule.delegates, tested)


def may_approve(actor: str, approvers: list[str]) -> bool:
    """A rule names an approver in full, as token:ops, or by the name alone. No names admit anyone."""
    names = {folded(actor), folded(actor.partition(":")[2])}
    return not approvers or not names.isdisjoint(map(folded, approvers))


def may_delegate(token: str, verdict: Mapping[str, Any]) -> bool:
    """A delegate speaks only for approvers whom the rule names, and only if it is named too."""
    return bool(verdict.get("approvers") and verdict.get("delegates")) and may_approve(
        token, verdict["delegates"]
    )


class Concern(Struct, frozen=True):
    """An approval covers only the concerns whose `names` its approver was shown."""

    names: list[str]
    sentence: str


def own_concerns(job: Job, kind: Kind) -> list[Concern]:
    """The reasons for review that any effect can have, even if its kind has no rules."""
    return [*_about_doubt(job), *_about_lost_choices(job), *_about_overtaking(job, kind)]


def _about_overtaking(job: Job, kind: Kind) -> list[Concern]:
    if not (job.overtaken_by and kind.repeat == "upsert"):
        return []
    sentence = (
        f"The later effect {job.overtaken_by} has overtaken it, and this may write over that."
    )
    return [Concern([f"overtaken by {job.overtaken_by}"], sentence)]


def _about_lost_choices(job: Job) -> list[Concern]:
    if not job.lost_choices:
        return []
    sentence = (
        f"Its event has already called {' and '.join(job.lost_choices)}, but the database went back "
        "in time and lost that. This may do the same in another way."
    )
    return [Concern([f"lost {kind}" for kind in job.lost_choices], sentence)]


def _about_doubt(job: Job) -> list[Concern]:
    """The rule for repeats found this call doubtful, so a person decides."""
    if not (job.twins and job.doubt_cause):
        return []
    listed = " or ".join(f"effect {twin}" for twin in job.twins)
    sentence = f"It may repeat {listed}, because {DOUBTS[job.doubt_cause]}."
    return [Concern(list(map(_name_of, job.twins)), sentence)]


def about_correction(kind: str, correction: Correction) -> Concern | None:
    before, after = correction.before, correction.after
    changes = [
        f"{field} from {brief(before.get(field), 60)} to {brief(after.get(field), 60)}"
        for field in sorted(differing(before, after))
    ]
    if not changes:
        return None
    return Concern(
        [f"correction {correction.id}.{correction.revision}"],
        f"After this was recorded, {kind} (effect {correction.id}) was corrected: {', '.join(changes)}.",
    )


class Twin(Struct, frozen=True):
    """`waits_on` names the twins for which it awaits approval itself."""

    id: int
    state: str
    likeness: str
    waits_on: list[str] | None = None
    is_partial: bool = False


def twins_of(job: Job, alike: list[Twin]) -> list[Twin]:
    """The effects that this one may repeat. Those that await approval because of it do not count."""
    has_passed = (
        job.verdict is not None and job.verdict["decision"] == "allow" and not job.approvals
    )
    return [
        twin
        for twin in alike
        if twin.id != job.id
        and not (
            has_passed
            and twin.state == State.AWAITING_APPROVAL
            and _name_of(job.id) in (twin.waits_on or ())
        )
    ]


def about_twins(similar: Similar, twins: list[Twin]) -> Concern | None:
    if not (named := twins[-MOST_NAMED:]):
        return None
    listed = ", ".join(
        f"effect {twin.id} ({twin.state}{', but partly delivered' if twin.is_partial else ''})"
        for twin in named
    )
    return Concern(
        [_name_of(twin.id) for twin in named],
        f"It has the same {' and '.join(similar.same)} as {listed}.",
    )


def _name_of(twin_id: int) -> str:
    return f"twin {twin_id}"


MOST_NAMED = 10
_LOCK_CLASS = 0x6F627805
_STORE_LIKENESSES = """INSERT INTO oncebox.likeness
    SELECT e.id, oncebox.likeness_of(e.kind, same, oncebox.as_sent(e, payload), e.tenant),
           oncebox.likeness_as_given(e.kind, same, payload, e.tenant)
    FROM oncebox.effect e, CAST(:same AS text[]) same,
         coalesce(e.correction, (SELECT i.payload FROM oncebox.intent i WHERE i.id = e.id)) payload
    WHERE {} ORDER BY e.id
    ON CONFLICT (effect_id) DO UPDATE SET (digest, as_given) = (excluded.digest, excluded.as_given)"""
# An effect that went back to the gate still counts as a twin, unless a person has restarted it since.
_COUNTS = f"""CASE WHEN e.finished_at IS NULL
    THEN e.state NOT IN ('proposed', 'waiting') OR e.gated_at >= e.waiting_since OR e.tries > 0
    ELSE (e.state = 'done' OR {IS_PARTIAL})
         AND coalesce(e.gated_at, e.finished_at) > statement_timestamp() - make_interval(secs => :within)
    END"""


def index_likenesses(tx: Transaction, kind: str, similar: Similar) -> None:
    """Index the effects that were recorded before the kind had these `similar` settings or this schema."""
    tx.allow(3600)
    recent = """e.kind = :kind AND NOT e.erased AND (e.finished_at IS NULL
        OR e.finished_at > statement_timestamp() - make_interval(secs => :within))"""
    tx.values(
        f"{_STORE_LIKENESSES.format(recent)} WHERE likeness IS DISTINCT FROM excluded",
        kind=kind,
        same=similar.same,
        within=similar.within,
    )


def lock_likenesses(
    tx: Transaction, effect_ids: list[int], similar: Similar
) -> dict[int, list[str]]:
    """Store each effect's likenesses and return them. No twin is judged until this transaction ends."""
    rows = tx.values(
        f"""{_STORE_LIKENESSES.format("e.id = ANY (CAST(:ids AS bigint[]))")}
            RETURNING concat_ws(' ', effect_id, encode(digest, 'hex'), encode(as_given, 'hex'))""",
        ids=id_array(effect_ids),
        same=similar.same,
    )
    likenesses = {int(effect_id): digests for effect_id, *digests in map(str.split, rows)}
    # They share 64 locks, taken in order, so that no batch deadlocks or fills the lock table.
    tx.values(
        f"""SELECT pg_advisory_xact_lock({_LOCK_CLASS}, slot)::text
            FROM unnest(CAST(:slots AS integer[])) slot""",
        slots=id_array(sorted({int(digest[:2], 16) % 64 for digest, _ in likenesses.values()})),
    )
    return likenesses


def likenesses_of(
    tx: Transaction, kind: str, payload: str, tenant: str, similar: Similar
) -> list[str]:
    arguments = ":kind, CAST(:same AS text[]), CAST(:payload AS jsonb), :tenant"
    sql = f"""SELECT encode(unnest(ARRAY[
                  oncebox.likeness_of({arguments}), oncebox.likeness_as_given({arguments})]), 'hex')"""
    return tx.values(sql, kind=kind, same=similar.same, payload=payload, tenant=tenant)


def with_any_likeness(counted: Mapping[str, list[Twin]], likenesses: list[str]) -> list[Twin]:
    twins = {twin.id: twin for likeness in likenesses for twin in counted.get(likeness, [])}
    return [twins[effect_id] for effect_id in sorted(twins)]


def counted_twins(tx: Transaction, likenesses: set[str], similar: Similar) -> dict[str, list[Twin]]:
    """For each likeness, the newest effects that await approval or have passed the gate."""
    # OFFSET 0 keeps the effect a lookup by id, so that the planner cannot walk the whole kind.
    twins = tx.objects(
        Twin,
        f"""SELECT found.*, likeness FROM unnest(CAST(:likenesses AS text[])) likeness, LATERAL (
                SELECT e.id, e.state, e.verdict -> 'named' AS waits_on, {IS_PARTIAL} AS is_partial
                FROM (SELECT effect_id, digest FROM oncebox.likeness
                      UNION ALL SELECT effect_id, as_given FROM oncebox.likeness) l,
                LATERAL (SELECT * FROM oncebox.effect WHERE id = l.effect_id OFFSET 0) e
                WHERE l.digest = decode(likeness, 'hex') AND {_COUNTS}
                ORDER BY l.effect_id DESC LIMIT {MOST_NAMED + 1}) found
            ORDER BY id""",
        likenesses=list(likenesses),
        within=similar.within,
    )
    found: dict[str, list[Twin]] = defaultdict(list)
    for twin in twins:
        found[twin.likeness].append(twin)
    return found
