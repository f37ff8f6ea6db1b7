"""The families of element types, and what every scalar can do."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar, overload

from cute.core.facts import Facts
from cute.core.numeric.operators import Operators, RunTime
from cute.errors import ArgumentError, TraceError

if TYPE_CHECKING:
    from cute.core.numeric.dtypes import Int32

_Scalar = TypeVar("_Scalar", bound="Numeric")
_Float = TypeVar("_Float", bound="Float")


class NumericMeta(type):
    """The class of element types."""

    width: int
    short_name: str

    def __repr__(cls) -> str:
        return cls.__name__

    @property
    def memory_bits(cls) -> int:
        """A Boolean takes a byte in memory. Two 4-bit elements share one."""
        return 8 if cls.width == 1 else cls.width

    @property
    def zero(cls) -> Any:
        return cls(0)


DTYPES: dict[str, DType] = {}


class Numeric(Operators, metaclass=NumericMeta):
    """A scalar of fixed width. ``Int32(x)`` converts `x`, as ``x.to(Int32)`` does.

    Args:
        value: A Python or NumPy number, or a scalar of any element type.
    """

    __slots__ = ("is_raw", "python_int", "value")
    width: ClassVar[int]
    short_name: ClassVar[str]
    has_arithmetic: ClassVar[bool] = True
    is_weak: ClassVar[bool] = False
    """True for `WeakFloat` alone.

    :meta private:
    """

    storage: ClassVar[DType | None] = None
    """For a type of a program's own, the builtin one that holds its bits.

    :meta private:
    """

    def __init_subclass__(cls) -> None:
        if "short_name" in vars(cls):
            DTYPES[cls.short_name] = cls

    def __init__(self, value: Any) -> None:
        source = type(value)
        if source is type(self):
            value = value.value
        elif source is int:
            value = self._represent(value)
        elif not isinstance(value, RunTime):
            value = self._converted(value)
        self.python_int: Any = None
        """:meta private:"""
        self.value: Any = value

    @classmethod
    def _converted(cls, given: Any) -> Any:
        value = given.value if isinstance(given, Numeric) else python_number(given)
        if value is None:
            raise ArgumentError(
                f"a {type(given).__name__} cannot be converted to {cls}",
                fix="pass one number; convert a TensorSSA with `.to(dtype)`.",
            )
        if isinstance(value, RunTime):
            return value.convert(type(given), cls)
        return cls._represent(value)

    @classmethod
    def _represent(cls, number: Any) -> Any:
        raise ArgumentError(f"{cls} is a family of types", fix="use one, such as Int32 or Float32.")

    @property
    def dtype(self) -> DType:
        """Its type."""
        return type(self)

    @property
    def is_constant(self) -> bool:
        """Whether the value is known at compile time."""
        return not isinstance(self.value, RunTime)

    def to(self, dtype: type[_Scalar]) -> _Scalar:
        """Convert the value to another type.

        Integers wrap, and floats round to nearest. A float becomes an integer by truncation, or
        else the nearest that fits; NaN becomes 0.

        Args:
            dtype: The element type to convert to.

        Returns:
            A scalar of `dtype`.

        Example:
            >>> cute.Float32(-2.7).to(cute.Int32), cute.Int32(300).to(cute.Uint8)
            (Int32(-2), Uint8(44))
        """
        check_dtype(dtype)
        return dtype(self)

    def bitcast(self, dtype: type[_Scalar]) -> _Scalar:
        """Reinterpret the bits of the value as another type.

        Args:
            dtype: An element type of the same width.

        Returns:
            A scalar of `dtype`.

        Raises:
            ArgumentError: If the widths differ.

        Example:
            >>> hex(cute.Float32(1).bitcast(cute.Uint32))
            '0x3f800000'
        """
        if self.is_weak and getattr(dtype, "width", None) == 32:
            return self.to(DTYPES["f32"]).bitcast(dtype)
        check_same_width(type(self), dtype)
        if isinstance(self.value, RunTime):
            return dtype(self.value.reinterpret(type(self), dtype))
        made = dtype.zero
        made.value = dtype._from_bits(self.bits)  # A conversion would saturate an infinity.
        return made  # type: ignore[no-any-return]

    @property
    def bits(self) -> int:
        """:meta private:"""
        return int(self.value) % (1 << self.width)

    @classmethod
    def _from_bits(cls, bits: int) -> Any:
        return cls._represent(bits)

    def _operate(self, operator: str, *operands: Any) -> Any:
        return operations.operate(operator, *operands)

    if TYPE_CHECKING:
        # Here and in subclasses: the types that `promotion.operand_dtype` gives to results.
        def __add__(self, other: Numeric | float, /) -> Numeric: ...
        def __truediv__(self, other: Numeric | float, /) -> Float: ...
        def __lt__(self, other: Numeric | float, /) -> Boolean: ...
        def __neg__(self) -> Self: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __add__
        __rtruediv__ = __truediv__
        __le__ = __gt__ = __ge__ = __lt__
        __pos__ = __abs__ = __invert__ = __neg__

    def _constant(self, use: str, fix: str) -> Any:
        if isinstance(self.value, RunTime):
            self.value.needed_at_compile_time()
            raise TraceError(f"a run-time {type(self)} is used as {use}", fix=fix)
        return self.value

    def __bool__(self) -> bool:
        fix = (
            "put this code in a function marked @cute.jit, whose source is in a file or a "
            "notebook cell; there `if`, `while`, `and`, `or` and `not` take run-time values."
        )
        return bool(self._constant("a Python truth value", fix))

    def __int__(self) -> int:
        return int(self._constant("a Python int", "convert it with cute.Int32(x)."))

    def __float__(self) -> float:
        fix = "convert it with cute.Float32(x), and use cute.math in place of Python's math."
        return float(self._constant("a Python float", fix))

    def _to_integer(self, rounding: str, in_python: Callable[[Any], int]) -> Any:
        if self.is_constant:
            return in_python(self.value)
        return self if isinstance(self, Integer) else DTYPES["i64"](self._operate(rounding, self))

    def __floor__(self) -> Any:
        return self._to_integer("floor", math.floor)

    def __ceil__(self) -> Any:
        return self._to_integer("ceil", math.ceil)

    def __trunc__(self) -> Any:
        return self._to_integer("trunc", math.trunc)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self._to_integer("roundeven", round)
        fix = "scale it, and round that to an integer."
        return type(self)(round(self._constant("a number with decimal digits", fix), digits))

    def __hash__(self) -> int:
        return hash(self._constant("a key", "use a compile-time key, or index a tensor."))

    def __tvm_ffi_value__(self) -> Any:
        return self._constant("an argument of a compiled function", "call the @cute.jit one.")

    def __str__(self) -> str:
        return str(self.value) if self.is_constant else "?"

    def __repr__(self) -> str:
        return f"{type(self)}({self})"

    def __format__(self, specification: str) -> str:
        return format(self.value, specification) if self.is_constant else str(self)


DType: TypeAlias = type[Numeric]
Scalar: TypeAlias = Numeric | float


class Integer(Numeric):
    """A two's-complement integer. Arithmetic wraps; ``//`` and ``%`` floor, as in Python."""

    __slots__ = ()
    signed: ClassVar[bool]
    limits: ClassVar[Facts]

    if TYPE_CHECKING:

        @overload
        def __add__(self, other: Self | Boolean | int, /) -> Self: ...
        @overload
        def __add__(self, other: Integer, /) -> Integer: ...  # type: ignore[overload-cannot-match]
        @overload
        def __add__(self, other: _Float, /) -> _Float: ...
        @overload
        def __add__(self, other: float, /) -> Float: ...
        @overload
        def __add__(self, other: Numeric, /) -> Numeric: ...
        def __add__(self, other: Any, /) -> Any: ...

        @overload
        def __and__(self, other: Self | Boolean | int, /) -> Self: ...
        @overload
        def __and__(self, other: Integer, /) -> Integer: ...  # type: ignore[overload-cannot-match]
        def __and__(self, other: Any, /) -> Any: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __add__
        __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __and__
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __and__

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        low = -(1 << cls.width - 1) if cls.signed else 0
        cls.limits = Facts(low, low + (1 << cls.width) - 1)

    @classmethod
    def _represent(cls, number: Any) -> int:
        if cls is Integer:
            super()._represent(number)
        if type(number) is int and cls.limits.low <= number <= cls.limits.high:
            return number
        if isinstance(number, float):
            return (
                0 if math.isnan(number) else int(min(max(number, cls.limits.low), cls.limits.high))
            )
        return (int(number) - cls.limits.low) % (1 << cls.width) + cls.limits.low

    def __index__(self) -> int:
        fix = (
            "make it a compile-time value (annotate the argument with cute.Constexpr, or loop "
            "with cute.range_constexpr), or index a tensor instead of a Python sequence."
        )
        return int(self._constant("a compile-time integer", fix))


class Float(Numeric):
    """A binary floating-point number."""

    __slots__ = ()
    exponent_width: ClassVar[int]
    mantissa_width: ClassVar[int]
    inf: ClassVar[float] = math.inf
    nan: ClassVar[float] = math.nan
    largest: ClassVar[float] = math.inf
    """What a conversion saturates to."""

    if TYPE_CHECKING:

        @overload
        def __add__(self, other: Self | Integer | float, /) -> Self: ...
        @overload
        def __add__(self, other: Numeric, /) -> Float: ...
        def __add__(self, other: Any, /) -> Any: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __add__
        __truediv__ = __rtruediv__ = __add__

    @classmethod
    def _represent(cls, number: Any) -> float:
        if cls is Float:
            super()._represent(number)
        number = float(number)
        if abs(number) > cls.largest:
            number = math.copysign(cls.largest, number)
        if not number or not math.isfinite(number) or cls.width == 64:
            return float(number)
        top = 1 << cls.exponent_width - 1
        exponent = max(math.frexp(number)[1], 3 - top) - cls.mantissa_width - 1
        units = round(math.ldexp(abs(number), -exponent))
        overflows = units.bit_length() + exponent > top and cls.largest == math.inf
        return math.copysign(math.inf if overflows else math.ldexp(units, exponent), number)

    @classmethod
    def _from_bits(cls, bits: int) -> float:
        kept, top = cls.mantissa_width, (1 << cls.exponent_width) - 1
        exponent, fraction = bits >> kept & top, bits & (1 << kept) - 1
        if exponent == top and cls.exponent_width > 4:
            size = math.nan if fraction else math.inf
        else:
            size = math.ldexp(fraction | bool(exponent) << kept, max(exponent, 1) - top // 2 - kept)
        is_nan = math.isfinite(size) and size > cls.largest
        return math.copysign(math.nan if is_nan else size, -(bits >> cls.width - 1))

    @property
    def bits(self) -> int:
        """:meta private:"""
        sign, size = 1 << self.width - 1, abs(self.value)
        # The patterns are in the order of their values, and those of NaN come last.
        found = bisect_left(
            range(sign - 1),
            True,
            key=lambda bits: not self._from_bits(bits) < size and size == size,
        )
        return found | sign * (math.copysign(1, self.value) < 0)


class Boolean(Integer):
    """True or false. It takes one byte in memory, and counts as an `Int32` in arithmetic."""

    __slots__ = ()
    short_name, width, signed = "bool", 1, False

    if TYPE_CHECKING:
        # Unlike an `Integer`, it does not keep its type, so these overrides are incompatible.
        @overload  # type: ignore[override]
        def __add__(self, other: Boolean | int, /) -> Int32: ...
        @overload
        def __add__(self, other: _Scalar, /) -> _Scalar: ...
        @overload
        def __add__(self, other: float, /) -> Float: ...
        def __add__(self, other: Any, /) -> Any: ...

        @overload  # type: ignore[override]
        def __and__(self, other: Boolean | bool, /) -> Boolean: ...
        @overload
        def __and__(self, other: Integer | int, /) -> Integer: ...
        def __and__(self, other: Any, /) -> Any: ...

        def __neg__(self) -> Int32: ...  # type: ignore[override]

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __add__  # type: ignore[assignment]
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __add__  # type: ignore[assignment]
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __add__  # type: ignore[assignment]
        __pow__ = __rpow__ = __add__  # type: ignore[assignment]
        __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __and__  # type: ignore[assignment]

    @classmethod
    def _represent(cls, number: Any) -> bool:
        return bool(number)


def check_dtype(dtype: object) -> None:
    is_type = isinstance(dtype, type) and issubclass(dtype, Numeric)
    if not is_type or not (dtype in DTYPES.values() or dtype.is_weak or dtype.storage):  # type: ignore[attr-defined]
        raise ArgumentError(
            f"{dtype!r} is not an element type", fix="use one of cute's, such as cute.Float32."
        )


def check_same_width(source: DType, target: DType) -> None:
    check_dtype(target)
    if source.width != target.width:
        raise ArgumentError(
            f"the bits of a {source} cannot be read as a {target}",
            fix=f"name a type of {source.width} bits.",
        )


def python_number(x: object) -> bool | int | float | None:
    """`x` as one of Python's own numbers, if it is one of those or of NumPy's."""
    if type(x) in (bool, int, float):
        return x  # type: ignore[return-value]
    if x is None or isinstance(x, (RunTime, tuple)):
        return None
    if getattr(getattr(x, "dtype", None), "kind", None) == "b" and not getattr(x, "ndim", 1):
        return bool(x)
    return int(x) if isinstance(x, Integral) else float(x) if isinstance(x, Real) else None


# Operations make scalars of every type, so this import must come last.
from cute.core.numeric import operations  # noqa: E402
