"""What sends an effect to review because of other effects: a doubt, a twin, a correction or a later write."""

from dataclasses import dataclass

from oncebox._jsontext import brief, differing
from oncebox._sentences import DOUBTS
from oncebox.states import State
from oncebox_core.catalog.model.gate import Similar
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.store.effects.jobs import Job
from oncebox_core.store.effects.ordering import Correction
from oncebox_core.store.effects.twins import MOST_NAMED, Twin


@dataclass(frozen=True, slots=True)
class Concern:
    """An approval covers only the concerns whose `names` its approver was shown."""

    names: list[str]
    sentence: str


def of_its_own(job: Job, kind: Kind) -> list[Concern]:
    """Those that an effect of any kind can have, also of one with no rules."""
    if not (job.overtaken_by and kind.repeat == "upsert"):
        return _about_doubt(job)
    sentence = (
        f"The later effect {job.overtaken_by} has overtaken it, and this may write over that."
    )
    return [*_about_doubt(job), Concern([f"overtaken by {job.overtaken_by}"], sentence)]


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


def twins_of(job: Job, alike: list[Twin]) -> list[Twin]:
    """An effect that passed by the rules alone is not stopped by those that wait because of it."""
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
    listed = ", ".join(f"effect {twin.id} ({twin.state})" for twin in named)
    return Concern(
        [_name_of(twin.id) for twin in named],
        f"It has the same {' and '.join(similar.same)} as {listed}.",
    )


def _name_of(twin_id: int) -> str:
    return f"twin {twin_id}"
