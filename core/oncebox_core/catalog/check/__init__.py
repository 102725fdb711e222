"""What `check` and `apply` demand of a catalog, beyond the form of its values."""
