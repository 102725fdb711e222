"""What decides: one implementation of each operation, for every way in."""
