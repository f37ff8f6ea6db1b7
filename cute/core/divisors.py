"""Dividing by the same run-time integer many times, with a multiply and a shift."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cute.core.facts import Facts
from cute.core.leaves import is_integer, with_facts
from cute.core.numeric import Int32, Int64, Uint32, Uint64, facts_of, require
from cute.errors import ArgumentError, RunTimeCheckError


@dataclass(frozen=True, eq=False)
class FastDivmodDivisor:
    """A positive divisor for ``//``, ``%`` and `divmod`, which round down as usual.

    Make it in host code and pass it to the kernel. A dividend that may not fit in an `Int32` is
    divided in the ordinary, slower way.

    Args:
        divisor: An integer from 1 to 2^31 - 1, which may be a run-time value.

    Raises:
        RunTimeCheckError: If the divisor is out of that range.

    Example:
        >>> [int(x) for x in divmod(-23, FastDivmodDivisor(5))]
        [-5, 2]
    """

    divisor: Any
    _multiplier: Any
    _shift: Any

    def __init__(self, divisor: Any) -> None:
        if not is_integer(divisor):
            raise ArgumentError(
                f"{divisor!r:.80} is not a valid divisor", fix="pass a positive integer."
            )
        is_valid = (Int64(divisor) > 0) & (Int64(divisor) <= Int32.limits.high)
        fix = "use a divisor from 1 to 2^31 - 1."
        require(is_valid, RunTimeCheckError, "cannot prepare to divide by {}", divisor, fix=fix)
        divisor, shift = Int32(divisor), Uint32(0)
        for bit in range(31):
            shift += divisor > 1 << bit
        multiplier = Uint32((Uint64(1) << Uint64(shift) + 31) // Uint64(divisor) + 1)
        vars(self).update(divisor=divisor, _multiplier=multiplier, _shift=shift)

    def __rfloordiv__(self, dividend: Any) -> Any:
        if not is_integer(dividend):
            raise ArgumentError(
                f"a FastDivmodDivisor cannot divide {dividend!r:.80}", fix="pass an integer."
            )
        if not facts_of(dividend).within(Int32.limits):
            return dividend // Uint32(self.divisor)
        # The floor of a negative number's quotient is the complement of its complement's.
        number = Int32(dividend)
        sign = 0 if facts_of(number).low >= 0 else number >> 31
        product = Uint64(Uint32(number ^ sign) << 1) * Uint64(self._multiplier)
        return Int32(Uint32(product >> 32) >> (self._shift & 31)) ^ sign

    def __rdivmod__(self, dividend: Any) -> tuple[Any, Any]:
        quotient = dividend // self
        remainder = Int32(dividend) - Int32(quotient) * self.divisor
        return quotient, with_facts(remainder, Facts(0, Int32.limits.high - 1))

    def __rmod__(self, dividend: Any) -> Any:
        return self.__rdivmod__(dividend)[1]


def fast_divmod_create_divisor(divisor: Any) -> FastDivmodDivisor:
    """Prepare to divide by one integer many times, with a multiply and a shift.

    Args:
        divisor: An integer from 1 to 2^31 - 1, which may be a run-time value.

    Returns:
        ``FastDivmodDivisor(divisor)``.
    """
    return FastDivmodDivisor(divisor)
