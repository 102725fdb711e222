"""Claim, send and settle. `pipeline.py` reads in that order."""
