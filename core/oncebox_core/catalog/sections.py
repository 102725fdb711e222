"""The sections of a kind, and the form of each value."""

import re
import string
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import jsonschema_rs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)

from oncebox.errors import suggest
from oncebox.shared.jsontext import as_text
from oncebox.shared.schemas import PayloadSchema
from oncebox.states import ANSWERABLE, ENDED, State
from oncebox_core.catalog.document import Misplaced, Place, Problem
from oncebox_core.catalog.expressions import Expression, Template, compile_tree
from oncebox_core.times import Seconds, parse_duration

if TYPE_CHECKING:
    NotifiedState = str
else:
    NotifiedState = Literal[
        (*(state.value for state in State if state in ANSWERABLE), "ended", "approved")
    ]

_METHODS = ("POST", "PUT", "PATCH", "DELETE", "GET")
_TRANSPORT_HEADERS = "content-length|transfer-encoding|connection|upgrade|expect"


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(advice)
        return value

    return AfterValidator(check)


_NAME, _SQL_NAME = r"[A-Za-z][A-Za-z0-9_-]{0,63}", r'[^".{}]{1,63}'
_NAME_ADVICE = "a letter, then up to 63 letters, digits, _ or -."
_SQL_ADVICE = "Write the name as it is stored, with no quotes and no template."
_MODULE_ADVICE = "Write a module's name as `import` takes it, such as app.tools, and not its path."
_HOST = r"((\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(:[0-9]{1,5})?"
KindName = Annotated[
    str,
    _matching(
        r"(?!oncebox_).*",
        "Names that start with oncebox_ are kept for its own tools. Choose another.",
    ),
    _matching(_NAME, f"A kind's name is also a tool's name: {_NAME_ADVICE}"),
]
HeaderName = Annotated[
    str,
    _matching(f"(?is)(?!({_TRANSPORT_HEADERS})$).*", "The transport sets this header. Remove it."),
    _matching(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", "A header's name has letters, digits and hyphens."),
]
TableName = Annotated[
    str,
    _matching(
        r"(?!oncebox\.).*", "An effect cannot write to the outbox's own tables. Name one of yours."
    ),
    _matching(rf"({_SQL_NAME}\.)?{_SQL_NAME}", _SQL_ADVICE),
]
SqlName = Annotated[str, _matching(_SQL_NAME, _SQL_ADVICE)]
ServerName = Annotated[str, _matching(_NAME, f"A server's name is {_NAME_ADVICE}")]
PythonTarget = Annotated[str, _matching(r"\w+(\.\w+)*:\w+(\.\w+)*", "Write module:function.")]
FunctionTarget = Annotated[
    str, _matching(r"[^:]+:[^:]+", "List the function's module under `include` instead.")
]
ModuleName = Annotated[str, _matching(r"\w+(\.\w+)*(?<!\.py)", _MODULE_ADVICE)]
FactName = Annotated[
    str, _matching(r"(?a)[A-Za-z_]\w*", "Use letters, digits and _, so that CEL can name it.")
]
VariableName = Annotated[
    str, _matching(r"(?a)[A-Za-z_]\w*|file:[^{}]+", "Write the name alone, as SHOP for ${SHOP}.")
]
EnvironmentName = Annotated[
    str, _matching(r"[^=\s]+", "Write the variable's name alone, as in `PATH: ${PATH}`.")
]
HostPattern = Annotated[
    str,
    AfterValidator(lambda host: host.lower()),
    _matching(
        _HOST, "Write a host alone, as api.example.com or *.example.com, perhaps with :PORT."
    ),
]
WebhookName = Annotated[
    str,
    _matching(
        r"[A-Za-z0-9_-]{1,64}",
        "A webhook's name is part of its address: up to 64 letters, digits, _ or -.",
    ),
]


def http_method(value: str) -> str:
    if value.upper() not in _METHODS:
        raise ValueError(f"Unknown method. {suggest(value, _METHODS)}")
    return value.upper()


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


def walk(value: Any) -> Iterator[tuple[Place, Template | Expression]]:
    return ((at, leaf) for at, leaf in leaves(value) if isinstance(leaf, Template | Expression))


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Every value that is no section, mapping or list."""
    if isinstance(value, Section):
        for name, field in type(value).model_fields.items():
            yield from leaves(getattr(value, name), (*place, field.alias or name))
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*place, step))
    else:
        yield place, value


def _rate(text: object) -> tuple[int, float]:
    """Returns the number of calls, and the seconds in which they may be made."""
    found = re.fullmatch(r"([1-9]\d{0,8}) */ *(\d*)(s|m|h|d)", str(text))
    if found is None:
        raise ValueError("Write calls per period, such as 100/s, 600/m or 50/10s.")
    return int(found[1]), parse_duration(f"{found[2] or 1}{found[3]}")


class Limit(Section):
    rate: Annotated[tuple[int, float], PlainValidator(_rate)] | None = None
    concurrency: int | None = Field(None, ge=1)
    per: Literal["tenant"] | None = None


class SharedLimit(Limit):
    """A limit as `apply` stores it with each kind that names it."""

    kinds: list[str]


class Breaker(Section):
    name: str | None = None
    after: int | None = Field(None, ge=1)
    pause: Seconds = 1.0
    max_pause: Seconds = 30.0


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
    table: TableName
    key_column: SqlName
    columns: dict[SqlName, Tree] = {}
    where: str | None = None


ToolName = Annotated[str, Field(min_length=1, max_length=255)]


class McpServer(Section):
    url: Text | None = None
    headers: dict[HeaderName, Text] = {}
    oauth2: OAuth2 | None = None
    tls: Tls | None = None
    proxy: Text | None = None
    command: list[Text] | None = Field(None, min_length=1)
    env: dict[EnvironmentName, Text] = {}
    cwd: Text | None = None
    reads: list[ToolName] = []
    errors: Literal["unknown", "refused"] = "unknown"
    concurrency: int | None = Field(None, ge=1)
    timeout: Seconds = 60.0
    offer: Literal["named", "all"] = "named"
    observe: bool = False
    policy: "list[Rule] | None" = None
    connection: str | None = None

    @cached_property
    def roots(self) -> set[str]:
        """The variables that its templates read, which can be `tenant` and `connection`."""
        templates = (
            found for at, found in walk(self) if isinstance(found, Template) and at[0] != "policy"
        )
        return {root for each in templates for one in each.expressions for root in one.roots}

    @cached_property
    def endpoint(self) -> Endpoint | None:
        if self.url is None:
            return None
        return Endpoint.model_construct(
            url=self.url, headers=self.headers, oauth2=self.oauth2, tls=self.tls, proxy=self.proxy
        )


class StoredServer(McpServer):
    """A server as `apply` stores it for gateways. `tools` has the tool that each of its kinds calls.

    `kind` has the keys that it gives to the kinds of its gateway, and `entries` those that the catalog names.
    """

    tools: dict[str, str] = {}
    kind: dict[str, Any] = {}
    entries: list[str] = []


class Tool(Section):
    """The tool of an MCP server that a gateway runs under a kind."""

    server: str
    name: str
    annotations: dict[str, Any]


class McpCall(Section):
    server: ServerName
    tool: ToolName
    arguments: Tree = None


class Mcp(McpCall):
    replies: list[ReplyRule] = []


Label = Annotated[str, Field(min_length=1, max_length=100)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_endpoint(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class Source(Section):
    """A question to a system of record."""

    sql: str | None = None
    database: Text | None = None
    many: bool = False
    http: Annotated[Endpoint, BeforeValidator(_as_endpoint)] | None = None
    mcp: McpCall | None = None
    python: PythonTarget | None = None
    params: dict[str, Tree] | None = None
    timeout: Seconds = 5.0


class Fact(Source):
    """With `stable`, no effect changes its answer, so those that read it need not take turns."""

    stable: bool = False

    @cached_property
    def has_parameters(self) -> bool:
        return any(isinstance(found, Template) and found.expressions for _, found in walk(self))


class Lookup(Source):
    found: Condition | None = None
    failed: Condition | None = None
    complete: Condition | None = None
    result: Tree = None
    absent_after: Seconds | None = None


class Connection(Source):
    """Where a tenant's own account and credentials are read from."""

    secret: list[str] = Field(default_factory=list)
    plain: list[str] = Field(default_factory=list)
    hosts: list[HostPattern] = Field(default_factory=list)
    result: Tree = None
    valid_for: Seconds = 30.0


class Undo(Section):
    kind: KindName
    payload: Tree


class Check(Section):
    that: Condition
    otherwise: Text = Field(alias="else")


class Asking(Section):
    kind: KindName
    payload: Tree


class Rule(Section):
    name: Label
    when: Condition | None = None
    then: Literal["allow", "review", "deny"]
    reason: str | None = None
    approvals: int = Field(1, ge=1, le=10)
    approvers: list[str] = Field(default_factory=list)
    approvers_from: Condition | None = None
    ask: Asking | None = None
    delegates: list[str] = Field(default_factory=list)


def _limit(value: object) -> float | Expression:
    if isinstance(value, str):
        return expression(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
        raise ValueError("This must be a number of 0 or more, or an expression that gives one.")
    return float(value)


class Budget(Section):
    name: Label
    limit: Annotated[float | Expression, PlainValidator(_limit)]
    period: Seconds
    amount: Condition | None = None
    per: Condition | None = None


class Notification(Section):
    on: Annotated[list[NotifiedState], BeforeValidator(_as_list)]
    kind: KindName
    payload: Tree = None

    @property
    def states(self) -> set[str]:
        """An effect is `approved` when it has its approvals, and has passed the gate with them."""
        meant = {"ended": ENDED, "approved": {State.READY}}
        return {str(state) for each in self.on for state in meant.get(each, [each])}


class Similar(Section):
    same: list[str] = Field(min_length=1)
    within: Seconds
    then: Literal["review", "deny"] = "review"


DEFAULT_DEADLINE_SECONDS = 3 * 86400.0


SigningSecrets = Annotated[list[Text], BeforeValidator(_as_list)]


class Acceptance(Section):
    reference: Text | None = None
    deadline: Seconds = DEFAULT_DEADLINE_SECONDS


class Hmac(Section):
    """A header holds an HMAC of the body, in hex or base64, perhaps after `sha256=` or the like."""

    secret: SigningSecrets = Field(min_length=1)
    header: HeaderName
    algorithm: Literal["sha1", "sha256", "sha512"] = "sha256"


class Verification(Section):
    """While a secret is being rotated, both are listed."""

    standard_webhooks: SigningSecrets = []
    stripe: SigningSecrets = []
    hmac: Hmac | None = None

    @property
    def secrets(self) -> list[Template]:
        return self.standard_webhooks + self.stripe + (self.hmac.secret if self.hmac else [])


class WebhookRule(Section):
    when: Condition | None = None
    kind: KindName
    reference: Text | None = None
    provider_key: Text | None = None
    tenant: Text | None = None
    then: Literal["done", "failed"]
    result: Tree = None
    reason: Text | None = None
    occurred_at: Text | None = None


class Webhook(Section):
    verify: Verification
    connection: str | None = None
    rules: list[WebhookRule] = Field(min_length=1)

    @property
    def is_tenants_own(self) -> bool:
        """Whether each tenant has a secret of its own, and so an address of its own."""
        return any(secret.expressions for secret in self.verify.secrets)


class StoredWebhook(Webhook):
    """A webhook with what it takes from the rest of its catalog."""

    connections: dict[str, Connection] = {}


_WAYS = re.compile("(?:(?:token|user|link|delegate):)*")
# Only ASCII is folded, since some letters of other scripts have an ASCII letter as their lower case.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def bare_name(actor: str) -> str:
    """The actor's name without its prefix, such as `token:` or `link:`."""
    return _WAYS.sub("", actor, count=1)


def person(actor: str) -> str:
    return folded(bare_name(actor))


def folded(name: str) -> str:
    return name.translate(_LOWER)
