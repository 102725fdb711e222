"""Bar charts, as shares of their height, for the template to draw in SVG."""

from dataclasses import dataclass
from datetime import datetime

from oncebox_core.store.stats.measures import Step


@dataclass(frozen=True, slots=True)
class Bar:
    """`parts` stack from the bottom, each with its style and its count."""

    start: datetime
    parts: list[tuple[str, int]]
    told: str


@dataclass(frozen=True, slots=True)
class Chart:
    bars: list[Bar]
    told: str

    @property
    def top(self) -> int:
        """A round number that no bar exceeds, and whose half is whole."""
        highest = max(sum(count for _, count in bar.parts) for bar in self.bars)
        rounds = (lead * 10**power for power in range(20) for lead in (2, 4, 6, 10))
        return int(next(each for each in rounds if each >= highest))


def throughput(flow: list[Step]) -> Chart:
    def told(done: int, not_done: int) -> str:
        return f"{done:,} done, {not_done:,} failed, rejected or cancelled"

    bars = [
        Bar(
            step.start,
            [("done", step.done), ("failed", step.not_done)],
            told(step.done, step.not_done),
        )
        for step in flow
    ]
    return Chart(bars, told(sum(step.done for step in flow), sum(step.not_done for step in flow)))


def backlog(flow: list[Step]) -> Chart:
    bars = [
        Bar(step.start, [("open", step.peak)], f"at most {step.peak:,} unfinished") for step in flow
    ]
    return Chart(
        bars, f"{flow[-1].backlog:,} unfinished now, at most {max(s.peak for s in flow):,}"
    )
