"""Running the library's plans on placeholders, to record their launches and allocations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar, NoReturn

import cute
from cute.compiler.decorators import Call
from cute.core.leaves import SymInt
from cute.kernels.arrays import VECTOR_BYTES, Result
from cute.runtime import dlpack
from cute.runtime.dlpack import Array

_SMALLEST_LIMIT = 1 << 20
"""A plan that compares a size with this or more is checking a limit, which a call then checks."""
_ONLY_THE_LIBRARY = (
    "in what cute.kernels.compile takes, use only the library's functions, indexing, `.mT` and "
    "`.reshape`."
)


class Size:
    """A symbolic extent or stride in a plan: a positive `factor` times some `symbols`.

    It acts as a general size, which is more than 1 and equal to no other. A plan that asks more of
    it would not hold for every value, and is refused.
    """

    def __init__(self, *symbols: SymInt, factor: int = 1) -> None:
        self.symbols, self.factor = symbols, factor
        self.divisor = factor * prod(each.divisibility for each in symbols)

    def __mul__(self, other: Any) -> Size | int:
        if isinstance(other, Size):
            return Size(*self.symbols, *other.symbols, factor=self.factor * other.factor)
        if type(other) is not int or other < 0:
            self.refuse()
        return other and Size(*self.symbols, factor=self.factor * other)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._terms() == other._terms()

    def _terms(self) -> tuple[int, Counter[object]]:
        return self.factor, Counter(each.key for each in self.symbols)

    def _is_at_most(self, bound: Any) -> bool:
        if type(bound) is not int or 1 < bound < _SMALLEST_LIMIT:
            self.refuse()
        if bound > 1 and (recording := active.get()):
            recording.limits.append((self, bound))
        return bool(bound > 1)

    def __le__(self, other: Any) -> bool:
        return self._is_at_most(other)

    def __lt__(self, other: Any) -> bool:
        return self._is_at_most(other - 1)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def refuse(self, *_: Any) -> NoReturn:
        raise cute.ArgumentError(
            f"the operator chooses its kernels by the symbolic size {Size(*self.symbols)}",
            fix="state that size as a number. A bundle can hold a variant for each of several.",
        )

    __rmul__ = __mul__
    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = __mod__ = __rmod__ = refuse
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __pow__ = refuse
    __index__ = __int__ = __float__ = __hash__ = bit_length = refuse

    def __repr__(self) -> str:
        names = [each.symbol or "?" for each in self.symbols]
        return "*".join([str(self.factor)] * (self.factor > 1) + names)


def _row_major(shape: Sequence[Any]) -> tuple[Any, ...]:
    return Result(cute.Uint8, tuple(shape)).strides


@dataclass(eq=False)
class Placeholder:
    """Stands for an array. It has what the library's public functions use of one.

    A view starts `offset` elements into its `base`.
    """

    described: Array
    base: Placeholder | None = None
    offset: int = 0
    _hint = _ONLY_THE_LIBRARY

    def __post_init__(self) -> None:
        self.shape, self.ndim = self.described.shape, len(self.described.shape)

    @property
    def dtype(self) -> Any:
        return dlpack.numpy_dtype(self.described.dtype)

    @property
    def is_row_major(self) -> bool:
        modes = zip(self.shape, self.described.strides, _row_major(self.shape), strict=True)
        return all(extent == 1 or stride == wanted for extent, stride, wanted in modes)

    def _view(self, shape: Sequence[Any], strides: Sequence[Any], offset: int = 0) -> Placeholder:
        address = self.described.address + offset * self.described.dtype.memory_bits // 8
        layout = {"shape": tuple(shape), "strides": tuple(strides)}
        described = self.described._replace(address=address % VECTOR_BYTES, **layout)  # type: ignore[arg-type]
        return Placeholder(described, self.base or self, self.offset + offset)

    def __getitem__(self, key: Any) -> Placeholder:
        """NumPy's basic indexing."""
        items = list(key) if isinstance(key, tuple) else [key]
        rest = [slice(None)] * (self.ndim - sum(x is not None and x is not ... for x in items))
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = rest
        modes, kept, offset = zip(self.shape, self.described.strides, strict=True), [], 0
        for item in items:
            extent, stride = (1, 0) if item is None else next(modes)
            if item is None or item == slice(None):
                kept.append((extent, stride))
            elif isinstance(item, slice):
                chosen = range(extent)[item]
                kept.append((len(chosen), stride * chosen.step))
                offset += stride * chosen.start
            else:
                offset += stride * range(extent)[item]
        return self._view([x for x, _ in kept], [x for _, x in kept], offset)

    @property
    def mT(self) -> Placeholder:
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.described.strides))
        return self._view(shape, strides)

    def reshape(self, *shape: Any) -> Placeholder:
        extents = list(
            shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        )
        if -1 in extents:
            extents[extents.index(-1)] = prod(self.shape) // -prod(extents)
        if not self.is_row_major or prod(extents) != prod(self.shape):
            raise cute.ArgumentError(
                f"an array of {self.shape}:{self.described.strides} has no view as {extents}",
                fix="compile for a row-major tensor.",
            )
        return self._view(extents, _row_major(extents))

    def _refuse(self: Any, /, *_: Any, **__: Any) -> NoReturn:
        raise cute.ArgumentError(
            "a function that is being compiled computes outside the library", fix=_ONLY_THE_LIBRARY
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __rmatmul__ = __setitem__ = _refuse
    __torch_function__: ClassVar[Any] = classmethod(_refuse)

    def __cute_empty__(self, dtype: Any, shape: Sequence[Any], strides: Sequence[Any]) -> Any:
        """`runtime.outputs.empty` calls this."""
        recording = active.get()
        assert recording
        new = Placeholder(Array(dtype, tuple(shape), tuple(strides), 0, self.described.device))
        recording.allocated.append(new)
        return new


@dataclass
class Recording:
    """`launches` has each jit function as it was to be compiled, with its run-time arguments."""

    machine: Any
    launches: list[tuple[Call, list[Any]]] = field(default_factory=list)
    allocated: list[Placeholder] = field(default_factory=list)
    limits: list[tuple[Size, int]] = field(default_factory=list)


active: ContextVar[Recording | None] = ContextVar("recording", default=None)


def described(argument: Any) -> Any:
    """An operator's argument as its plan sees it."""
    if dlpack.is_array(argument):
        raise cute.ArgumentError(
            "a function that is being compiled passes the library an array of its own",
            fix="pass every array as an argument of cute.kernels.compile.",
        )
    return argument.described if isinstance(argument, Placeholder) else argument


class RecordedFunction:
    """What a plan gets in place of a compiled function."""

    def __init__(self, recording: Recording, function: Any, arguments: tuple[Any, ...]) -> None:
        self._recording, self._call = recording, Call(function, arguments, {})

    def __call__(self, *arguments: Any) -> None:
        self._recording.launches.append((self._call, [x for x in arguments if x is not None]))

    run = __call__

    def runner_for(self, *_: Any, **__: Any) -> RecordedFunction:
        return self
