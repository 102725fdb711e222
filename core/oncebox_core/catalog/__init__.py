"""The catalog: which kinds of effect exist, and how each is checked and sent."""
