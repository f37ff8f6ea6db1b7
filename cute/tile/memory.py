"""Moving tiles to and from tensors, and tiles in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias, overload

from cute.arch.operands import immediate
from cute.core import leaves, numeric, tuples
from cute.core.layout import unchecked_layout
from cute.core.numeric import (
    Boolean,
    DType,
    Int32,
    Int64,
    Integer,
    Operators,
    Scalar,
    Uint4,
    Uint8,
    adapts_to,
)
from cute.core.tensor import AddressSpace, Tensor
from cute.core.tuples import pretty_str
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.nibbles import as_bytes
from cute.dialects.ir.packing import Handle, pack
from cute.dialects.ir.types import CoordType, SharedTileType, text_of
from cute.errors import AlignmentError, ArgumentError, LayoutError, TraceError
from cute.tile.ir.register_layout import Shape
from cute.tile.packed import packed
from cute.tile.values import (
    Extents,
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
from cute.typing import Int

_MAX_STAGES = 16
Coordinates: TypeAlias = Int | Tile | Sequence[Int | Tile] | None
Bounds: TypeAlias = Int | Sequence[Int | None] | None
Mask: TypeAlias = Tile | Boolean | bool | None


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
        """Read all of the shared tile.

        Returns:
            A tile of its current contents.
        """
        return load(self)

    def store(self, x: Tile | SharedTile | Scalar) -> None:
        """Overwrite all of the shared tile.

        Args:
            x: A scalar, or a tile of the same element type that broadcasts to this shape.

        Raises:
            ArgumentError: If `x` is a tile of another element type.
        """
        store(self, x, shape=self.shape)

    @property
    def T(self) -> Tile:
        """Its current contents, with the axes reversed."""
        return self.load().T

    def __matmul__(self, other: Tile | SharedTile) -> Tile:
        return self.load() @ other

    def _operate(self, *_: Any) -> NoReturn:
        raise TraceError(
            f"the {self!r} is memory, not a value",
            fix="read it with `x.load()` or tile.load; write with `x.store(...)` or tile.store.",
        )

    __getitem__ = __setitem__ = __bool__ = _operate

    def __repr__(self) -> str:
        return f"shared {self.type}"


def shared(shape: Extents, dtype: DType) -> SharedTile:
    """Allocate a tile in shared memory.

    Args:
        shape: The extents, which are compile-time integers.
        dtype: The element type, of 8 bits or more.

    Returns:
        A `SharedTile`, whose elements are undefined until they are stored.

    Raises:
        LayoutError: If an extent is not positive, or there are more than 5 axes.
    """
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
    raise ArgumentError(
        f"the coordinate {start!r:.80} is not an integer, nor a tile of them", fix=fix
    )


def _ends(memory: Any, starts: list[Any], end: Any) -> Any:
    """The operand `end`: each bound clamped to its mode's extent, and -1 where there is none."""
    given, extents = as_sequence(end), _extents_of(memory)
    if isinstance(memory, SharedTile) or len(given) != len(extents):
        raise LayoutError(
            f"`end` cannot be {end!r:.80} for {memory!r}",
            fix="give a tensor an integer or None for each of its modes; use `mask` for a shared "
            "tile.",
        )

    def clamped(bound: Any, start: Any, extent: Any) -> Any:
        if bound is None:
            return -1
        if (leaf := None if isinstance(bound, Tile) else leaves.as_leaf(bound)) is None:
            raise ArgumentError(
                f"the bound {bound!r:.80} is not an integer",
                fix="give a scalar integer, or a `mask`.",
            )
        leaf = leaves.minimum(leaves.maximum(leaf, 0), extent)
        if numeric.facts_of(start).low >= 0:
            return leaf
        return leaves.natural(leaves.as_leaf(numeric.select(start < 0, 0, leaf)))

    ends = tuple(map(clamped, given, starts, extents))
    return pack(ends, CoordType(pretty_str(ends)))


def region_operands(
    memory: Any, at: Any, shape: Any, mask: Any, end: Any
) -> tuple[Shape, dict[str, Any]]:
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
        "end": None if end is None else _ends(memory, starts, end),
        "axes": pretty_str(tuple(axes)),
        "gathered": pretty_str(tuple(indices)),
    }


def _with_modes(tensor: Tensor) -> Tensor:
    if isinstance(tensor.shape, tuple):
        return tensor
    return tensor.with_domain(unchecked_layout((tensor.shape,), (tensor.stride,)))


def is_packed(memory: Any) -> bool:
    return isinstance(memory, Tensor) and memory.in_memory and memory.element_type.width == 4


def _in_bytes(memory: Tensor, at: Any, shape: Any, mask: Any, end: Any) -> tuple[Any, ...]:
    """The same region of a 4-bit tensor seen as bytes, and the tile's axis that is packed."""
    memory, rank = _with_modes(memory), len(_extents_of(memory))
    data = as_bytes(memory)
    pairs = memory.domain.leaves()
    mode = next(
        m for m, (e, step) in enumerate(pairs) if leaves.same(step, 1) and not leaves.same(e, 1)
    )
    starts = [0] * rank if at is None else [*as_sequence(at)]
    spans = [*as_sequence(_extents_of(memory) if shape is None else shape)]
    ends = [None] * rank if end is None else [*as_sequence(end)]
    spans = [None] * (rank - len(spans)) + spans
    if {len(pairs), len(starts), len(spans), len(ends)} != {rank} or spans[mode] is None:
        raise LayoutError(
            f"a tile of {shape} at {at} is not a region of {memory!r}",
            fix="give a coordinate for each mode, and an extent for the mode of stride 1.",
        )
    later = sum(each is not None for each in spans[mode + 1 :])
    masked = mask.shape[::-1] if isinstance(mask, Tile) else ()
    for items in (starts, spans, ends):
        leaf = None if isinstance(items[mode], Tile) else leaves.as_leaf(items[mode])
        is_even = leaf is not None and leaves.divisor(leaf) % 2 == 0
        if not (is_even or items[mode] is None) or masked[later : later + 1] > (1,):
            raise AlignmentError(
                f"this access may take half of a byte of {memory!r}",
                fix="along the mode of stride 1, use an even start, extent and end, and no mask or "
                "indices; promise that a run-time number is even with cute.assume.",
            )
        items[mode] = leaf if leaf is None else leaves.floordiv(leaf, 2)
    return data, starts, spans, None if end is None else ends, -1 - later


def stage_count(stages: Any) -> int:
    return immediate(stages, "`stages`", range(1, _MAX_STAGES + 1))


@overload
def load(
    source: Tensor | SharedTile,
    at: Coordinates,
    shape: tuple[()],
    *,
    mask: Mask = None,
    end: Bounds = None,
    rows: int | Integer | None = None,
    fill: Scalar = 0,
    evict_first: bool = False,
    prefetch: bool = True,
    stages: int | None = None,
) -> Any: ...
@overload
def load(
    source: Tensor | SharedTile,
    at: Coordinates = None,
    shape: Bounds = None,
    *,
    mask: Mask = None,
    end: Bounds = None,
    rows: int | Integer | None = None,
    fill: Scalar = 0,
    evict_first: bool = False,
    prefetch: bool = True,
    stages: int | None = None,
) -> Tile: ...
def load(
    source: Tensor | SharedTile,
    at: Coordinates = None,
    shape: Bounds = None,
    *,
    mask: Mask = None,
    end: Bounds = None,
    rows: int | Integer | None = None,
    fill: Scalar = 0,
    evict_first: bool = False,
    prefetch: bool = True,
    stages: int | None = None,
) -> Any:
    """Read a tile from a tensor or a `SharedTile`. Elements out of bounds are filled in.

    Args:
        source: A tensor in global or shared memory, or a `SharedTile`.
        at: The coordinates of the first element, one for each mode; by default, zeros. To gather,
            pass a tile of integers as a coordinate: it gives each element's index in that mode. A
            one-dimensional index tile runs along the result's axis for that mode, if there is one.
            Other index tiles broadcast to the result, which may then have more axes than `source`
            has modes.
        shape: A compile-time extent for each of the last modes, or None to take a single index of
            that mode. By default it is the shape of the index tiles, if they give every axis, and
            otherwise that of `source`.
        mask: A Boolean tile that broadcasts to `shape`. Only elements where it is true are read.
        end: An integer or None for each mode. The tensor is treated as ending there, as at the end
            of one sequence in a packed batch. Unlike a mask, this keeps TMA and vector accesses. In
            a mode that has a bound, a tile that starts below 0 is wholly outside.
        rows: Only this many of the tile's first rows are needed, and the others may hold anything.
            If the count follows from the kernel's arguments alone, and the tile is only the
            transposed B of GEMMs, Hopper neither loads nor multiplies most of the others.
        fill: The scalar for elements that are outside `source` or masked.
        evict_first: Hint that the data is read only once. A TMA load then evicts it from L2 first.
        prefetch: If False, a pipelined loop does not start this load early, and it goes straight to
            registers. That suits a small table that is in L1.
        stages: The most buffers that TMA fills for this load, if that is fewer than its pipelined
            loop has. That saves shared memory on a tile that each iteration holds only briefly.

    Returns:
        A tile with the element type of `source`, or a scalar if `shape` has no extents.

    Raises:
        ArgumentError: If `source` is in registers, or a coordinate is not an integer.
        LayoutError: If `at` or `shape` does not match the modes of `source`, or an extent is not
            known at compile time.
        AlignmentError: If an access to 4-bit elements may take half of a byte.

    Example:
        >>> @cute.kernel
        ... def shift(x, y):
        ...     tile.store(y, tile.load(x, at=2, shape=4, fill=-1), at=0)
        >>> shift(np.arange(4), y := np.zeros(4, int)).launch(block=32)
        >>> y
        array([ 2,  3, -1, -1])
    """
    check_scalar(fill, "`fill`", "choose afterwards with tile.where; or leave it out, for 0.")
    if isinstance(source, Tensor) and is_packed(source):
        data, at, shape, end, axis = _in_bytes(source, at, shape, mask, end)
        code = Uint8(source.element_type(fill).bitcast(Uint4))
        byte = int(code) * 0x11 if code.is_constant else code * 0x11
        hints: dict[str, Any] = {"evict_first": evict_first, "prefetch": prefetch, "stages": stages}
        loaded = load(data, at, shape, mask=mask, end=end, fill=byte, **hints)
        return packed(loaded, source.element_type, axis)
    dimensions, region = region_operands(source, at, shape, mask, end)
    region["rows"] = None if rows is None else _row_count(rows)
    is_zero = repr(numeric.python_number(fill)) in ("0", "0.0", "False")
    other = None if is_zero else value_of(fill, source.element_type)
    region |= {"fill": other, "evict_first": bool(evict_first)}
    optional: dict[str, Any] = {} if prefetch else {"stays": True}
    if stages is not None:
        optional["most_stages"] = stage_count(stages)
    return make("load", source.element_type, dimensions, **region, optional=optional).or_scalar()


def _row_count(rows: Any) -> Any:
    if not isinstance(rows, int | Integer):
        raise ArgumentError(
            f"`rows` must be an integer, not {rows!r:.80}",
            fix="pass a count; or a `mask`, to choose single elements.",
        )
    return value_of(Int32(numeric.operate("min", Int64(rows), Int32.limits.high)), Int32)


def store_operands(
    target: Any, x: Any, at: Any, shape: Any, mask: Any, end: Any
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
    _extents_of(target)
    dtype = target.element_type
    if isinstance(x, Tile) and not adapts_to(x.dtype, dtype):
        raise ArgumentError(
            f"cannot write the {x!r} into elements of {dtype}",
            fix=f"convert it with `.to(cute.{dtype})`.",
        )
    if is_packed(target):
        target, at, shape, end, axis = _in_bytes(target, at, shape, mask, end)
        whole = [each for each in shape if each is not None]
        whole[axis] *= 2
        x, dtype = as_tile(x, dtype, tuple(whole)).bitcast(Uint8, axis), Uint8
    dimensions, region = region_operands(target, at, shape, mask, end)
    tile = as_tile(x, dtype, dimensions)
    return dimensions, {**region, "x": tile.value}


def store(
    target: Tensor | SharedTile,
    x: Tile | SharedTile | Scalar,
    at: Coordinates = None,
    shape: Bounds = None,
    *,
    mask: Mask = None,
    end: Bounds = None,
    evict_first: bool = False,
) -> None:
    """Write a tile or a scalar to a tensor or a `SharedTile`. Elements out of bounds are dropped.

    Args:
        target: A tensor in global or shared memory, or a `SharedTile`.
        x: A tile with the element type of `target`, or a scalar.
        at: The coordinates of the first element, as for `load`. Tiles of indices scatter.
        shape: The region's extents, as for `load`; by default, those of `x`.
        mask: A Boolean tile that broadcasts to `shape`. Only elements where it is true are written.
        end: Where the tensor is treated as ending, as for `load`.
        evict_first: Hint that the data is not needed soon. A TMA store then evicts it from L2
            first.

    Raises:
        ArgumentError: If `x` is a tile of another element type.
        LayoutError: If `at` or `shape` does not match the modes of `target`.

    Example:
        >>> @cute.kernel
        ... def number_row(x):
        ...     tile.store(x, tile.iota(8) + 1, at=(1, 0))  # The row has room for three.
        >>> number_row(x := np.zeros((2, 3), np.int32)).launch(block=32)
        >>> x.tolist()
        [[0, 0, 0], [1, 2, 3]]
    """
    block_threads()
    region = store_operands(target, x, at, shape, mask, end)[1]
    current().emit("tile.store", **region, evict_first=bool(evict_first))
