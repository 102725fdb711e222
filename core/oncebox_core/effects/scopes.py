"""What an effect's expressions see, and the provider key that is made of it."""

import hashlib
import re
from collections.abc import Callable
from hashlib import sha1
from typing import Any
from uuid import UUID

from oncebox.shared.jsontext import dumps, encode, loads_exact
from oncebox.shared.secrets import label_of, may_be_secret
from oncebox.shared.transactions import Transaction
from oncebox_core import catalog
from oncebox_core.catalog import ExpressionError, Kind, Scope, StoredKind, Template, walk
from oncebox_core.effects import jobs
from oncebox_core.effects.jobs import Job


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
    reveal: Callable[[str], str] = label_of,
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
        "in_doubles": kind.renders_as_0_2,
        "results": {},
    }
    if kind.in_place:
        tool, claims = getattr(kind, "tool", None), run or {}
        values["tool"] = dict(tool or {"server": "", "name": name, "annotations": {}})
        values["caller"] = claims.get("caller") or claims.get("agent") or ""
    return Scope(values | more, kind.payload.shape, reveal)


def job_scope(job: Job, kind: Kind, reveal: Callable[[str], str] = label_of) -> Scope:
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
    return Scope(scope.values | same, scope.shape, label_of)


def request_digest(kind: Kind, scope: Scope) -> str:
    """Changes when the request would, apart from its secrets, its connection and its provider key."""
    if kind.in_place and not kind.is_gated:
        return ""  # Its revision says all. The SQL function `screen` stores this too.
    fixed = without_secrets(kind, scope)

    def rendered(template: Template) -> Any:
        try:
            return template.value(fixed)
        except ExpressionError:
            return None

    values = [rendered(found) for _, found in walk(kind.sender) if isinstance(found, Template)]
    request = [kind.request_source, values, scope.values["payload"]]
    return hashlib.sha256(encode(request)).hexdigest()


_LABEL = re.compile(r"\$\{([^{}]+)\}|\[secret\]")
_LABEL_IN_JSON = re.compile(_LABEL.pattern.encode())


def copied_masks(tx: Transaction, job: Job) -> list[str]:
    """The masks that a caller has read in some result, and put in this payload as if they were values."""
    if job.is_follow_up or not _LABEL_IN_JSON.search(job.payload):
        return []
    labels = {label[0] for label in _LABEL.finditer(bytes(job.payload).decode())}
    return sorted(
        {
            label
            for shown in jobs.showing(tx, job, sorted(labels))
            for label in labels & stored_masks(tx, shown.text, shown.kind, {shown.catalog_version})
        }
    )


def masks_in(value: Any, kind: Kind) -> frozenset[str]:
    """`kind` is the one that stored the value. A label that it could not have written is text."""

    def could_write(name: str | None) -> bool:
        if name is None or name in kind.references:
            return True
        return kind.runs_python and may_be_secret(name)

    found = _LABEL.finditer(dumps(value)) if value else ()
    return frozenset(label[0] for label in found if could_write(label[1]))


def stored_masks(
    tx: Transaction, value: Any, kind: str, versions: set[int | None]
) -> frozenset[str]:
    """The masks in results of this kind, whose effects were sent under these versions.

    A lookup gives its result under the newest version, so that one counts too.
    """
    if not (value and _LABEL.search(dumps(value))):
        return frozenset()
    makers = [catalog.stored_kind(tx, kind, version) for version in versions if version]
    makers.append(catalog.newest_kind(tx, kind))
    return frozenset().union(*(masks_in(value, maker) for maker in makers))


# Never change this, nor the encoding below: keys already sent must come out the same.
_NAMESPACE = UUID("5c0b7f0e-6a1d-4f3b-9d0a-0bce0b0c5001").bytes


def provider_key(namespace: str, kind: str, key: str, generation: int) -> str:
    """The attempt number stays out: every attempt must send the same key."""
    # This is uuid5, written out. The standard library's takes a twentieth of a dispatcher's time.
    name = encode([namespace, kind, key, generation])
    h = sha1(_NAMESPACE + name, usedforsecurity=False).hexdigest()
    return f"{h[:8]}-{h[8:12]}-5{h[13:16]}-{int(h[16], 16) & 3 | 8:x}{h[17:20]}-{h[20:32]}"


def choose_provider_key(job: Job, kind: StoredKind, scope: Scope) -> str:
    """A key that the provider may have seen is kept, whatever the catalog says by now."""
    if job.provider_key and job.reached:
        return job.provider_key
    if kind.keyed and kind.keyed.key_value:
        return kind.keyed.key_value.text(scope)
    return provider_key(kind.namespace, job.kind, job.key, job.generation)
