"""Read a catalog file, and say where in it a problem lies."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedBase
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean

from oncebox.errors import CatalogError
from oncebox.shared.limits import UNSTORABLE

Place = tuple[str | int, ...]


class Problem(Struct, frozen=True):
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
        return cls(under(problems_of(error), step))


def under(problems: Iterable[Problem], *outer: str | int) -> list[Problem]:
    return [problem.under(*outer) for problem in problems]


def problems_of(error: ValueError) -> list[Problem]:
    return error.problems if isinstance(error, Misplaced) else [Problem((), str(error))]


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
        self.lines[place] = position[0] + 1 if position else self.position(place)[1]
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


# Turn the schemas that pydantic and OpenAPI write into plain JSON Schema. This happens before a kind is
# stored, so that every reader, of any release, sees one dialect.
ONE_SCHEMA = """additionalItems additionalProperties contains contentSchema else if items not
    propertyNames then unevaluatedItems unevaluatedProperties""".split()  # noqa: SIM905
SCHEMA_LIST = ["allOf", "anyOf", "oneOf", "prefixItems"]
SCHEMA_MAP = ["$defs", "definitions", "dependentSchemas", "patternProperties", "properties"]
_ONLY_FOR_PEOPLE = ("xml", "externalDocs")
_FORMAT_ALIASES = {"url": "uri", "uriref": "uri-reference", "time-delta": "duration"}
# These say how a program holds a value, and no validator enforces them.
_UNENFORCED_FORMAT = re.compile(
    r"u?int(eger|8|16|32|64|128)?|float|double|number|decimal(128)?|currency|byte|binary|base64(url)?"
    r"|password|(file-|directory-)?path|name-email|multi-host-uri|json-string|color|phone|e164"
    r"|ipv(4|6|any)(address|interface|network)|zoneinfo|fraction|unix-time|timestamp|html|commonmark"
    r"|media-range|char|google-.+|cuid2?|ulid|nanoid|jwt|emoji|cidr(v[46])?"
)
_COMPONENTS = "#/components/schemas/"


def standard_schema(schema: Any) -> Any:
    """A schema that is standard already comes back equal, with its keys in the same order."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: _inner(key, value) for key, value in _with_definitions(schema).items()}
    for key in _ONLY_FOR_PEOPLE:
        schema.pop(key, None)
    if isinstance(name := schema.get("format"), str):
        schema["format"] = (
            "uuid" if re.fullmatch(r"uuid\d", name) else _FORMAT_ALIASES.get(name, name)
        )
        if _UNENFORCED_FORMAT.fullmatch(name):
            del schema["format"]
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if isinstance(schema.get("nullable"), bool) and schema.pop("nullable"):
        return _or_null(schema)
    return schema


def _inner(key: str, value: Any) -> Any:
    if key in SCHEMA_MAP and isinstance(value, dict):
        return {name: standard_schema(each) for name, each in value.items()}
    if key in ONE_SCHEMA or key in SCHEMA_LIST:
        return (
            list(map(standard_schema, value)) if isinstance(value, list) else standard_schema(value)
        )
    if key == "$ref" and isinstance(value, str):
        return value.replace(_COMPONENTS, "#/$defs/")
    return value


def _with_definitions(schema: dict[str, Any]) -> dict[str, Any]:
    match schema:
        case {"components": {"schemas": dict(shared)}, **rest}:
            return rest | {"$defs": shared}
    return schema


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema.get("type"), str) or schema.keys() & {"$ref", "const", *SCHEMA_LIST}:
        outside: dict[str, Any] = {
            key: schema.pop(key) for key in ("description", "default") if key in schema
        }
        return {"anyOf": [schema, {"type": "null"}], **outside}
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema | {"type": [schema["type"], "null"]}


def subschemas(schema: Any, place: Place = ()) -> Iterator[tuple[Place, dict[str, Any]]]:
    """The schema itself, and every one within it."""
    if not isinstance(schema, dict):
        return
    yield place, schema
    for key, value in schema.items():
        if key in SCHEMA_MAP or (isinstance(value, list) and key in (*SCHEMA_LIST, "items")):
            for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from subschemas(inner, (*place, key, step))
        elif key in ONE_SCHEMA:
            yield from subschemas(value, (*place, key))
