"""Small helpers that know nothing of agents."""

MB = 1_000_000
