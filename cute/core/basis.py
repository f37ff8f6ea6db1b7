"""Basis strides, which make a layout produce coordinates instead of offsets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any

from cute.core.numeric import Integer
from cute.errors import LayoutError


@dataclass(frozen=True, slots=True)
class Ratio:
    """A fraction, for the scale of a `ScaledBasis`.

    Args:
        numerator: A Python int.
        denominator: A Python int other than 0.

    Example:
        >>> print(Ratio(2, 8).reduced(), Ratio(1, 4) * 8)
        1/4 2/1
    """

    numerator: int
    denominator: int

    def __post_init__(self) -> None:
        if type(self.numerator) is not int or type(self.denominator) is not int:
            raise LayoutError(f"{self} is not a ratio of integers", fix="pass two Python ints.")
        if self.denominator == 0:
            raise LayoutError(f"{self} divides by zero", fix="use another denominator.")

    def is_integral(self) -> bool:
        """Whether it is a whole number."""
        return self.numerator % self.denominator == 0

    def reduced(self) -> Ratio:
        """The same fraction in lowest terms."""
        common = gcd(self.numerator, self.denominator) * (1 if self.denominator > 0 else -1)
        return Ratio(self.numerator // common, self.denominator // common)

    def __mul__(self, other: Ratio | int) -> Ratio:
        numerator, denominator = other.numerator, other.denominator
        return Ratio(self.numerator * numerator, self.denominator * denominator).reduced()

    __rmul__ = __mul__

    def __str__(self) -> str:
        return f"{self.numerator}/{self.denominator}"


@dataclass(frozen=True, slots=True, init=False)
class ScaledBasis:
    """A stride that steps along one mode of a coordinate, instead of through offsets.

    Args:
        value: The length of the step.
        mode: The index of the mode, or the path to a nested one, outermost index first.

    Example:
        >>> print(ScaledBasis(4, [1, 0]))
        4@0@1
    """

    value: Any
    path: tuple[int, ...]

    def __init__(self, value: Any, mode: int | Sequence[int]) -> None:
        path = tuple(mode) if isinstance(mode, (tuple, Sequence)) else (mode,)
        if not all(type(index) is int and index >= 0 for index in path):
            raise LayoutError(f"{mode!r} names no mode", fix="pass an index or a list of them.")
        if isinstance(value, ScaledBasis):
            value, path = value.value, path + value.path
        if isinstance(value, Ratio) and value.is_integral():
            value = value.numerator // value.denominator
        object.__setattr__(self, "value", value)
        object.__setattr__(self, "path", path)

    @property
    def mode(self) -> list[int]:
        """The path, as a list."""
        return list(self.path)

    def is_static(self) -> bool:
        """Whether the scale is known at compile time."""
        return isinstance(self.value, int | Ratio)

    def __mul__(self, scale: int | Integer | Ratio) -> ScaledBasis:
        return ScaledBasis(self.value * scale, self.path)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "@".join(map(str, (self.value, *reversed(self.path))))


def E(mode: int | Sequence[int]) -> Any:
    """Make the basis stride that takes one step along `mode`.

    Args:
        mode: The index of a mode, or the path to a nested one.

    Returns:
        A `ScaledBasis` of scale 1. ``E([])`` is the plain integer 1.

    Example:
        >>> print(E(1), 2 * E([0, 1]))
        1@1 2@1@0
    """
    basis = ScaledBasis(1, mode)
    return basis if basis.path else 1


def basis_value(stride: Any) -> Any:
    """Return the scale of a basis stride.

    Args:
        stride: A `ScaledBasis`, or any other stride.

    Returns:
        The scale, or `stride` itself if it is not a basis stride.

    Example:
        >>> cute.basis_value(4 * cute.E(1))
        4
    """
    return stride.value if isinstance(stride, ScaledBasis) else stride


def basis_get(basis: Any, t: Any) -> Any:
    """Return the mode of `t` that a basis stride steps along.

    Args:
        basis: A `ScaledBasis`. Any other stride selects all of `t`.
        t: A tuple or a layout.

    Returns:
        That mode of `t`.

    Raises:
        LayoutError: If `t` has no such mode.

    Example:
        >>> basis_get(E([1, 0]), (2, (3, 4)))
        3
    """
    found = t
    for index in basis.path if isinstance(basis, ScaledBasis) else ():
        try:
            found = found[index]
        except (IndexError, TypeError):
            raise LayoutError(
                f"the stride {basis} steps along a mode that {t} lacks",
                fix="give the stride the path of one of its modes.",
            ) from None
    return found
