"""Let the tenants of a kind take turns, at its gate, at its slots and at its lookups."""
