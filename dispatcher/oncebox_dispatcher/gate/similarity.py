"""Judge a batch by `similar`, under a lock, so that of two twins exactly one passes."""

from dataclasses import dataclass, replace

from msgspec import structs

from oncebox._postgres.transactions import Transaction
from oncebox.states import State
from oncebox_core.catalog.model.gate import Similar
from oncebox_core.operations.concerns import about_twins, twins_of
from oncebox_core.operations.rules import Verdict
from oncebox_core.store.effects import twins
from oncebox_core.store.effects.moves import Judged
from oncebox_core.store.effects.twins import Twin
from oncebox_dispatcher.gate.judgement import Case


@dataclass(frozen=True, slots=True)
class Lookalikes:
    """The effects that count as twins, by their likeness. It holds until its transaction ends."""

    similar: Similar | None
    likenesses: dict[int, str]
    counting: dict[str, list[Twin]]

    @classmethod
    def read(cls, tx: Transaction, similar: Similar | None, cases: list[Case]) -> "Lookalikes":
        if similar is None or not cases:
            return cls(None, {}, {})
        likenesses = twins.lock(tx, [case.job.id for case in cases], similar)
        return cls(similar, likenesses, twins.counting(tx, set(likenesses.values()), similar))

    def weigh(self, case: Case) -> Case:
        if self.similar is None or case.verdict.decision in ("reject", "deny"):
            return case
        alike = self.counting.get(self.likenesses[case.job.id], [])
        if (concern := about_twins(self.similar, twins_of(case.job, alike))) is None:
            return case
        if self.similar.then == "deny":
            return structs.replace(case, verdict=Verdict("deny", concern.sentence))
        return structs.replace(case, concerns=[*case.concerns, concern])

    def after(self, verdict: Judged) -> "Lookalikes":
        """As it stands for the rest of the batch, once this verdict is in."""
        if (likeness := self.likenesses.get(verdict.id)) is None:
            return self
        alike = [twin for twin in self.counting.get(likeness, []) if twin.id != verdict.id]
        if verdict.to_state != State.REJECTED:
            named = (verdict.verdict or {}).get("named")
            alike.append(Twin(verdict.id, verdict.to_state, likeness, named))
        return replace(self, counting={**self.counting, likeness: alike})
