"""Carries out recorded effects: gate, claim, send, settle."""
