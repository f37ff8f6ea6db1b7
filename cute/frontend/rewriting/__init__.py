"""Rewriting Python's control flow into calls, so that it can take run-time values."""
