"""Ask systems of record, for facts and lookups."""
