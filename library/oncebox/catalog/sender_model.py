"""The keys that say how an effect is sent."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from oncebox.catalog.sections import (
    Condition,
    HeaderName,
    Section,
    SqlName,
    Text,
    Tree,
)
from oncebox.catalog.values import (
    http_method,
    table_name,
)


class ReplyRule(Section):
    when: Condition
    then: Literal["done", "retry", "failed", "unknown"]


class Endpoint(Section):
    url: Text
    headers: dict[HeaderName, Text] = {}
    query: Tree = None


class Http(Endpoint):
    method: Annotated[str, AfterValidator(http_method)] = "POST"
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
