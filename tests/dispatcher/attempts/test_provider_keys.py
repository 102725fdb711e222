"""A provider key is worked out by hand for speed, and must stay the UUIDv5 that 0.1.0 sent."""

import json
from uuid import UUID, uuid5

from oncebox_core.effects.scopes import provider_key


def test_it_is_the_standard_uuid5():
    namespace = UUID("5c0b7f0e-6a1d-4f3b-9d0a-0bce0b0c5001")
    for number in range(200):
        parts = ["shop", "charge", f"Zoë-{number}", number % 3]
        name = json.dumps(parts, separators=(",", ":"), ensure_ascii=False)
        assert provider_key(*parts) == str(uuid5(namespace, name))
