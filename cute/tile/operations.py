"""Making tiles, multiplying them, looping over them, and handing them to threads."""

from __future__ import annotations

from math import prod
from typing import Any, overload

from cute.atom.copy import TiledCopy
from cute.atom.mma import TiledMma
from cute.core import modes, numeric
from cute.core.layout import Layout, concatenate, from_leaves
from cute.core.numeric import Boolean, DType, Int32, Numeric, Scalar
from cute.core.tensor import Tensor
from cute.dialects.ir.builder import current
from cute.dialects.ir.definitions import ALTERNATE, OVERLAP, STAGES
from cute.dialects.ir.reductions import ReductionOp, combine
from cute.dialects.ir.types import VectorType, text_of
from cute.dialects.ir.vectors import TensorSSA
from cute.errors import ArgumentError, LayoutError
from cute.frontend.control.loops import Range
from cute.tile.ir.register_layout import RegisterLayout, Shape, digits, weighted
from cute.tile.memory import SharedTile, stage_count
from cute.tile.values import (
    Extents,
    Tile,
    block_threads,
    check_tile,
    common_type,
    full,
    make,
    pointwise,
    tile_type,
)
from cute.typing import Int


def zeros(shape: Extents, dtype: DType | None = None) -> Tile:
    """Make a tile of zeros.

    Args:
        shape: The extents, which are compile-time integers.
        dtype: The element type. By default it is that of ``full(shape, 0.0)``, usually `Float32`.

    Returns:
        A tile of `shape`.
    """
    return full(shape, 0.0, dtype)


def iota(extent: int) -> Tile:
    """Make the tile 0, 1, ..., ``extent - 1``, as `numpy.arange` does.

    Args:
        extent: The number of elements, a compile-time integer.

    Returns:
        A one-dimensional `Int32` tile.
    """
    return make("iota", Int32, (extent,))


def _extreme(op: ReductionOp, a: Any, b: Any) -> Any:
    dtype = common_type((a, b))
    if not dtype.has_arithmetic:
        numeric.refuse_arithmetic(dtype)
    if not (isinstance(a, Tile) or isinstance(b, Tile)):
        return combine(op, dtype(a), dtype(b))
    return pointwise(op.value, dtype, (a, dtype), (b, dtype))


@overload
def maximum(a: Tile, b: Tile | Scalar) -> Tile: ...
@overload
def maximum(a: Scalar, b: Tile) -> Tile: ...
@overload
def maximum(a: Scalar, b: Scalar) -> Any: ...
def maximum(a: Tile | Scalar, b: Tile | Scalar) -> Any:
    """Take the greater of each pair of elements. NaNs propagate.

    Args:
        a: A tile or a scalar.
        b: Another, which broadcasts with `a`.

    Returns:
        A tile of their common type, or a scalar if both are scalars.

    Raises:
        LayoutError: If the shapes do not broadcast.
    """
    return _extreme(ReductionOp.MAX, a, b)


@overload
def minimum(a: Tile, b: Tile | Scalar) -> Tile: ...
@overload
def minimum(a: Scalar, b: Tile) -> Tile: ...
@overload
def minimum(a: Scalar, b: Scalar) -> Any: ...
def minimum(a: Tile | Scalar, b: Tile | Scalar) -> Any:
    """Take the lesser of each pair of elements. NaNs propagate.

    Args:
        a: A tile or a scalar.
        b: Another, which broadcasts with `a`.

    Returns:
        A tile of their common type, or a scalar if both are scalars.

    Raises:
        LayoutError: If the shapes do not broadcast.
    """
    return _extreme(ReductionOp.MIN, a, b)


def _value(x: Any, role: str) -> Tile:
    return x.load() if isinstance(x, SharedTile) else check_tile(x, role)


def all_gather(x: Tile) -> Tile:
    """Collect a tile from every block of the cluster. All the blocks must call it equally often.

    Args:
        x: This block's tile.

    Returns:
        The tiles of all the blocks, stacked along a new first axis in rank order. With no cluster
        it is ``x[None]``.
    """
    x = _value(x, "`x`")
    blocks = prod(current().scope.function.cluster or ())
    if blocks == 1:
        return x.reshape(1, *x.shape)
    if x.dtype.width < 32:  # Blocks send each other whole words.
        bits = x if x.dtype is Boolean else x.bitcast(numeric.DTYPES[f"u{x.dtype.width}"])
        gathered = all_gather(bits.to(Int32)).to(bits.dtype)
        return gathered if bits is x else gathered.bitcast(x.dtype)
    return make("all_gather", x.dtype, (blocks, *x.shape), x=x)


def pipelined(
    *bounds: Int, stages: int = 2, overlap: bool = False, alternate: bool = False
) -> Range:
    """Make a ``range`` whose loop is software-pipelined, so that its loads run ahead.

    The options change only the speed and the memory that is used, never a result. `overlap` and
    `alternate` are for a loop with several GEMMs, on Hopper.

    Args:
        *bounds: One to three integers, as for ``range``. They may be run-time values.
        stages: How many buffers each load has, from 1 to 16.
        overlap: Run the last GEMM concurrently with the work that follows the next iteration's
            first GEMM.
        alternate: Let the warpgroups issue their GEMMs alternately (ping-pong).

    Returns:
        A range to use in a ``for`` statement.

    Raises:
        ArgumentError: If a bound is not an integer, or `stages` is out of range.

    Example:
        >>> @cute.kernel
        ... def column_sums(x, out):
        ...     total = tile.zeros((64,), cute.Float32)
        ...     for step in tile.pipelined(cute.ceil_div(x.shape[0], 32), stages=3):
        ...         total += tile.load(x, (step * 32, 0), (32, 64)).sum(axis=0)
        ...     tile.store(out, total, 0)
        >>> x, out = np.ones((100, 2), np.float32), np.zeros(2, np.float32)
        >>> column_sums(x, out).launch(block=128)
        >>> out.tolist()
        [100.0, 100.0]
    """
    loop = Range(*bounds, unroll=1)
    loop.attributes[STAGES] = str(stage_count(stages))
    loop.attributes |= {
        name: "1" for name, on in {OVERLAP: overlap, ALTERNATE: alternate}.items() if on
    }
    return loop


def _partitioned(tiled: TiledMma | TiledCopy, shape: Shape) -> Layout:
    """The thread-value layout of what each thread's partition would hold."""
    whole = Tensor(0, Layout(shape))
    slices = [tiled.get_slice(thread) for thread in range(tiled.thread_count)]
    partitions = [
        x.partition_C(whole) if isinstance(x, TiledMma) else x.partition_S(whole) for x in slices
    ]
    steps = [(d.extent, partitions[at].iterator) for at, d in weighted(digits(tiled.thread_count))]
    threads = from_leaves(steps)
    is_linear = all(threads(at) == partition.iterator for at, partition in enumerate(partitions))
    return concatenate([threads if is_linear else Layout(1), partitions[0].domain])


def _thread_values(layout: Any, shape: Shape) -> Layout:
    found = _partitioned(layout, shape) if isinstance(layout, TiledMma | TiledCopy) else layout
    if not (
        isinstance(found, Layout)
        and modes.rank(found) == 2
        and modes.is_static(found)
        and modes.size(found, 0) == block_threads()
        and RegisterLayout.of(found, shape)
    ):
        raise LayoutError(
            f"{layout!s:.200} does not distribute a tile of {shape} over {block_threads()} threads",
            fix="give a layout from (thread, value) to column-major indices that reaches each "
            "element, and none twice in one thread; or a tiled MMA or copy that divides the tile.",
        )
    return found


def pin(x: Tile, layout: Layout | TiledMma | TiledCopy) -> Tile:
    """Fix the register layout of a tile. It propagates to the tiles that are computed with it.

    Args:
        x: The tile.
        layout: A layout from (thread, value) to a column-major index of `x`. A tiled MMA stands for
            the layout of its `partition_C`, and a tiled copy for that of its `partition_S`.

    Returns:
        A tile with the elements of `x`.

    Raises:
        LayoutError: If `layout` does not distribute the tile over the block's threads.
    """
    x = _value(x, "`x`")
    return make("pin", x.dtype, x.shape, x=x, layout=str(_thread_values(layout, x.shape)))


def in_registers(x: Tile) -> Tile:
    """Copy a tile into registers, in a layout that the compiler chooses.

    A loaded tile that a `gemm` reads normally stays in shared memory. As a left operand it can be
    in registers instead, which saves that memory and its bandwidth.

    Args:
        x: The tile.

    Returns:
        A tile with the elements of `x`.
    """
    x = _value(x, "`x`")
    return make("pointwise", x.dtype, x.shape, function="convert", a=x)


def to_threads(x: Tile, layout: Layout | TiledMma | TiledCopy) -> TensorSSA:
    """Give each thread its own elements of a tile, for thread-level code.

    Args:
        x: The tile.
        layout: Which thread gets which elements, as for `pin`.

    Returns:
        This thread's values, with the shape of the layout's value mode.

    Raises:
        LayoutError: If `layout` does not distribute the tile over the block's threads.
    """
    x = _value(x, "`x`")
    found = _thread_values(layout, x.shape)
    kind = VectorType(x.dtype, found[1].shape)
    return TensorSSA(
        current().emit("tile.to_threads", text_of(kind), x=x.value, layout=str(found)), kind
    )


def from_threads(
    values: TensorSSA | Tensor, shape: Extents, layout: Layout | TiledMma | TiledCopy
) -> Tile:
    """Assemble a tile from the values of each thread. This is the inverse of `to_threads`.

    Args:
        values: This thread's values: a `TensorSSA`, or a tensor in registers.
        shape: The extents of the tile.
        layout: Which thread has which elements, as for `pin`.

    Returns:
        A tile of `shape`, with the element type of `values`.

    Raises:
        LayoutError: If `layout` does not distribute the tile over the block's threads, or gives
            each thread a different number of values than `values` has.
    """
    values = values.load() if isinstance(values, Tensor) else values
    if not isinstance(values, TensorSSA):
        raise ArgumentError(
            f"{values!r:.80} is no TensorSSA", fix="pass one, such as cute.full(1, x, dtype)."
        )
    extents = tile_type(values.dtype, shape).shape
    found = _thread_values(layout, extents)
    if modes.size(values) != modes.size(found, 1):
        raise LayoutError(
            f"{found} gives each thread {modes.size(found, 1)} values, but got {values!r}",
            fix="pass as many values as the layout's second mode has.",
        )
    return make("from_threads", values.dtype, extents, values=values, layout=str(found))


def print(x: Tile | SharedTile | Scalar, label: str = "") -> None:
    """Print a tile or a scalar when the kernel runs, once for each block.

    Args:
        x: A tile, a `SharedTile` or a scalar.
        label: Text to print with it.
    """
    x = full((), x) if isinstance(x, Numeric | int | float) else _value(x, "`x`")
    current().emit("tile.print", x=x.value, label=str(label))
