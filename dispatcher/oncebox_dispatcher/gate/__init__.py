"""Decide whether an effect may be sent."""
