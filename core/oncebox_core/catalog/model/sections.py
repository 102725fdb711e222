"""The forms that a catalog's values take."""

from typing import Annotated, Any

import jsonschema_rs
from pydantic import AfterValidator, BaseModel, ConfigDict, PlainValidator, model_validator

from oncebox._jsontext import as_text
from oncebox._payload_schema import PayloadSchema
from oncebox.errors import suggest
from oncebox_core.catalog.expressions.language import Expression
from oncebox_core.catalog.expressions.templates import Template, compile_tree
from oncebox_core.catalog.model.names import header_name, kind_name, sql_name
from oncebox_core.catalog.problems import Misplaced, Problem


def _template(value: object) -> Template:
    if value is None or isinstance(value, dict | list):
        raise ValueError("This must be text.")
    return Template(as_text(value))


def expression(value: object) -> Expression:
    if not isinstance(value, str | bool):
        raise ValueError("This must be a CEL expression.")
    if isinstance(value, str) and value.lstrip().startswith("{{"):
        raise ValueError("This is an expression already. Leave out the {{ }}.")
    return Expression(as_text(value))


def _schema(value: object) -> PayloadSchema:
    if not isinstance(value, dict) or value.get("type", "object") != "object":
        given = f", not {value['type']!a}" if isinstance(value, dict) else ""
        raise ValueError(f"A payload is a JSON object, so write a schema of type: object{given}.")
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
Condition = Annotated[Expression, PlainValidator(expression)]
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
