"""How a tile is represented while a kernel is lowered. Most are never materialized.

Axes of extent 1 are left out of every shape here, so adding or dropping one changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any, TypeVar

from cute.core.numeric import DType, operate, select
from cute.tile.ir.register_layout import Shape

_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class Splat:
    """One scalar in every element."""

    value: Any

    @property
    def dtype(self) -> DType:
        return type(self.value)


@dataclass(frozen=True, eq=False)
class Ramp:
    """Each element is `start` plus its coordinates times `strides`."""

    dtype: DType
    start: Any
    strides: tuple[Any, ...]

    def __call__(self, at: Sequence[Any]) -> Any:
        """Run-time terms come first, so that a loop can hoist them."""
        terms = [x * step for x, step in zip(at, self.strides, strict=True) if not is_zero(step)]
        return sum(sorted(terms, key=lambda each: type(each) is int), self.start)


@dataclass(frozen=True, eq=False)
class Array(Ramp):
    """Each element is at the address that the ramp gives. `buffer` is the same for all views."""

    buffer: object = None

    @property
    def is_broadcast(self) -> bool:
        return any(map(is_zero, self.strides))

    @property
    def dense_axis(self) -> int | None:
        """The axis that is known to be contiguous."""
        steps = enumerate(self.strides)
        return next((at for at, x in steps if type(x) is int and x == bytes_of(self.dtype)), None)


@dataclass(frozen=True, eq=False)
class Ragged:
    """A loaded tile: in its tensor up to `cut` along `axis`, and from there on in a copy.

    No vector along that axis straddles the cut. From `past` on there is only the fill value, so the
    copy has just one vector of it.
    """

    inside: Array
    copy: Array
    axis: int
    cut: Any
    past: Any

    @property
    def dtype(self) -> DType:
        return self.copy.dtype

    def __call__(self, at: Sequence[Any]) -> Any:
        clamped = [*at]
        clamped[self.axis] = operate("min", at[self.axis], self.past)
        return select(at[self.axis] < self.cut, self.inside(at), self.copy(clamped))


@dataclass(eq=False)
class Expression:
    """A pointwise function, computed by each loop that reads it.

    One that `is_cached` is also stored by the first of them, and then has a `storage`.
    """

    function: str
    dtype: DType
    operands: list[View]
    is_cached: bool = False
    storage: Array | None = None


View = Splat | Ramp | Ragged | Expression


def is_zero(x: Any) -> bool:
    return type(x) is int and x == 0


def bytes_of(dtype: DType) -> int:
    return dtype.memory_bits // 8


def squeezed(items: Sequence[_Item], shape: Shape) -> tuple[_Item, ...]:
    return tuple(item for item, extent in zip(items, shape, strict=True) if extent > 1)


def extents(shape: Shape) -> Shape:
    return squeezed(shape, shape)


def spread(strides: Sequence[Any], shape: Shape) -> list[Any]:
    """`strides` for all the axes of `shape`, with 0 for each axis of extent 1."""
    given = iter(strides)
    return [next(given) if extent > 1 else 0 for extent in shape]


def dense_strides(shape: Shape, unit: int, axis: int | None = None) -> Shape:
    """Row-major, but with `axis` fastest."""
    order = sorted(range(len(shape)), key=lambda each: (each != axis, -each))
    steps = accumulate((shape[each] for each in order), mul, initial=unit)
    return tuple(step for _, step in sorted(zip(order, steps, strict=False)))


def parts(*views: View) -> Iterator[View]:
    """The views and all that they are computed from, each once."""
    pending, seen = list(views[::-1]), set[View]()
    while pending:
        top = pending.pop()
        if (top := getattr(top, "storage", None) or top) not in seen:
            seen.add(top)
            yield top
            pending += top.operands[::-1] if isinstance(top, Expression) else ()


def arrays_in(view: View) -> list[Array]:
    found = (each.copy if isinstance(each, Ragged) else each for each in parts(view))
    return [each for each in found if isinstance(each, Array)]
