"""Runs turns. `loop.py` is the place to start reading, and `runtime.py` is the front door."""
