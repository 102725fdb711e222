"""What can be wrong with a catalog, and where."""

from collections.abc import Iterable
from dataclasses import dataclass

Place = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Problem:
    place: Place
    message: str

    def under(self, *outer: str | int) -> "Problem":
        return Problem((*outer, *self.place), self.message)


class Misplaced(ValueError):
    """Problems that lie deeper than the value that a validator was given."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(" ".join(problem.message for problem in self.problems))

    @classmethod
    def under(cls, step: str | int, error: ValueError) -> "Misplaced":
        return cls(problem.under(step) for problem in problems_of(error))


def problems_of(error: ValueError) -> list[Problem]:
    return error.problems if isinstance(error, Misplaced) else [Problem((), str(error))]
