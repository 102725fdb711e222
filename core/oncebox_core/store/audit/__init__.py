"""The history, its seals, and what runs said of themselves."""
