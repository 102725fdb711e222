"""The keys that say how an effect is sent."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from oncebox_core.catalog.model.names import http_method, table_name
from oncebox_core.catalog.model.sections import Condition, HeaderName, Section, SqlName, Text, Tree


class ReplyRule(Section):
    when: Condition
    then: Literal["done", "accepted", "retry", "failed", "unknown", "in_doubt"]


class Basic(Section):
    username: Text
    password: Text


class OAuth2(Section):
    token_url: Text
    client_id: Text
    client_secret: Text
    refresh_token: Text | None = None
    scope: str | None = None
    audience: Text | None = None
    params: dict[str, Text] = {}
    auth_method: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"


class Tls(Section):
    """Paths of PEM files."""

    ca: Text | None = None
    cert: Text | None = None
    key: Text | None = None


class Endpoint(Section):
    url: Text
    headers: dict[HeaderName, Text] = {}
    query: Tree = None
    basic: Basic | None = None
    oauth2: OAuth2 | None = None
    tls: Tls | None = None
    proxy: Text | None = None


class Http(Endpoint):
    method: Annotated[str, AfterValidator(http_method)] = "POST"
    json_body: Tree = Field(None, alias="json")
    form: Tree = None
    lists: Literal["indexed", "repeated"] = "indexed"
    sign: list[Text] = []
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
    ehlo: Text | None = None
    oauth2: OAuth2 | None = None
    tls: Tls | None = None
    headers: dict[HeaderName, Text] = {}


class Sql(Section):
    table: Annotated[str, AfterValidator(table_name)]
    key_column: SqlName
    columns: dict[SqlName, Tree] = {}
    where: str | None = None
