"""The keys of a catalog, and the form of each value."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
    model_validator,
)

from oncebox.errors import suggest
from oncebox.shared.jsontext import dumps
from oncebox.states import ENDED
from oncebox_core.catalog import sections
from oncebox_core.catalog.document import Place
from oncebox_core.catalog.expressions import Expression, Template
from oncebox_core.catalog.sections import Breaker, Fact, Section, Source, walk
from oncebox_core.times import Seconds

SENDERS = ("http", "smtp", "sql", "mcp", "python", "function")
MOST_EFFECTS = 1000
# An effect that may have been sent must render the same bytes again, so a stored kind keeps the language
# that it was applied in. Language 1, of 0.2.0, computes in doubles, fills in no defaults, and escapes less.
LANGUAGE = 2


class Keyed(Section):
    """The provider recognises a repeat by its key."""

    remembered_for: Seconds
    key_header: sections.HeaderName | None = None
    key_field: str | None = None
    key_value: sections.Text | None = None


def _repeat(value: object) -> Keyed | str:
    if isinstance(value, dict):
        return Keyed.model_validate(value)
    if value not in ("upsert", "at_most_once"):
        raise ValueError(
            "Write upsert, at_most_once or {key_header: NAME, remembered_for: 24h}. "
            + suggest(str(value), ("upsert", "at_most_once"))
        )
    return str(value)


def _breaker(value: object) -> Breaker | None:
    if isinstance(value, bool):
        return Breaker.model_construct() if value else None
    return Breaker.model_validate(value)


def _expressions(section: object) -> Iterator[Expression]:
    for _, found in walk(section):
        yield from found.expressions if isinstance(found, Template) else [found]


def is_in_place(definition: dict[str, Any]) -> bool:
    """A kind with no sender is run by its own callers, through their guards."""
    return not definition.keys() & SENDERS


class Retry(Section):
    first: Seconds = 1.0
    max: Seconds = 600.0
    give_up_after: Seconds = 3 * 86400.0


class Kind(Section):
    description: str | None = None
    payload: sections.Schema = Field(alias="schema")
    bound: list[str] = []
    may_differ: list[str] = []
    one_per: list[str] = []
    several: int | None = Field(None, ge=1, le=MOST_EFFECTS)
    each_call: bool | None = None
    observe: bool = False
    may_correct: bool = False
    similar: sections.Similar | None = None
    per_tenant: bool = False
    connection: str | None = None
    fill_defaults: bool | None = None
    repeat: Annotated[Keyed | Literal["upsert", "at_most_once"], PlainValidator(_repeat)]
    http: sections.Http | None = None
    smtp: sections.Smtp | None = None
    sql: sections.Sql | None = None
    mcp: sections.Mcp | None = None
    python: sections.PythonTarget | None = None
    function: sections.FunctionTarget | None = None
    replies: list[sections.ReplyRule] = []
    result: sections.Tree = None
    accepted: sections.Acceptance | None = None
    timeout: Seconds = 30.0
    retry: Retry = Retry.model_construct()
    given_slots: int | None = Field(None, alias="slots", ge=1, le=10_000)
    facts: dict[sections.FactName, Fact] = {}
    facts_valid_for: Seconds = 300.0
    checks: list[sections.Check] = []
    policy: list[sections.Rule] | None = None
    budgets: list[sections.Budget] = []
    notify: list[sections.Notification] = []
    preset: str | None = None
    after: list[sections.KindName] = []
    subject: sections.Text | None = None
    expires_after: Seconds = 30 * 86400.0
    keep_for: Seconds | None = None
    lookup: sections.Lookup | None = None
    undo: sections.Undo | None = None
    limits: list[str] = []
    given_breaker: Annotated[Breaker | None, PlainValidator(_breaker)] = Field(
        Breaker.model_construct(), alias="breaker"
    )
    _request_source: Any = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_request_source(cls, given: Any, parse: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(given, dict) and is_in_place(given):
            given = {"schema": {"type": "object"}, "repeat": "at_most_once"} | given
        kind = parse(given)
        written = {name: given[name] for name in SENDERS if given.get(name)}
        for name in written.keys() & {"http", "mcp"}:
            written[name] = {k: v for k, v in written[name].items() if k != "replies"}
        if kind.mcp and (server := given.get("mcp_servers", {}).get(kind.mcp.server)):
            written["mcp"]["at"] = [server.get(key) for key in ("url", "command", "env", "cwd")]
        kind._request_source = written  # noqa: SLF001
        return kind

    @property
    def request_source(self) -> Any:
        """The sender's section as written, without the keys that do not affect the request."""
        return self._request_source

    @property
    def renders_as_0_2(self) -> bool:
        return False

    @cached_property
    def fills_defaults(self) -> bool:
        is_wanted = not self.renders_as_0_2 if self.fill_defaults is None else self.fill_defaults
        return is_wanted and '"default":' in dumps(self.payload.document)

    def filled_in(self, payload: Any) -> Any:
        """A default of null is sent only if asked for, since it would clear a field that was left alone."""
        if not self.fills_defaults:
            return payload
        return self.payload.shape.with_defaults(payload, nulls=bool(self.fill_defaults))

    @cached_property
    def account_references(self) -> list[str]:
        """The `${...}` that say where its requests go, and as whom."""
        uses = (found for at, found in walk(self.sender) if at[0] not in ("sign", "tls", "proxy"))
        return sorted(
            {r.name for each in uses if isinstance(each, Template) for r in each.references}
        )

    @cached_property
    def sender(self) -> Section | None:
        return self.http or self.smtp or self.sql or self.mcp

    @cached_property
    def in_place(self) -> bool:
        return not (self.sender or self.python or self.function)

    @cached_property
    def mcp_calls(self) -> dict[Place, sections.McpCall]:
        """The MCP calls of the kind's sender, facts and lookup, by their place in the catalog."""
        parts: dict[Place, Kind | Source | None] = {(): self, ("lookup",): self.lookup}
        parts |= {("facts", name): source for name, source in self.facts.items()}
        return {(*at, "mcp"): each.mcp for at, each in parts.items() if each and each.mcp}

    @cached_property
    def linked_kinds(self) -> dict[Place, str]:
        """The kinds that it comes after or sets off, by where each is named."""
        links: dict[Place, str] = {("after", at): name for at, name in enumerate(self.after)}
        links |= {("notify", at, "kind"): each.kind for at, each in enumerate(self.notify)}
        links |= {("policy", at, "ask", "kind"): each.kind for at, each in self.askings.items()}
        return links | ({("undo", "kind"): self.undo.kind} if self.undo else {})

    @cached_property
    def follow_up_kinds(self) -> set[str]:
        return {name for place, name in self.linked_kinds.items() if place[0] != "after"}

    @cached_property
    def facts_in_turn(self) -> dict[str, Fact]:
        """The facts that checks or rules read and that effects may change. Effects take turns on these."""
        conditions = [check.that for check in self.checks] + [
            rule.when for rule in self.policy or []
        ]
        read = {path[:1] for each in conditions if each for path in each.fact_paths}
        return {
            name: fact
            for name, fact in self.facts.items()
            if not fact.stable and read & {(), (name,)}
        }

    def fields_read_of(self, source: Source) -> frozenset[str]:
        """The top-level fields of a fact's answer that the kind's expressions name."""
        names = {name for name, fact in self.facts.items() if fact is source}
        paths = (path for each in _expressions(self) for path in each.fact_paths)
        return frozenset(path[1] for path in paths if path[1:] and path[0] in names)

    @property
    def ordered_by(self) -> list[str] | None:
        """For an `upsert`, the fields that say which record it writes."""
        if self.repeat != "upsert":
            return None
        paths = (each.path or [] for each in (self.http.url.expressions if self.http else ()))
        return self.bound or [p[1] for p in paths if p[:1] == ["payload"] and p[1:]] or self.one_per

    @cached_property
    def askings(self) -> dict[int, sections.Asking]:
        """Each rule's `ask`, by the rule's place."""
        return {at: rule.ask for at, rule in enumerate(self.policy or []) if rule.ask}

    @cached_property
    def references(self) -> frozenset[str]:
        """The name of each `${...}` that it reads."""
        templates = (found for _, found in walk(self) if isinstance(found, Template))
        return frozenset(reference.name for each in templates for reference in each.references)

    @cached_property
    def connection_expressions(self) -> list[Expression]:
        return [each for each in _expressions(self) if "connection" in each.roots]

    @cached_property
    def runs_python(self) -> bool:
        parts = (self, self.lookup, *self.facts.values())
        return bool(self.function) or any(each.python for each in parts if each)

    @cached_property
    def is_gated(self) -> bool:
        """Whether it has more to pass than its schema."""
        minds_others = self.after or self.subject or self.similar or self.budgets
        return bool(minds_others or self.facts or self.checks or self.policy is not None)

    @property
    def has_gate_step(self) -> bool:
        """Whether it passes the gate before its claim. No dispatcher claims a kind that runs in place."""
        return self.is_gated or self.in_place

    @cached_property
    def breaker(self) -> Breaker | None:
        """Each failure of an at_most_once kind leaves an effect in doubt, so one is enough."""
        if self.given_breaker is None or self.sql or self.in_place:
            return None
        after = self.given_breaker.after or (1 if self.at_most_once else 20)
        return self.given_breaker.model_copy(update={"after": after})

    def breaker_name(self, own_name: str) -> str | None:
        return (self.breaker.name or own_name) if self.breaker else None

    @cached_property
    def keyed(self) -> Keyed | None:
        return self.repeat if isinstance(self.repeat, Keyed) else None

    @cached_property
    def at_most_once(self) -> bool:
        return self.repeat == "at_most_once"

    @cached_property
    def can_happen_twice(self) -> bool:
        """A second upsert changes nothing, and a `sql` row goes back in time with the outbox."""
        return self.repeat != "upsert" and not self.sql

    @cached_property
    def replays_alike(self) -> bool:
        """Whether an effect that a program records again leads to the same request under the same key."""
        rules = self.policy or []
        may_be_reviewed = (
            (self.policy is not None and all(rule.when for rule in rules))
            or any(rule.then == "review" for rule in rules)
            or self.budgets
            or self.similar
        )
        has_several = (self.several or 1) > 1
        return not (
            self.at_most_once or self.in_place or may_be_reviewed or self.may_correct or has_several
        )

    @cached_property
    def uses_its_key(self) -> bool:
        """Whether the key says which order or row is meant, so that another key would mean another.

        It is the same if the provider's key is made without it, since further effects would share that.
        """

        def reads_key(section: object) -> bool:
            return any("key" in each.roots for each in _expressions(section))

        own_key = self.keyed and self.keyed.key_value
        is_shared = bool(own_key and not reads_key(own_key))
        return bool(self.sql) or is_shared or reads_key([self.sender, self.facts])

    @cached_property
    def slots(self) -> int:
        """Each `sql` call takes a database connection, so those get few by default.

        One tenant can take only half of the slots, so a kind with tenants gets twice as many.
        """
        usual = (10 if self.at_most_once else 100) * (2 if self.per_tenant else 1)
        return self.given_slots or (10 if self.sql else usual)


class StoredKind(Kind):
    """A kind as `apply` stores it, with what it takes from the top of its catalog."""

    language: int = Field(1, le=LANGUAGE)
    namespace: str = ""
    plain: list[str] = []
    shared_limits: dict[str, sections.SharedLimit] = {}
    mcp_servers: dict[str, sections.McpServer] = {}
    connections: dict[str, sections.Connection] = {}
    has_dependants: bool = False
    # These are the kinds in `after` that may have further effects, and those that have `may_correct`.
    after_several: list[str] = []
    after_may_correct: list[str] = []
    # These keys came from a guard. With a `fault` in its rules, they are left out, and its effects held.
    declared: list[str] = []
    fault: str | None = None
    # This is set for a gateway's kind, and `server` too if dispatchers can reach that.
    tool: sections.Tool | None = None
    server: sections.McpServer | None = None

    @cached_property
    def is_gated(self) -> bool:
        return super().is_gated or self.fault is not None

    @property
    def is_dispatched(self) -> bool:
        """Of a gateway's kind, dispatchers send only what a person has approved."""
        return not self.in_place or self.server is not None

    def faults_in(self, payload: Any) -> dict[str, str]:
        """A guarded tool checks its own arguments, and may take more than its schema says."""
        return {} if "schema" in self.declared else self.payload.faults(payload)

    @cached_property
    def runs_python(self) -> bool:
        return super().runs_python or any(each.python for each in self.connections.values())

    @property
    def renders_as_0_2(self) -> bool:
        return self.language == 1

    @cached_property
    def most_effects(self) -> int:
        """How many standing effects a model's calls may make for one event."""
        stays_at_one = self.uses_its_key or self.after or self.has_dependants
        return self.several or (1 if stays_at_one and not self.each_call else MOST_EFFECTS)

    @cached_property
    def means_each_call(self) -> bool:
        is_meant = self.repeat == "upsert" if self.each_call is None else self.each_call
        return is_meant and self.most_effects > 1

    @cached_property
    def needs_peers_to_know(self) -> bool:
        """Whether a send that a failover lost could be repeated, unless a dispatcher reports its claim."""
        return self.can_happen_twice and not (self.replays_alike and self.most_effects == 1)

    @cached_property
    def is_ordered(self) -> bool:
        """Whether another effect may be waiting for one of these to end."""
        return self.subject is not None or self.has_dependants

    @cached_property
    def followed_on(self) -> list[str]:
        states: set[str] = {state for notification in self.notify for state in notification.states}
        return sorted(states | ENDED if self.is_ordered else states)


class Outline(Section):
    """The top of a catalog. Kinds are read one by one, so that each reports its own problems."""

    namespace: str = ""
    plain: list[sections.VariableName] = []
    fill_defaults: bool | None = None
    limits: dict[str, sections.Limit] = {}
    mcp_servers: dict[sections.ServerName, sections.McpServer] = {}
    connections: dict[str, sections.Connection] = {}
    webhooks: dict[sections.WebhookName, sections.Webhook] = {}
    include: list[sections.ModuleName] = []
    kinds: dict[sections.KindName, Any]
