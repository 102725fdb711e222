"""The `{{ }}` and `${ }` in a catalog's values."""
