"""Counts and health, for reports, metrics and `doctor`."""
