"""The keys of a catalog, and the form of each value."""
