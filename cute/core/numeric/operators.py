"""What scalars and vectors have in common: Python's operators, and run-time values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cute.core.facts import Facts
from cute.errors import CuteError

if TYPE_CHECKING:
    from cute.core.numeric.scalars import DType

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

BITWISE = ("and", "or", "xor")


class RunTime:
    """A value that exists only when the program runs. The dialect implements it."""

    __slots__ = ()
    facts: Facts
    identity: object
    """Equal for two values that are certain to be equal."""

    @property
    def is_traced(self) -> bool:
        """Whether a user's function is being traced, and not lowered."""
        raise NotImplementedError

    def with_facts(self, facts: Facts) -> RunTime:
        raise NotImplementedError

    def apply(self, operator: str, dtype: DType, *operands: Any) -> RunTime:
        """Emit `operator`. The operands are of `dtype`: constants, or values such as this one."""
        raise NotImplementedError

    def convert(self, source: DType, target: DType) -> RunTime:
        raise NotImplementedError

    def reinterpret(self, source: DType, target: DType) -> RunTime:
        raise NotImplementedError

    def require(self, error: type[CuteError], message: str, values: tuple[Any, ...]) -> None:
        """Stop the program unless this Boolean is true. Each ``{}`` stands for a value."""
        raise NotImplementedError

    def needed_at_compile_time(self) -> None:
        """Give an enclosing constant loop the chance to unroll, before an error is raised."""
        raise NotImplementedError


class Operators:
    """Python's operators, in terms of one method. Shared by scalars and `TensorSSA`."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy scalars on the left defer to the reflected operators.

    def _operate(self, operator: str, *operands: Any) -> Any:
        raise NotImplementedError

    @staticmethod
    def _binary(operator: str) -> tuple[Any, Any]:
        """The operator and its reflection. `Numeric` and `Tile` declare their precise types."""
        return (
            lambda self, other: self._operate(operator, self, other),
            lambda self, other: self._operate(operator, other, self),
        )

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("truediv")
    __floordiv__, __rfloordiv__ = _binary("floordiv")
    __mod__, __rmod__ = _binary("mod")
    __pow__, __rpow__ = _binary("pow")
    __lshift__, __rlshift__ = _binary("lshift")
    __rshift__, __rrshift__ = _binary("rshift")
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lt__, __gt__ = _binary("lt")
    __le__, __ge__ = _binary("le")

    def __eq__(self, other: object) -> Any:
        return self._operate("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return self._operate("ne", self, other)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self._operate("neg", self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self._operate("abs", self)

    def __invert__(self) -> Any:
        return self._operate("invert", self)
