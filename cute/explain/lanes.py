"""An abstract domain for an integer across the threads of some blocks, and its arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from math import gcd
from typing import Any, NamedTuple

import numpy as np

NO_LANES, ALL_LANES = np.zeros((1, 1), bool), np.ones((1, 1), bool)
Reasons = frozenset[str]


class Lanes(NamedTuple):
    """Arrays broadcast to (warp, lane).

    Each thread has its entry of `values`, unless it is `lost`.

    The true value is that entry plus an unknown multiple of `step` (a power of two, or 0) that is
    the same in all the lanes of a warp. `why` names what the unknown parts depend on.
    """

    values: Any
    step: int = 0
    lost: Any = NO_LANES
    why: Reasons = frozenset()

    @property
    def is_exact(self) -> bool:
        return not self.why

    @property
    def is_uniform(self) -> bool:
        """Whether the lanes of each warp agree."""
        return not self.lost.any() and bool((self.values == self.values[:, :1]).all())

    @property
    def number(self) -> int | None:
        """The value, if it is known and all threads have the same."""
        first = self.values.flat[0]
        return int(first) if self.is_exact and (self.values == first).all() else None

    @property
    def undecided(self) -> Any:
        return ALL_LANES if self.step else self.lost


def exactly(values: Any) -> Lanes:
    return Lanes(np.atleast_2d(np.asarray(values, np.int64)))


def unknown(why: Iterable[str], *, is_uniform: bool) -> Lanes:
    lost = NO_LANES if is_uniform else ALL_LANES
    return Lanes(np.zeros((1, 1), np.int64), int(is_uniform), lost, frozenset(why))


def reasons_of(operands: Iterable[Lanes]) -> Reasons:
    return frozenset[str]().union(*(each.why for each in operands))


def _made(values: Any, step: int, lost: Any, why: Reasons) -> Lanes:
    return Lanes(values, step & -step, lost, why) if step or lost.any() else Lanes(values)


def wrapped(values: Any, bits: int) -> Any:
    """Wrap to `bits` bits. The result is signed, unless it is a Boolean."""
    values = values.astype(np.int64, copy=False)
    return values & 1 if bits == 1 else values << 64 - bits >> 64 - bits


def unsigned(values: Any, bits: int) -> Any:
    return values.view(np.uint64) & np.uint64((1 << bits) - 1)


def _remainder(a: Any, b: Any) -> Any:
    return np.fmod(a, np.where(b == 0, 1, b))


def _quotient(a: Any, b: Any) -> Any:
    return (a - _remainder(a, b)) // np.where(b == 0, 1, b)


_OPERATORS = ("add", "sub", "mul", "and", "or", "xor")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in (*_OPERATORS, *COMPARISONS)},
    "div": _quotient,
    "rem": _remainder,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "min": np.minimum,
    "max": np.maximum,
}


def _step_after(name: str, a: Lanes, b: Lanes) -> int | None:
    """None if the unknown parts do more than add a multiple of something to the result."""
    if not (a.step or b.step):
        return 0
    if name in ("add", "sub"):
        return gcd(a.step, b.step)
    if name in ("mul", "and", "or", "xor") and not a.step:
        a, b = b, a
    if name == "mul" and b.is_uniform and (not b.step or a.is_uniform):
        factors = (int(np.gcd.reduce(each.values, None)) for each in (a, b))
        return gcd(next(factors) * b.step, a.step * gcd(next(factors), b.step))
    if b.step:
        return None
    low, high = int(b.values.min()), int(b.values.max())
    if name in ("and", "or", "xor") and low >= 0 and high < a.step:
        return 0 if name == "and" else a.step
    if name == "and" and low == high and -a.step <= low < 0:
        return a.step
    can_shift = name == "shl" or (name == "shr" and a.values.min() >= 0)
    if can_shift and 0 <= low == high < 64:
        return (a.step << low if name == "shl" else a.step >> low) or None
    return None


def apply(name: str, a: Lanes, b: Lanes, bits: int, *, is_signed: bool = True) -> Lanes:
    """`bits` is the width of the operands."""
    x, y = (each.values if is_signed else unsigned(each.values, bits) for each in (a, b))
    if bits == 1 and is_signed and name in (*COMPARISONS, "min", "max"):
        x, y = -x, -y
    values = wrapped(_FUNCTIONS[name](x, y), 1 if name in COMPARISONS else bits)
    if a.is_exact and b.is_exact:
        return Lanes(values)
    why, lost = a.why | b.why, a.lost | b.lost
    if (step := _step_after(name, a, b)) is not None and not (step and bits == 1):
        result = _made(values, step % (1 << bits), lost, why)
    else:
        result = unknown(why, is_uniform=a.is_uniform and b.is_uniform)
    if bits == 1 and name in ("and", "or"):  # One operand can decide the result.
        settling = int(name == "or")
        is_settled = np.logical_or(*(~x.undecided & (x.values == settling) for x in (a, b)))
        return choose(exactly(is_settled), exactly(settling), result)
    return result


def resized(x: Lanes, old: int, new: int, *, is_signed: bool) -> Lanes:
    if old == 1 or x.is_exact or new < old:
        values = (-x.values if old == 1 else x.values) if is_signed else unsigned(x.values, old)
        return _made(wrapped(values, new), x.step % (1 << new), x.lost, x.why)
    return x if is_signed or x.step else x._replace(values=wrapped(unsigned(x.values, old), new))


def choose(condition: Lanes, a: Lanes, b: Lanes) -> Lanes:
    if a is b:
        return a
    if (known := condition.number) is not None:
        return a if known else b
    why, step, taken = reasons_of([condition, a, b]), gcd(a.step, b.step), condition.values != 0
    difference = Lanes(a.values - b.values)
    if condition.step and condition.is_uniform and difference.is_uniform:
        return _made(
            a.values, gcd(step, int(np.gcd.reduce(difference.values, None))), a.lost | b.lost, why
        )
    values = np.where(taken, a.values, b.values)
    if condition.is_exact and condition.is_uniform:
        return _made(values, step, np.where(taken, a.lost, b.lost), why)
    either = a.undecided | b.undecided | (difference.values != 0)
    lost = np.where(condition.undecided, either, np.where(taken, a.undecided, b.undecided))
    return _made(values, 0, lost, why)
