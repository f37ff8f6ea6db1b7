"""Moving tiles to and from tensors, and tiles in shared memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from cute.arch.atomics import check_atomic
from cute.core import leaves, modes, numeric, tuples
from cute.core.layout import Layout, unchecked_layout
from cute.core.numeric import Boolean, DType, Int32, Int64, Integer, Numeric, Operators, adapts_to
from cute.core.tensor import AddressSpace, Tensor
from cute.core.tuples import pretty_str
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.packing import Handle, pack
from cute.dialects.ir.types import CoordType, SharedTileType, text_of
from cute.errors import AlignmentError, ArgumentError, LayoutError, TraceError
from cute.tensor import check_pointer
from cute.tile.ir.register_layout import Shape
from cute.tile.values import (
    Tile,
    as_sequence,
    as_tile,
    block_threads,
    check_scalar,
    common_shape,
    is_scalar,
    make,
    tile_type,
)


class SharedTile(Handle, Operators, holds=SharedTileType):
    """An array in shared memory, which `load` and `store` take in place of a tensor.

    The compiler chooses its layout, places the barriers, and reuses its memory after its last use.
    """

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    @property
    def shape(self) -> Shape:
        """The extent of each axis."""
        shape: Shape = self.type.shape
        return shape

    @property
    def dtype(self) -> DType:
        """The element type."""
        dtype: DType = self.type.dtype
        return dtype

    element_type = dtype

    def load(self) -> Tile:
        """Its current contents, as a tile."""
        whole: Tile = load(self)
        return whole

    def store(self, x: Any) -> None:
        """Replace all of it with a tile or a scalar."""
        store(self, x, shape=self.shape)

    @property
    def T(self) -> Tile:
        """Its current contents, with the axes reversed."""
        return self.load().T

    def __matmul__(self, other: Any) -> Any:
        return self.load() @ other

    def _operate(self, *_: Any) -> NoReturn:
        raise TraceError(
            f"the {self!r} is memory, not a value",
            fix="read it with `x.load()` or tile.load; write with `x.store(...)` or tile.store.",
        )

    __getitem__ = __setitem__ = __bool__ = _operate

    def __repr__(self) -> str:
        return f"shared {self.type}"


def shared(shape: Any, dtype: DType) -> SharedTile:
    """A new tile in shared memory. Its elements start undefined."""
    block_threads()
    kind = SharedTileType(dtype, tile_type(dtype, shape).shape or (1,))
    return SharedTile(current().emit("tile.alloc_shared", text_of(kind)), kind)


def _extents_of(memory: Any) -> tuple[Any, ...]:
    if isinstance(memory, SharedTile):
        return memory.shape
    if (
        not (isinstance(memory, Tensor) and memory.in_memory)
        or memory.memspace is AddressSpace.rmem
    ):
        raise ArgumentError(
            f"a block cannot load or store the {type(memory).__name__} {memory!r:.80}",
            fix="pass a tensor in global or shared memory, or a tile.shared; for each thread's own "
            "registers, use tile.from_threads.",
        )
    return tuple(tuples.product_each(tuples.modes(memory.shape)))


def _gathered_shape(at: Any) -> Shape | None:
    """The shape of the index tiles in `at`, if they give a coordinate along every axis."""
    starts = as_sequence(at)
    if not any(isinstance(each, Tile) for each in starts):
        return None
    rank = max(len(each.shape) for each in starts if isinstance(each, Tile))
    return common_shape(starts) if all(isinstance(x, Tile) for x in starts[-rank:]) else None


def _check_coordinate(start: Any) -> None:
    if isinstance(start, Tile):
        if issubclass(start.dtype, Integer) and start.dtype is not Boolean:
            return
        fix = "convert it with `.to(cute.Int32)`; or pass a condition as `mask`."
    elif leaves.as_leaf(start) is not None:
        return
    elif start is None or isinstance(start, slice):
        fix = "give the first element's coordinates in `at`, and the extents in `shape`."
    else:
        fix = "divide with `//`, or convert with `.to(cute.Int32)`."
    raise ArgumentError(f"the coordinate {start!r:.80} is no integer, nor a tile of them", fix=fix)


def _region(memory: Any, at: Any, shape: Any, mask: Any) -> tuple[Shape, dict[str, Any]]:
    """A tile's shape, and the arguments of an op that say where it lies in `memory`."""
    extents = _extents_of(memory)
    starts = [0] * len(extents) if at is None else list(as_sequence(at))
    for start in starts:
        _check_coordinate(start)
    spans = as_sequence(_gathered_shape(at) or extents if shape is None else shape)
    gathers = any(isinstance(each, Tile) for each in starts)
    if len(starts) != len(extents) or (len(spans) > len(extents) and not gathers):
        raise LayoutError(
            f"{memory!r} has {len(extents)} modes, but `at` has {len(starts)} "
            f"and the tile {len(spans)}",
            fix="give `at` a coordinate in each mode, and the tile no more modes than that.",
        )
    spans = (None,) * (len(extents) - len(spans)) + spans
    if not all(
        each is None or not leaves.is_integer(each) or tuples.is_static_leaf(each) for each in spans
    ):
        for each in spans:
            if isinstance(each, Integer) and not each.is_constant:
                each.value.needed_at_compile_time()
        raise LayoutError(
            f"a tile cannot have the run-time shape {pretty_str(spans)}",
            fix="give a `shape` of constants. It may reach past the tensor's edges.",
        )
    dimensions = tile_type(memory.element_type, [each for each in spans if each is not None]).shape
    numbers = iter(range(len(dimensions)))
    axes = [-1 if each is None else next(numbers) for each in spans][-len(extents) :]
    indices: dict[int, Tile] = {}
    for mode, (start, axis) in enumerate(zip(starts, axes, strict=True)):
        if isinstance(start, Tile):
            lies_along = len(start.shape) == 1 and axis >= 0
            later = [1] * (len(dimensions) - axis - 1)
            indices[mode], start = start.reshape(-1, *later) if lies_along else start, 0
        starts[mode] = leaves.as_leaf(start)
    is_narrow = all(each.dtype.limits.within(Int32.limits) for each in indices.values())  # type: ignore[attr-defined]
    return dimensions, {
        "memory": memory.value if isinstance(memory, SharedTile) else pack(_with_modes(memory)),
        "at": pack(tuple(starts), CoordType(pretty_str(tuple(starts)))),
        "indices": [
            as_tile(each, Int32 if is_narrow else Int64, dimensions).value
            for each in indices.values()
        ],
        "mask": None if mask is None else as_tile(mask, Boolean, dimensions).value,
        "axes": pretty_str(tuple(axes)),
        "gathered": pretty_str(tuple(indices)),
    }


def _with_modes(tensor: Tensor) -> Tensor:
    if isinstance(tensor.shape, tuple):
        return tensor
    return tensor.with_domain(unchecked_layout((tensor.shape,), (tensor.stride,)))


def load(
    source: Any,
    at: Any = None,
    shape: Any = None,
    *,
    mask: Any = None,
    fill: Any = 0,
    evict_first: bool = False,
) -> Any:
    """The tile of `shape` whose first element is ``source[at]``; by default, all of `source`.

    `shape` has an extent for each of the last modes, or None for a mode that `at` just picks from.
    With no extents this gives a scalar. Elements outside `source`, or where `mask` is false, are
    `fill`.

    A tile of integers in `at` gathers: it gives each element's coordinate in that mode. A
    one-dimensional index tile lies along that mode's extent, if it has one; others broadcast to the
    result, which may then have more axes than `source` has modes. Where they give every axis,
    `shape` is by default theirs.

    `evict_first` says that the data is not needed again, so that TMA lets it leave L2 first.
    """
    check_scalar(fill, "`fill`", "choose afterwards with tile.where; or leave it out, for 0.")
    dimensions, region = _region(source, at, shape, mask)
    is_zero = repr(numeric.python_number(fill)) in ("0", "0.0", "False")
    other = None if is_zero else value_of(fill, source.element_type)
    region |= {"fill": other, "evict_first": bool(evict_first)}
    return make("load", source.element_type, dimensions, **region).or_scalar()


def _store_operands(
    target: Any, x: Any, at: Any, shape: Any, mask: Any
) -> tuple[Shape, dict[str, Any]]:
    x = x.load() if isinstance(x, SharedTile) else x
    if not (isinstance(x, Tile) or is_scalar(x)):
        raise ArgumentError(
            f"what is written must be a tile or a scalar, not {x!r:.80}",
            fix="pass the target, the tile, and then `at`; read a tensor with tile.load first.",
        )
    if shape is None and isinstance(x, Tile):
        shape = x.shape
    elif shape is None and at is not None:
        shape = _gathered_shape(at) or ()
    dimensions, region = _region(target, at, shape, mask)
    dtype = target.element_type
    if isinstance(x, Tile) and not adapts_to(x.dtype, dtype):
        raise ArgumentError(
            f"cannot write the {x!r} into elements of {dtype}",
            fix=f"convert it with `.to(cute.{dtype})`.",
        )
    tile = as_tile(x, dtype, dimensions)
    return dimensions, {**region, "x": tile.value}


def store(
    target: Any,
    x: Any,
    at: Any = None,
    shape: Any = None,
    *,
    mask: Any = None,
    evict_first: bool = False,
) -> None:
    """Write a tile or a scalar where `load` would read. `shape` is by default that of `x`.

    Elements outside `target`, or where `mask` is false, are dropped. See `load` for the rest.
    """
    block_threads()
    region = _store_operands(target, x, at, shape, mask)[1]
    current().emit("tile.store", **region, evict_first=bool(evict_first))


def _atomic(function: str, meaning: str) -> Callable[..., Any]:
    def atomic(target: Any, x: Any, at: Any = None, shape: Any = None, *, mask: Any = None) -> Any:
        dimensions, region = _store_operands(target, x, at, shape, mask)
        check_atomic(function, target.element_type)
        return make(
            "atomic", target.element_type, dimensions, **region, function=function
        ).or_scalar()

    atomic.__name__ = atomic.__qualname__ = f"atomic_{function}"
    atomic.__doc__ = (
        f"As `store`, but each element atomically becomes {meaning}.\n\n"
        "It returns the old values, and 0 for elements that are dropped."
    )
    return atomic


atomic_add = _atomic("add", "its sum with that of `x`")
atomic_max = _atomic("max", "the greater of it and that of `x`")
atomic_min = _atomic("min", "the lesser of it and that of `x`")


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, with the promise that its rows start and end on 16-byte boundaries.

    Rows are along its mode of stride 1. Vector accesses and TMA need this to be known. A plain call
    finds it out by itself, so this is for `cute.compile`. Call it in host code, where each call
    checks it.
    """
    current().check_on_host("tile.aligned")
    pointer = check_pointer(getattr(tensor, "iterator", None), "the iterator of `tensor`")
    width = current().target.vector_bytes
    layout, unit = tensor.layout, width // pointer.type.element_bytes
    pairs = layout.leaves() if isinstance(layout, Layout) else []
    rows = [(leaves.same(e, 1), -at) for at, (e, step) in enumerate(pairs) if leaves.same(step, 1)]
    fix = f"pass contiguous rows of a multiple of {unit} elements; or leave out tile.aligned."
    if not rows:
        raise AlignmentError(f"no mode of {tensor} has the stride 1", fix=fix)
    row, is_empty = -min(rows)[1], modes.size(tensor) == 0

    def checked(leaf: Any, or_else: Any) -> Any:
        message = f"the rows of the layout {{}} of {pointer.dtype} are not {width}-byte aligned"
        numeric.require((leaf % unit == 0) | or_else, AlignmentError, message, layout, fix=fix)
        return leaf // unit * unit if leaves.divisor(leaf) % unit else leaf  # Now provably aligned.

    shape = [checked(e, is_empty) if at == row else e for at, (e, _) in enumerate(pairs)]
    stride = [
        s if at == row else checked(s, (e == 1) | is_empty) for at, (e, s) in enumerate(pairs)
    ]
    address: Numeric = pointer.toint()
    message = f"the tensor starts {{}} bytes past a {width}-byte boundary"
    numeric.require(address % width == 0, AlignmentError, message, address % width, fix=fix)
    start = pointer.cast(replace(pointer.type, alignment=max(pointer.alignment, width)))
    trees = (tuples.unflatten(each, layout.shape) for each in (shape, stride))
    return Tensor(start, unchecked_layout(*trees))
