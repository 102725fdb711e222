"""What a kind's expressions see of an effect."""

import hashlib
from collections.abc import Callable
from typing import Any

from oncebox._jsontext import encode, loads_exact
from oncebox._secrets import label_of
from oncebox_core.catalog.expressions.errors import ExpressionError
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.expressions.templates import Template
from oncebox_core.catalog.model.kind import Kind
from oncebox_core.catalog.model.walking import walk
from oncebox_core.operations.masks import masks_in
from oncebox_core.store.effects.jobs import Job


def unexpanded(name: str) -> str:
    """Outside a dispatcher, a reference stands for itself."""
    return label_of(name)


def _stand_in(kind: Kind) -> dict[str, str]:
    """Only a dispatcher reads a connection. Elsewhere each of its fields stands for itself."""
    return {
        f: f"[connection.{f}]"
        for each in kind.connection_expressions
        for f in each.connection_fields
    }


def make_scope(
    kind: Kind,
    name: str,
    key: str,
    payload: Any,
    run: dict[str, Any] | None,
    reveal: Callable[[str], str] = unexpanded,
    **more: Any,
) -> Scope:
    values = {
        "key": key,
        "event_key": key,
        "kind": name,
        "tenant": "",
        "connection": _stand_in(kind),
        "generation": 0,
        "payload": kind.filled_in(payload),
        "run": {"recommendations": [], "tools_used": [], **(run or {})},
        "facts": {},
        "in_doubles": kind.is_first_language,
        "results": {},
    }
    return Scope(values | more, kind.payload.shape, reveal)


def job_scope(job: Job, kind: Kind, reveal: Callable[[str], str] = unexpanded) -> Scope:
    scope = make_scope(
        kind,
        job.kind,
        job.key,
        loads_exact(job.payload),
        job.run,
        reveal,
        event_key=job.event_key,
        tenant=job.tenant,
        generation=job.generation,
        facts=job.facts or {},
        results=job.results or {},
    )
    if not (job.facts or job.results):
        return scope
    # Only the gate knew which kinds made the results, so its verdict lists their masks.
    return scope.masked(masks_in(job.facts, kind) | {*(job.verdict or {}).get("masks", ())})


def without_secrets(kind: Kind, scope: Scope) -> Scope:
    """The same scope, with stand-ins for all that differs between two attempts at one request."""
    same = {"generation": 0, "provider_key": "", "connection": _stand_in(kind)}
    return Scope(scope.values | same, scope.shape, unexpanded)


def request_digest(kind: Kind, scope: Scope) -> str:
    """Changes when the request would, apart from its secrets, its connection and its provider key."""
    fixed = without_secrets(kind, scope)

    def rendered(template: Template) -> Any:
        try:
            return template.value(fixed)
        except ExpressionError:
            return None

    values = [rendered(found) for _, found in walk(kind.sender) if isinstance(found, Template)]
    request = [kind.request_source, values, scope.values["payload"]]
    return hashlib.sha256(encode(request)).hexdigest()
