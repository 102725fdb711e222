"""The six measures in words, for the command line and the console."""

from dataclasses import dataclass

from oncebox_core.operations.reports import Rate, Report
from oncebox_service.presenting.words import NOTHING, amount, counted


@dataclass(frozen=True, slots=True)
class Score:
    name: str
    value: str
    basis: str


def scores(report: Report) -> list[Score]:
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
