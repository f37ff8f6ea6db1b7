"""A sweep is one loop nest that reads a tile, and evaluates its fused expression on the way."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, TypeGuard

from cute.core.numeric import Boolean, DType, Uint8, operate
from cute.core.tuples import round_up
from cute.dialects.ir.builder import current
from cute.dialects.ir.types import VectorType, text_of
from cute.dialects.ir.vectors import TensorSSA, full
from cute.dialects.lowering.memory import stored_as
from cute.dialects.targets import native as c
from cute.tile.backends.cpu import functions
from cute.tile.backends.cpu.loops import sweep
from cute.tile.backends.cpu.prefetching import LINE_BYTES, Fetcher, Prefetcher, in_rows
from cute.tile.backends.cpu.processor import Processor
from cute.tile.backends.cpu.values import (
    Array,
    Expression,
    Ragged,
    Splat,
    View,
    arrays_in,
    bytes_of,
    dense_strides,
    is_zero,
    parts,
)
from cute.tile.ir.register_layout import Coordinates, Shape

_VECTORS_AT_ONCE = 4
"""Enough to hide the latency of an addition."""
_STEPS_OF_A_FUNCTION, _STEPS_PER_STREAM = 12, 4
_LANES_BY_ELEMENT = 4
_MAX_BLOCK_ROWS = 16


@dataclass
class Workspace:
    """A core's scratch memory, from `start` on. `work` estimates a block's vector instructions.

    `prefetchers` are those of the transfers beside the current op that no sweep has taken yet.
    """

    processor: Processor
    start: Any
    used: int = 0
    work: int = 0
    prefetchers: list[Prefetcher] = field(default_factory=list)

    def fetchers(self, shape: Shape, axis: int, limit: int) -> list[Fetcher]:
        """Later transfers come first: a store's tile is still wanted in this iteration."""
        taken = [x for x in self.prefetchers[::-1] if x.shape == in_rows(shape, axis)][:limit]
        self.prefetchers[:] = [each for each in self.prefetchers if each not in taken]
        return [each.fetcher(axis) for each in taken]

    def allocate(self, size: int) -> Any:
        """Allocate bytes. A cache line of padding keeps buffers out of each other's cache sets."""
        offset, self.used = self.used, self.used + round_up(size, LINE_BYTES) + LINE_BYTES
        return self.start + offset

    def array(self, dtype: DType, shape: Shape, axis: int | None = None) -> Array:
        item = bytes_of(dtype)
        return Array(
            dtype, self.allocate(prod(shape) * item), dense_strides(shape, item, axis), object()
        )


def read(address: Any, dtype: DType, lanes: int | None = None) -> Any:
    return c.load(address, stored_as(dtype), lanes).to(dtype)


def write(address: Any, values: Any) -> None:
    c.store(address, values.to(Uint8) if values.dtype is Boolean else values)


def as_vector(x: Any, lanes: int) -> TensorSSA:
    return x if isinstance(x, TensorSSA) else full(lanes, x, type(x))


def steps_of(dtype: DType, lanes: int, step: int) -> TensorSSA:
    kind = VectorType(dtype, lanes)
    numbers = f"dense<{[lane * step for lane in range(lanes)]}> : {text_of(kind)}"
    return TensorSSA(current().pure("arith.constant", text_of(kind), value=numbers), kind)


def best_axis(view: View, shape: Shape) -> int | None:
    """The axis to vectorize along."""
    whole = (x for x in arrays_in(view) if not x.is_broadcast)
    dense = (x.dense_axis for x in whole if x.dense_axis is not None)
    return next(dense, len(shape) - 1) if shape else None


class Reader:
    """Reads vectors along `axis` from a tile, and from `others` of its shape.

    An array that is contiguous along another axis is copied first. If it `is_whole`, the sweep will
    read every element, and so can store the expressions that are cached. It prefetches as many
    tiles as its work can hide; if it `is_last`, all that remain.
    """

    def __init__(
        self,
        space: Workspace,
        view: View,
        shape: Shape,
        axis: int | None,
        *others: View,
        is_whole: bool = False,
        is_last: bool = False,
    ) -> None:
        self._views, self._axis, made_of = (view, *others), axis, list(parts(view, *others))
        expressions = [each for each in made_of if isinstance(each, Expression)]
        self._copies = {each: _along(space, each, shape, axis) for each in made_of}
        steps = sum(_STEPS_OF_A_FUNCTION if "." in each.function else 1 for each in expressions)
        streams = len(space.prefetchers) if is_last else steps // _STEPS_PER_STREAM
        self._fetchers = [] if axis is None else space.fetchers(shape, axis, streams)
        self._storing = {each for each in expressions if each.is_cached and is_whole}
        for each in expressions:
            each.storage = space.array(each.dtype, shape, axis) if each in self._storing else None
        widest = max(4, *(bytes_of(each.dtype) for each in made_of))
        self.lanes = _VECTORS_AT_ONCE * space.processor.vector_bytes // widest
        if any(functions.is_scalarized(each.function, each.dtype) for each in expressions):
            self.lanes = _LANES_BY_ELEMENT
        space.work += prod(shape) * len(made_of) * _VECTORS_AT_ONCE // self.lanes

    def __call__(self, at: Coordinates, lanes: int) -> TensorSSA:
        return self.each(at, lanes)[0]

    def each(self, at: Coordinates, lanes: int) -> list[TensorSSA]:
        known: dict[View, Any] = {}
        for fetch in self._fetchers:
            fetch([at], lanes)

        def value(view: View) -> Any:
            if view not in known:
                known[view] = compute(view)
            return known[view]

        def compute(view: View) -> Any:
            if not isinstance(view, Expression):
                return self._leaf(self._copies.get(view, view), at, lanes)
            if view.storage and view not in self._storing:
                return value(view.storage)
            first, *rest = map(value, view.operands)
            made = functions.apply(view.function, view.dtype, [as_vector(first, lanes), *rest])
            if view.storage:
                write(view.storage(at), made)
            return made

        return [as_vector(value(view), lanes) for view in self._views]

    def _leaf(self, view: Any, at: Coordinates, lanes: int) -> Any:
        if isinstance(view, Splat):
            return view.value
        if isinstance(view, Ragged):
            return read(view(at), view.dtype, lanes)
        step = 0 if self._axis is None else view.strides[self._axis]
        if isinstance(view, Array):
            return read(view(at), view.dtype, None if is_zero(step) else lanes)
        return view.dtype(view(at)) + steps_of(view.dtype, lanes, step)


def is_transposed(view: View, axis: int | None) -> TypeGuard[Array]:
    """Whether a transposition is all that it takes to have vectors along `axis`."""
    return isinstance(view, Array) and view.dense_axis not in (None, axis) and not view.is_broadcast


def assign(space: Workspace, target: Array, view: View, shape: Shape) -> None:
    axis = target.dense_axis
    if is_transposed(view, axis):
        return _transpose(space, target, view, shape)
    reader = Reader(space, view, shape, axis, is_whole=True)
    return sweep(shape, axis, reader.lanes, lambda at, lanes: write(target(at), reader(at, lanes)))


def stored(space: Workspace, view: View, shape: Shape, axis: int | None) -> Array:
    assign(space, made := space.array(view.dtype, shape, axis), view, shape)
    return made


def in_memory(space: Workspace, view: View, shape: Shape) -> Array:
    return stored(space, view, shape, best_axis(view, shape))


def folded(space: Workspace, view: View, shape: Shape) -> View:
    """A tile of one element, or of one value, is computed at once."""
    is_uniform = isinstance(view, Expression) and all(isinstance(x, Splat) for x in view.operands)
    if isinstance(view, Splat) or (shape and not is_uniform):
        return view
    return Splat(Reader(space, view, (), None)([], 1)[0])


def _along(space: Workspace, view: View, shape: Shape, axis: int | None) -> View:
    """The view, or a copy from which vectors can be read along `axis`."""
    if isinstance(view, Ragged) and axis not in (None, view.axis):
        view = stored(space, view, shape, view.axis)
    if axis is None or not isinstance(view, Array) or is_zero(view.strides[axis]):
        return view
    return view if axis == view.dense_axis else _transposed(space, view, shape, axis)


def _transposed(space: Workspace, source: Array, shape: Shape, axis: int) -> Array:
    """A copy that is dense along `axis`. What is broadcast is copied once."""
    steps = source.strides
    own = tuple(1 if is_zero(step) else extent for step, extent in zip(steps, shape, strict=True))
    made = space.array(source.dtype, own, axis)
    pairs = zip(made.strides, own, strict=True)
    made = replace(made, strides=tuple(step * (extent > 1) for step, extent in pairs))
    if source.dense_axis is None:
        sweep(own, None, 1, lambda at, _: write(made(at), read(source(at), source.dtype)))
    else:
        _transpose(space, made, source, own)
    return made


def _transpose(space: Workspace, target: Array, source: Array, shape: Shape) -> None:
    """Transpose in squares that fit the registers. The last along an axis may overlap another."""
    down, across, item = target.dense_axis, source.dense_axis, bytes_of(source.dtype)
    assert down is not None and across is not None
    limit = min(shape[down], shape[across], space.processor.vector_bytes // max(item, 4))
    side = 1 << min(limit, _MAX_BLOCK_ROWS).bit_length() - 1
    counts = [-(-n // side) if axis in (down, across) else n for axis, n in enumerate(shape)]
    space.work += prod(shape) * 4 // side
    fetchers = space.fetchers(shape, down, 1) if side * item >= LINE_BYTES // 2 else []

    def square(at: Coordinates, _: int) -> None:
        for axis in (down, across):
            at[axis] *= side
            if shape[axis] % side:
                at[axis] = operate("min", at[axis], shape[axis] - side)
        first, step, dtype = source(at), source.strides[down], stored_as(source.dtype)
        rows = _transposed_square([c.load(first + row * step, dtype, side) for row in range(side)])
        for row, values in enumerate(rows):
            c.store(target(at) + row * target.strides[across], values)
        starts = ([x + n * (axis == across) for axis, x in enumerate(at)] for n in range(side))
        for fetch in fetchers:
            fetch(starts, side)

    sweep(tuple(counts), across, 1, square)


def _transposed_square(rows: list[TensorSSA]) -> list[TensorSSA]:
    """Swap the two off-diagonal blocks of the square, then those of its quarters, and so on."""
    side, size = len(rows), len(rows) // 2
    while size:
        masks = [
            [lane - size + side + half if lane & size else lane + half for lane in range(side)]
            for half in (0, size)
        ]
        rows = [
            _shuffled(rows[row & ~size], rows[row | size], masks[bool(row & size)])
            for row in range(side)
        ]
        size //= 2
    return rows


def _shuffled(a: TensorSSA, b: TensorSSA, lanes: list[int]) -> TensorSSA:
    mask = f"array<i64: {', '.join(map(str, lanes))}>"
    return TensorSSA(
        current().pure("vector.shuffle", a.value.type, a.value, b.value, mask=mask), a.type
    )
