"""`cute.experimental.iket`: ranges for a profiler. With none attached, they emit nothing."""

from __future__ import annotations

from typing import Any

__all__ = ["mark", "range_pop", "range_push"]


def mark(name: str, payload: Any = None) -> None:
    """Name an instant."""


def range_push(name: str, payload: Any = None) -> None:
    """Open a range."""


def range_pop() -> None:
    """Close the latest range."""
