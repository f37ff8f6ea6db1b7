"""Range and divisibility analysis: what is known at compile time about a run-time integer."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple


class Facts(NamedTuple):
    """The value lies in ``[low, high]`` and is a multiple of `divisor`. Only 0 has divisor 0."""

    low: int
    high: int
    divisor: int = 1

    @classmethod
    def exactly(cls, value: int) -> Facts:
        return tuple.__new__(cls, (value, value, abs(value)))  # In half the time of `cls(...)`.

    def within(self, limits: Facts) -> bool:
        return limits.low <= self.low and self.high <= limits.high

    def union(self, other: Facts) -> Facts:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Facts(low, high, gcd(self.divisor, other.divisor))

    def clamped(self, limits: Facts) -> Facts:
        """The facts of a value that is also known to lie within `limits`."""
        if limits.low <= self.low <= self.high <= limits.high:
            return self
        low, high = (min(max(end, limits.low), limits.high) for end in (self.low, self.high))
        return Facts(low, high, self.divisor)

    def wrapped(self, limits: Facts) -> Facts:
        """The facts after wrapping into `limits`, which keeps only power-of-two divisors."""
        if self.within(limits):
            return self
        return Facts(limits.low, limits.high, gcd(self.divisor, limits.high - limits.low + 1))


def of_operation(operator: str, a: Facts, b: Facts) -> Facts | None:
    """The facts of ``a <operator> b`` on unbounded integers, or None if nothing is known."""
    common = gcd(a.divisor, b.divisor)
    match operator:
        case "add":
            return Facts(a.low + b.low, a.high + b.high, common)
        case "sub":
            return Facts(a.low - b.high, a.high - b.low, common)
        case "mul":
            corners = (a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high)
            return Facts(min(corners), max(corners), a.divisor * b.divisor)
        case "floordiv" if b.low > 0:
            corners = (a.low // b.low, a.low // b.high, a.high // b.low, a.high // b.high)
            exact = b.low == b.high and a.divisor % b.low == 0
            return Facts(min(corners), max(corners), a.divisor // b.low if exact else 1)
        case "floordiv" if b.low == 0:
            return Facts(min(a.low, 0), max(a.high, 0))
        case "mod" if b.low == b.high and b.low and a.divisor % b.low == 0:
            return Facts.exactly(0)
        case "mod" if b.low >= 0:
            high = max(b.high - 1, 0)
            return Facts(0, min(a.high, high) if a.low >= 0 else high, common)
        case "min":
            return Facts(min(a.low, b.low), min(a.high, b.high), common)
        case "max":
            return Facts(max(a.low, b.low), max(a.high, b.high), common)
        case "lshift" | "rshift" if 0 <= b.low == b.high < 64:
            scale = Facts.exactly(1 << b.low)
            return of_operation("mul" if operator == "lshift" else "floordiv", a, scale)
        case "and" if a.low >= 0 or b.low >= 0:
            high = min(side.high for side in (a, b) if side.low >= 0)
            return Facts(0, high, max(a.divisor & -a.divisor, b.divisor & -b.divisor))
        case "or" | "xor" if a.low >= 0 and b.low >= 0:
            return Facts(0, (1 << max(a.high, b.high).bit_length()) - 1, common & -common)
    return None


def of_comparison(operator: str, a: Facts, b: Facts) -> bool | None:
    """The outcome of a comparison, if the ranges decide it."""
    if operator in ("gt", "ge"):
        return of_comparison("lt" if operator == "gt" else "le", b, a)
    if operator == "lt":
        return True if a.high < b.low else False if a.low >= b.high else None
    if operator == "le":
        return True if a.high <= b.low else False if a.low > b.high else None
    if a.high < b.low or b.high < a.low:
        return operator == "ne"
    return operator == "eq" if a.low == a.high == b.low == b.high else None
