"""Arithmetic on the leaves of shapes, strides and coordinates. It never wraps.

A leaf is a Python int, a run-time `Integer`, or a `ScaledBasis` of either. A run-time result is an
`Int32` where its range proves that to be enough, and an `Int64` otherwise.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import zip_longest
from math import gcd, lcm
from typing import Any, NoReturn, TypeAlias

from cute.core import facts as analysis
from cute.core.basis import ScaledBasis
from cute.core.facts import Facts
from cute.core.numeric import Int32, Int64, Integer, facts_of, python_number, require
from cute.core.numeric.operations import operate_typed
from cute.core.numeric.python_ints import common_mark, mark_of, marked
from cute.errors import ArgumentError, LayoutError, RunTimeCheckError

Leaf: TypeAlias = Any

_RUN_TIME = frozenset({Int32, Int64})
_NATURAL = Facts(0, Int64.limits.high)


@dataclass(frozen=True, eq=False)
class SymInt:
    """An extent or stride that is unknown until a call, in the layout of an argument.

    Two places that hold the same `SymInt`, or two with one `symbol`, must be equal at each call.
    Arithmetic gives another, such as ``n // 2``, whose `formula` is the operation and its operands.

    Args:
        width: 32 or 64 bits.
        divisibility: A number that the value is promised to be a multiple of.
        symbol: A name for the value.
        formula: Set by arithmetic. Leave it out.
    """

    width: int = 32
    divisibility: int = 1
    symbol: str | None = None
    formula: tuple[str, Any, Any] | None = None

    def __post_init__(self) -> None:
        if self.width not in (32, 64) or type(self.divisibility) is not int:
            raise ArgumentError(
                f"no symbolic integer has width {self.width!r}, divisibility {self.divisibility!r}",
                fix="use a width of 32 or 64, and an int divisibility. Pass a name as `symbol=`.",
            )
        if self.divisibility < 1:
            raise ArgumentError(
                f"the divisibility {self.divisibility} is not positive", fix="use 1 or more."
            )

    @property
    def dtype(self) -> type[Integer]:
        """`Int32` or `Int64`, by its width."""
        return Int32 if self.width == 32 else Int64

    @property
    def key(self) -> object:
        """:meta private:"""
        if self.formula:
            return tuple(each.key if isinstance(each, SymInt) else each for each in self.formula)
        return self.symbol or self

    def _refuse(self, other: object) -> NoReturn:
        raise LayoutError(
            f"the symbolic integer {self} has no value before a call",
            fix="compute with the tensor's extents inside the @cute.jit function.",
        )

    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __add__(self, other: int | SymInt) -> SymInt:
        return _derived("add", self, other)

    def __sub__(self, other: int | SymInt) -> SymInt:
        return _derived("sub", self, other)

    def __rsub__(self, other: int) -> SymInt:
        return _derived("sub", other, self)

    def __mul__(self, other: int | SymInt) -> SymInt:
        return _derived("mul", self, other)

    def __floordiv__(self, other: int) -> SymInt:
        return _derived("floordiv", self, other)

    def __mod__(self, other: int) -> SymInt:
        return _derived("mod", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        notes = ["i64"] * (self.width == 64) + [f"div={self.divisibility}"] * (
            self.divisibility > 1
        )
        return f"?{{{' '.join(notes)}}}" if notes else "?"


def _derived(operator: str, a: Any, b: Any) -> SymInt:
    divides = operator in ("floordiv", "mod")
    if not {type(a), type(b)} <= {int, SymInt} or (divides and (type(b) is not int or b < 1)):
        raise LayoutError(
            f"`{operator}` of {a!r:.80} and {b!r:.80} is not a symbolic extent",
            fix="combine sym_ints with ints, and divide only by a positive int.",
        )
    if operator == "floordiv":
        multiple = divisor(a) // b if divisor(a) % b == 0 else 1
    else:
        multiple = divisor(a) * divisor(b) if operator == "mul" else gcd(divisor(a), divisor(b))
    width = max(each.width for each in (a, b) if isinstance(each, SymInt))
    return SymInt(width, multiple or 1, formula=(operator, a, b))


def is_integer(x: object) -> bool:
    """Test whether `x` is a compile-time or run-time integer.

    Args:
        x: Any object.

    Returns:
        True for a Python or NumPy integer, an `Integer` and a `SymInt`.
    """
    return type(x) is int or isinstance(x, (Integer, SymInt)) or isinstance(python_number(x), int)


def as_leaf(x: Any) -> Leaf | None:
    """`x` in the form that layouts store; None if it is not an integer."""
    if type(x) in _RUN_TIME:
        return x.value if type(x.value) is int else x
    if type(x) is int or isinstance(x, SymInt):
        return x
    if isinstance(x, Integer):
        if x.is_constant:
            return int(x)
        return _narrowest(x.value.facts)(x)
    number = python_number(x)
    return int(number) if isinstance(number, int) else None


def describe(leaf: Leaf) -> Leaf:
    """The leaf with a `SymInt` in place of its run-time value."""
    if isinstance(leaf, ScaledBasis):
        return ScaledBasis(describe(leaf.value), leaf.path)
    if isinstance(leaf, Integer):
        return int(leaf) if leaf.is_constant else SymInt(max(leaf.width, 32), divisor(leaf) or 1)
    return leaf


def divisor(leaf: Leaf) -> int:
    """The largest number known to divide `leaf`. For 0 it is 0."""
    if type(leaf) is int:
        return abs(leaf)
    if isinstance(leaf, ScaledBasis):
        return divisor(leaf.value)
    return leaf.divisibility if isinstance(leaf, SymInt) else facts_of(leaf).divisor


def identity(leaf: Leaf) -> object:
    """A hashable key, equal for two leaves that are certain to be equal."""
    if isinstance(leaf, ScaledBasis):
        return (identity(leaf.value), leaf.path)
    if isinstance(leaf, Integer):
        return leaf.value if leaf.is_constant else leaf.value.identity
    return leaf


def same(a: Leaf, b: Leaf) -> bool:
    """Whether two leaves are known, at compile time, to be equal."""
    if type(b) is int:
        if type(a) is int:
            return a == b
        if type(a) in _RUN_TIME:
            return type(a.value) is int and a.value == b
    return identity(a) == identity(b)


def with_facts(x: Leaf, facts: Facts) -> Leaf:
    """`x`, with a promise that `facts` hold as well."""
    if type(x) is int or not isinstance(x, Integer) or x.is_constant:
        return x
    low, high, multiple = x.value.facts.clamped(facts)
    value = x.value.with_facts(Facts(low, high, lcm(multiple, facts.divisor)))
    return marked(type(x)(value), x.python_int)


def natural(x: Leaf) -> Leaf:
    """`x`, with a promise that it is not negative, as extents and coordinates are not."""
    return with_facts(x, _NATURAL)


def magnitude(x: Leaf) -> Leaf:
    return x if isinstance(x, SymInt) else natural(abs(x))


def assume(src: Any, divby: int | None = None) -> Any:
    """Promise that the integer `src` is a multiple of `divby`, so that accesses can be vectorised.

    The host function checks a promise that depends on its arguments alone.

    Args:
        src: An integer, usually a run-time one.
        divby: A positive Python int, or None to promise nothing.

    Returns:
        `src`, with the promise attached. Use it in place of `src`.

    Raises:
        RunTimeCheckError: If the promise is checked and is false.
    """
    if divby is None:
        return src
    if not is_integer(src) or type(divby) is not int or divby < 1:
        raise ArgumentError(
            f"cannot assume that {src!r} is a multiple of {divby!r}",
            fix="pass an integer and a positive Python int.",
        )
    message = f"{{}} was assumed to be a multiple of {divby}"
    require(src % divby == 0, RunTimeCheckError, message, src, fix="assume a smaller divisor.")
    return with_facts(src, src.limits._replace(divisor=divby)) if isinstance(src, Integer) else src


def _narrowest(*facts: Facts) -> type[Integer]:
    for each in facts:
        if not each.within(Int32.limits):
            return Int64
    return Int32


def _exact(operator: str, a: Leaf, b: Leaf) -> Leaf:
    if isinstance(a, SymInt) or isinstance(b, SymInt):
        multiple = divisor(a) * divisor(b) if operator == "mul" else 1
        return SymInt(64, multiple) if multiple else 0
    if not (is_integer(a) and is_integer(b)):
        raise LayoutError(
            f"`{operator}` is undefined for {a} and {b}", fix="use integer strides here."
        )
    given = facts_of(a), facts_of(b)
    known = (analysis.of_operation(operator, *given) or Int64.limits).clamped(Int64.limits)
    dtype = _narrowest(*given, known)
    result = with_facts(operate_typed(operator, dtype(a), dtype(b)), known)
    if dtype is Int64:
        result = _narrowest(known)(result)
    first, second = (b, a) if type(a) is int else (a, b)  # In a kernel, the first has no mark.
    if (mark := mark_of(first)) and (mark := common_mark(mark, mark_of(second))):
        result = marked(result, mark._replace(dtype=type(result)))
    return int(result) if result.is_constant else result


def add(a: Leaf, b: Leaf) -> Leaf:
    """The sum of offsets, or of coordinates, which add mode by mode."""
    if type(a) is int and type(b) is int:
        return a + b
    a, b = as_coordinate(a), as_coordinate(b)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return tuple(add(x, y) for x, y in zip_longest(a, b, fillvalue=0))
    return b if same(a, 0) else a if same(b, 0) else _exact("add", a, b)


def as_coordinate(offset: Leaf) -> Any:
    """A step along a basis as the coordinate that it reaches."""
    if not isinstance(offset, ScaledBasis):
        return offset
    coordinate = offset.value
    for index in reversed(offset.path):
        coordinate = (0,) * index + (coordinate,)
    return coordinate


def mul(a: Leaf, b: Leaf) -> Leaf:
    if type(a) is int and type(b) is int:
        return a * b
    if isinstance(a, ScaledBasis):
        a, b = b, a
    if isinstance(b, ScaledBasis):
        return ScaledBasis(mul(a, b.value) if is_integer(b.value) else b.value * a, b.path)
    return b if same(a, 1) else a if same(b, 1) else _exact("mul", a, b)


def floordiv(a: Leaf, b: Leaf) -> Leaf:
    if type(a) is int and type(b) is int:
        return a // b
    return a if same(b, 1) else _exact("floordiv", a, b)


def mod(a: Leaf, b: Leaf) -> Leaf:
    return a % b if type(a) is int and type(b) is int else _exact("mod", a, b)


def minimum(a: Leaf, b: Leaf) -> Leaf:
    return min(a, b) if type(a) is int and type(b) is int else _exact("min", a, b)


def maximum(a: Leaf, b: Leaf) -> Leaf:
    return max(a, b) if type(a) is int and type(b) is int else _exact("max", a, b)


def at_least_one(extent: Leaf) -> Leaf:
    """An extent that is safe to divide by: an empty mode has no coordinate to get wrong."""
    if isinstance(extent, Integer) and facts_of(extent).low >= 1:
        return extent
    return maximum(extent, 1)


def ceil_div(a: Leaf, b: Leaf) -> Leaf:
    if same(b, 0):
        raise LayoutError(f"{describe(a)} is divided by zero", fix="use a positive divisor.")
    if type(a) is int and type(b) is int:
        return -(-a // b)
    if isinstance(a, SymInt) and type(b) is int and b > 1:
        return replace(floordiv(a, b), formula=("floordiv", a + (b - 1), b))
    quotient, remainder = floordiv(a, b), mod(a, b)
    if same(remainder, 0) or isinstance(quotient, SymInt):
        return quotient
    # Adding b - 1 first could overflow; rounding the quotient up cannot.
    rounded = quotient + (remainder != 0)
    if facts_of(a).low >= 0 and facts_of(b).low >= 0:
        return with_facts(rounded, Facts(0, -(-facts_of(a).high // max(facts_of(b).low, 1))))
    return rounded


def common_divisor(*leaves: Leaf) -> int:
    return gcd(*map(divisor, leaves))
