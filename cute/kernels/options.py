"""Checking the numbers that the library's functions take as options."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import cute
from cute.runtime.optional_torch import torch


def is_symbolic(x: Any) -> bool:
    """Whether it is an integer whose value `torch.export` leaves open."""
    return torch is not None and isinstance(x, torch.SymInt)


def real(name: str, x: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if not isinstance(x, (float, int, Real)) or not low <= float(x) <= high:
        raise cute.ArgumentError(
            f"`{name}` cannot be {x!r:.80}", fix=f"pass a number from {low} to {high}."
        )
    return float(x)


def integer(name: str, x: Any, low: int = -(2**63), high: int = 2**63 - 1) -> Any:
    if is_symbolic(x):
        return x
    if not isinstance(x, (int, Integral)) or not low <= int(x) <= high:
        raise cute.ArgumentError(
            f"`{name}` cannot be {x!r:.80}", fix=f"pass an int from {low} to {high}."
        )
    return int(x)
