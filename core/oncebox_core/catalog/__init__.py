"""The catalog: which kinds of effect exist, and how each is checked and sent."""

from oncebox_core.catalog.cel import ExpressionError, MaskedValue, UnfitValue
from oncebox_core.catalog.check import SQL_PARAMETER, is_keyword
from oncebox_core.catalog.document import standard_schema, subschemas
from oncebox_core.catalog.expressions import (
    Expression,
    Scope,
    Template,
    mask_advice,
    render,
    replaced,
)
from oncebox_core.catalog.includes import functions_of
from oncebox_core.catalog.kind import Kind, Outline, Retry, StoredKind, is_in_place
from oncebox_core.catalog.loading import (
    Catalog,
    load_catalog,
    named_limits,
    validation_problems,
    webhook_definitions,
)
from oncebox_core.catalog.sections import (
    DEFAULT_DEADLINE_SECONDS,
    Asking,
    Breaker,
    Budget,
    Connection,
    Endpoint,
    Fact,
    Http,
    Lookup,
    Mcp,
    McpCall,
    McpServer,
    Notification,
    OAuth2,
    ReplyRule,
    Rule,
    SharedLimit,
    Similar,
    Smtp,
    Source,
    Sql,
    StoredServer,
    StoredWebhook,
    Tls,
    Verification,
    Webhook,
    WebhookRule,
    bare_name,
    person,
    walk,
)
from oncebox_core.catalog.store import (
    KindRow,
    Published,
    any_per_tenant,
    has_effects,
    kinds_of_server,
    lock_and_find_effects,
    lock_newest,
    newest_definitions,
    newest_document,
    newest_kind,
    newest_kinds,
    newest_stamp,
    newest_version,
    own_namespace,
    parse_kind,
    published,
    read_kinds,
    read_servers,
    require_kind,
    require_limits,
    store_version,
    stored_kind,
    with_declared,
)
