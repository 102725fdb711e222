"""Check a catalog file as a whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from oncebox.errors import CatalogError, suggest
from oncebox_core.catalog.check.gate import catalog_problems
from oncebox_core.catalog.check.kind import review
from oncebox_core.catalog.document import read_document
from oncebox_core.catalog.model.kind import Kind, Outline
from oncebox_core.catalog.presets import with_preset
from oncebox_core.catalog.problems import Misplaced, Problem, problems_of

_REQUIRED = {
    "repeat": "Say what a second call does: at_most_once, upsert, or "
    "{key_header: NAME, remembered_for: 24h} where the provider deduplicates.",
    "remembered_for": "Say how long the provider remembers a key, such as 24h.",
}


@dataclass(frozen=True, slots=True)
class Catalog:
    """A catalog that passed its checks. `definitions` is what `apply` stores for each kind."""

    document: dict[str, Any]
    definitions: dict[str, dict[str, Any]]
    warnings: list[str]


def load_catalog(path: Path | str) -> Catalog:
    """Raises `CatalogError` with a line for each problem."""
    document = read_document(Path(path))
    if document.content is None:
        raise CatalogError(f"{path} is empty. `oncebox init` writes a starter catalog.")
    content = document.content
    if isinstance(content, dict):  # A top-level x- key holds anchors for the rest to share.
        content = {key: value for key, value in content.items() if not key.startswith("x-")}
    try:
        outline = Outline.model_validate(content)
        problems = list(_problems(outline))
    except ValidationError as error:
        problems = list(validation_problems(error))
    problems.sort(key=lambda problem: document.line(problem.place))
    lines = [document.describe(problem) for problem in problems]
    if not all(problem.warning for problem in problems):
        raise CatalogError("\n".join(lines))
    return Catalog(content, _definitions(content), lines)


def _problems(outline: Outline) -> Iterator[Problem]:
    kinds = {}
    for name, definition in outline.kinds.items():
        try:
            kinds[name] = Kind.model_validate(with_preset(definition))
            found = [*review(kinds[name]), *_unknown_limits(kinds[name], outline)]
        except Misplaced as error:
            found = error.problems
        except ValidationError as error:
            found = list(validation_problems(error))
        yield from (problem.under("kinds", name) for problem in found)
    yield from (problem.under("kinds") for problem in catalog_problems(kinds, list(outline.kinds)))


def _unknown_limits(kind: Kind, outline: Outline) -> Iterator[Problem]:
    for place, name in enumerate(kind.limits):
        if name not in outline.limits:
            fault = f"The top-level `limits` has no {name}. {suggest(name, outline.limits)}"
            yield Problem(("limits", place), fault)


def _definitions(content: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each kind with all that it takes from the rest of the catalog, so that it stands alone."""
    kinds = {name: dict(with_preset(kind)) for name, kind in content["kinds"].items()}
    for name, kind in kinds.items():
        if content.get("namespace"):
            kind["namespace"] = content["namespace"]
        if any(name in other.get("after", []) for other in kinds.values()):
            kind["has_dependants"] = True
        for limit in kind.get("limits", []):
            sharers = [
                sharer for sharer, other in kinds.items() if limit in other.get("limits", [])
            ]
            kind.setdefault("shared_limits", {})[limit] = content["limits"][limit] | {
                "kinds": sharers
            }
    return kinds


def validation_problems(error: ValidationError) -> Iterator[Problem]:
    for detail in error.errors():
        place = tuple(step for step in detail["loc"] if step != "[key]")
        if detail["type"] == "value_error":
            yield from (problem.under(*place) for problem in problems_of(detail["ctx"]["error"]))
        elif detail["type"] == "missing":
            advice = _REQUIRED.get(str(place[-1]), "Add it.")
            yield Problem(place, f"This key is required. {advice}")
        else:
            message = detail["msg"].replace("Input should", "This must").replace(" valid ", " ")
            yield Problem(place, f"{message.replace('dictionary', 'mapping')}.")
