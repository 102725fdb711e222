"""The keys of a catalog, and the form of each value."""

from functools import cached_property
from typing import Annotated, Any, Literal

import jsonschema_rs
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, model_validator

from oncebox.catalog.expressions import Expression
from oncebox.catalog.problems import Misplaced, Problem
from oncebox.catalog.schema import PayloadSchema
from oncebox.catalog.templates import Template, as_text, compile_tree
from oncebox.catalog.values import (
    header_name,
    http_method,
    kind_name,
    python_target,
    sql_name,
    table_name,
)
from oncebox.durations import Seconds
from oncebox.errors import suggest

SENDERS = ("http", "smtp", "sql", "python")


def _template(value: object) -> Template:
    if value is None or isinstance(value, dict | list):
        raise ValueError("This must be text.")
    return Template(as_text(value))


def _expression(value: object) -> Expression:
    if not isinstance(value, str | bool):
        raise ValueError("This must be a CEL expression.")
    if isinstance(value, str) and value.lstrip().startswith("{{"):
        raise ValueError("This is an expression already. Leave out the {{ }}.")
    return Expression(as_text(value))


def _schema(value: object) -> PayloadSchema:
    if not isinstance(value, dict) or value.get("type", "object") != "object":
        raise ValueError("A payload is a JSON object, so this must be a schema of type: object.")
    try:
        return PayloadSchema(value)
    except jsonschema_rs.ValidationError as error:
        place, message = tuple(error.instance_path), f"{error.message}."
        if place[-1:] == ("type",):
            names = ("string", "number", "integer", "boolean", "object", "array", "null")
            message = f"{error.instance} is not a type. {suggest(str(error.instance), names)}"
        raise Misplaced([Problem(place, message)]) from None


Text = Annotated[Template, PlainValidator(_template)]
Tree = Annotated[Any, PlainValidator(compile_tree)]
Condition = Annotated[Expression, PlainValidator(_expression)]
Schema = Annotated[PayloadSchema, PlainValidator(_schema)]
HeaderName = Annotated[str, AfterValidator(header_name)]
SqlName = Annotated[str, AfterValidator(sql_name)]
KindName = Annotated[str, AfterValidator(kind_name)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        valid = [field.alias or name for name, field in cls.model_fields.items()]
        if not isinstance(given, dict):
            raise ValueError(f"This must be a mapping, with keys among: {', '.join(valid)}.")
        if unknown := [key for key in given if key not in valid]:
            raise Misplaced(
                Problem((key,), f"Unknown key. {suggest(key, valid)}") for key in unknown
            )
        return given


class Keyed(Section):
    """The provider recognises a repeat by its key."""

    remembered_for: Seconds
    key_header: HeaderName | None = None
    key_field: str | None = None
    key_value: Text | None = None


def _repeat(value: object) -> Keyed | str:
    if isinstance(value, dict):
        return Keyed.model_validate(value)
    if value not in ("upsert", "at_most_once"):
        raise ValueError(
            "Write upsert, at_most_once or {key_header: NAME, remembered_for: 24h}. "
            + suggest(str(value), ("upsert", "at_most_once"))
        )
    return str(value)


class Retry(Section):
    first: Seconds = 1.0
    max: Seconds = 600.0
    give_up_after: Seconds = 3 * 86400.0


class ReplyRule(Section):
    when: Condition
    then: Literal["done", "retry", "failed", "unknown"]


class Http(Section):
    url: Text
    method: Annotated[str, AfterValidator(http_method)] = "POST"
    headers: dict[HeaderName, Text] = {}
    query: Tree = None
    json_body: Tree = Field(None, alias="json")
    form: Tree = None
    replies: list[ReplyRule] = []


class Smtp(Section):
    url: Text
    sender: Text = Field(alias="from")
    to: Tree
    cc: Tree = None
    bcc: Tree = None
    reply_to: Tree = None
    subject: Text
    text: Text | None = None
    html: Text | None = None
    headers: dict[HeaderName, Text] = {}


class Sql(Section):
    table: Annotated[str, AfterValidator(table_name)]
    key_column: SqlName
    columns: dict[SqlName, Tree] = {}


class Kind(Section):
    description: str | None = None
    payload: Schema = Field(alias="schema")
    bound: list[str] = []
    may_differ: list[str] = []
    one_per: list[str] = []
    repeat: Annotated[Keyed | Literal["upsert", "at_most_once"], PlainValidator(_repeat)]
    http: Http | None = None
    smtp: Smtp | None = None
    sql: Sql | None = None
    python: Annotated[str, AfterValidator(python_target)] | None = None
    result: Tree = None
    timeout: Seconds = 30.0
    retry: Retry = Retry.model_construct()
    given_slots: int | None = Field(None, alias="slots", ge=1, le=10_000)

    @cached_property
    def keyed(self) -> Keyed | None:
        return self.repeat if isinstance(self.repeat, Keyed) else None

    @cached_property
    def at_most_once(self) -> bool:
        return self.repeat == "at_most_once"

    @cached_property
    def slots(self) -> int:
        """Each `sql` call takes a database connection, so those get few by default."""
        return self.given_slots or (10 if self.at_most_once or self.sql else 100)


class StoredKind(Kind):
    """A kind as `apply` stores it, with what it takes from the top of its catalog."""

    namespace: str = ""


class Outline(Section):
    """The top of a catalog. Kinds are read one by one, so that each reports its own problems."""

    namespace: str = ""
    kinds: dict[KindName, Any]

    def definitions(self) -> dict[str, dict[str, Any]]:
        shared = {"namespace": self.namespace} if self.namespace else {}
        return {name: definition | shared for name, definition in self.kinds.items()}
