"""Read a YAML file into plain JSON, remembering the line of every value."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedBase
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean

from oncebox._limits import UNSTORABLE
from oncebox.errors import CatalogError
from oncebox_core.catalog.problems import Place, Problem

MAX_FILE_KIB = 1024
MAX_VALUES = 200_000
MAX_DEPTH = 64
_QUOTE_IT = 'Put a value that starts with {{ or holds ": " in quotes, as in "{{ payload.id }}".'


class _Constructor(RoundTripConstructor):
    """Dates stay text, as they are in JSON."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


@dataclass
class Document:
    name: str
    content: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    # A value that a decorated function gives stands in that function's file.
    files: dict[Place, str] = field(default_factory=dict)

    def line(self, place: Place) -> int:
        return self.position(place)[1]

    def position(self, place: Place) -> tuple[str, int]:
        while place and place not in self.lines:
            place = place[:-1]
        return self.files.get(place, self.name), self.lines.get(place, 1)

    def describe(self, problem: Problem) -> str:
        where = ".".join(map(str, problem.place))
        parts = ["{}:{}".format(*self.position(problem.place)), where]
        return ": ".join([*filter(None, parts), problem.message])

    def plain(self, node: Any, place: Place) -> Any:
        if len(self.lines) > MAX_VALUES or len(place) > MAX_DEPTH:
            raise self._refusal(place[:2], "This is too large or too deep once aliases expand.")
        if isinstance(node, dict):
            if any(isinstance(key, CommentedBase) for key in node):
                raise self._refusal(place, _QUOTE_IT)
            return {
                self.plain(str(key), place): self._child(node, key, (*place, str(key)))
                for key in node
            }
        if isinstance(node, list):
            return [self._child(node, index, (*place, index)) for index in range(len(node))]
        if isinstance(node, bool | ScalarBoolean):
            return bool(node)
        if isinstance(node, str) and not UNSTORABLE.search(node):
            return str(node)
        if isinstance(node, int):
            return int(node)
        if isinstance(node, float) and math.isfinite(node):
            return float(node)
        if node is not None:
            raise self._refusal(place, "JSON cannot hold this value. Write it as plain text.")
        return None

    def _child(self, parent: Any, key: Any, place: Place) -> Any:
        # A key that came in by `<<` has no position here, so it takes its parent's.
        position = (parent.lc.data or {}).get(key)
        self.lines[place] = position[0] + 1 if position else self.line(place)
        return self.plain(parent[key], place)

    def _refusal(self, place: Place, message: str) -> CatalogError:
        return CatalogError(self.describe(Problem(place, message)))


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_FILE_KIB * 1024 + 1)
    except OSError as error:
        raise CatalogError(
            f"Cannot read {path}: {error.strerror}. `oncebox init` writes a starter catalog."
        ) from None
    if len(source) > MAX_FILE_KIB * 1024:
        raise CatalogError(f"{path} is larger than {MAX_FILE_KIB} KiB, the limit for a catalog.")
    yaml = YAML()
    yaml.Constructor = _Constructor
    try:
        tree = yaml.load(source)
    except MarkedYAMLError as error:
        raise CatalogError(_syntax_error(path, error)) from None
    except YAMLError:
        raise CatalogError(f"{path} is not plain UTF-8 text. Save it as UTF-8.") from None
    except (RecursionError, TypeError, ValueError):
        raise CatalogError(f"{path} is not YAML that JSON can hold. {_QUOTE_IT}") from None
    document = Document(str(path))
    document.content = document.plain(tree, ())
    return document


def _syntax_error(path: Path, error: MarkedYAMLError) -> str:
    # The parser quotes the values of a duplicate key, and one of them may be a credential.
    problem = str(error.problem).partition(" with value")[0]
    if "duplicate key" in problem:
        advice = "Keep one."
    elif "\\t" in problem:
        advice = "Indent with spaces, not tabs."
    elif "'`'" in problem:
        advice = "Remove the Markdown fence around it."
    elif "\xa0" in (error.problem_mark.buffer or ""):
        advice = "The file has no-break spaces, as text copied from a page does. Use plain ones."
    elif "another document" in problem:
        advice = "A catalog is one document; remove the ---."
    else:
        advice = f"Check the indentation. {_QUOTE_IT}"
    return f"{path}:{error.problem_mark.line + 1}: Not valid YAML: {problem}. {advice}"
