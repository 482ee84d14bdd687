"""Small helpers that several packages share. None of them knows how an agent runs."""

MB = 1_000_000

LONG_TEXT_CHARS = 100_000
"""Text longer than this is masked in a thread, because masking it would hold up the event loop."""
