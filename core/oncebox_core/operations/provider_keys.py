"""The key by which a provider recognises a repeat."""

from hashlib import sha1
from uuid import UUID

from oncebox._jsontext import encode
from oncebox_core.catalog.expressions.scope import Scope
from oncebox_core.catalog.model.kind import StoredKind
from oncebox_core.store.effects.jobs import Job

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
