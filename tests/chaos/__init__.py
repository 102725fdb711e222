"""The fault campaign. `make chaos` runs it; docs/faults.md says what it shows."""
