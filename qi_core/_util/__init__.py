"""Small helpers that know nothing of agents."""

MB = 1_000_000

LONG_TEXT_CHARS = 100_000
"""Masking a longer text would hold up the event loop, so it is done in a thread."""
