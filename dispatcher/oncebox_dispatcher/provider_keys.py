"""The key by which a provider recognises a repeat."""

from uuid import UUID, uuid5

from oncebox._jsontext import dumps

# Never change this, nor the encoding below: keys already sent must come out the same.
_NAMESPACE = UUID("5c0b7f0e-6a1d-4f3b-9d0a-0bce0b0c5001")


def provider_key(namespace: str, kind: str, key: str, generation: int) -> str:
    """The attempt number stays out: every attempt must send the same key."""
    return str(uuid5(_NAMESPACE, dumps([namespace, kind, key, generation])))
