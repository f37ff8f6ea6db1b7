"""`tile.im2col`: the operand of a convolution's implicit GEMM."""

from __future__ import annotations

from math import prod
from typing import Any

from cute.core import leaves, numeric, tuples
from cute.core.tensor import Tensor
from cute.core.tuples import pretty_str
from cute.dialects.ir.packing import pack
from cute.dialects.ir.types import CoordType
from cute.errors import ArgumentError, LayoutError
from cute.tile.memory import region_operands
from cute.tile.operations import iota
from cute.tile.values import Tile, as_int, as_sequence, make

_LARGEST = 32767
"""So that the product of two, such as a tap's offset, fits 32 bits."""


def _for_each_axis(given: Any, role: str, count: int, least: int) -> tuple[int, ...]:
    items = as_sequence(given) if isinstance(given, tuple | list) else (given,) * count
    numbers = tuple(as_int(each, role) for each in items)
    if len(numbers) != count or not least <= min(numbers) <= max(numbers) <= _LARGEST:
        raise ArgumentError(
            f"{role} cannot be {given}",
            fix=f"give one integer from {least} to {_LARGEST:,}, or {count} of them.",
        )
    return numbers


def im2col(
    source: Tensor,
    at: tuple[Any, Any, Any],
    shape: tuple[int, int],
    *,
    filter: int | tuple[int, ...],
    stride: int | tuple[int, ...] = 1,
    padding: int | tuple[int, ...] = 0,
    dilation: int | tuple[int, ...] = 1,
) -> Tile:
    """Load the inputs that one tap of a convolution's filter multiplies, for a run of its outputs.

    In a pipelined loop this uses TMA's im2col mode, if the target has it. Otherwise it is a gather.

    Args:
        source: Images with their channels last: (N, W, C), (N, H, W, C) or (N, D, H, W, C).
        at: The first output pixel, the filter's tap, and the first channel. Pixels are numbered
            through the whole batch, and taps through the filter, both with the last axis fastest.
        shape: How many pixels and channels to load.
        filter: The filter's extent along each spatial axis. Like the next three, it is known at
            compile time, and one integer stands for all the axes.
        stride: The distance in `source` between two neighbouring outputs.
        padding: The zeros on each side of an image.
        dilation: The distance in `source` between two neighbouring taps.

    Returns:
        A tile of `shape`. It has zeros for the padding, and for pixels and channels past the last.

    Raises:
        LayoutError: If `source` does not have three to five modes, or is smaller than the filter.

    Example:
        ``patches = tile.im2col(images, (pixel, tap, channel), (128, 64), filter=3, padding=1)``
    """
    extents = tuples.product_each(tuples.modes(source.shape)) if isinstance(source, Tensor) else ()
    starts: Any = [None if isinstance(x, Tile) else leaves.as_leaf(x) for x in as_sequence(at)]
    is_integer = len(starts) == 3 and all(each is not None for each in starts)
    if not (3 <= len(extents) <= 5 and is_integer and len(as_sequence(shape)) == 2):
        raise LayoutError(
            f"cannot take patches of {shape!r:.40} at {at!r:.80} from {source!r:.80}",
            fix="pass a tensor of three to five modes, the integers (pixel, tap, channel), and the "
            "extents (pixels, channels).",
        )
    count, (pixel, tap, channel) = len(extents) - 2, starts
    sizes, steps, gaps = (
        _for_each_axis(given, role, count, 1)
        for role, given in {"`filter`": filter, "`stride`": stride, "`dilation`": dilation}.items()
    )
    pads = _for_each_axis(padding, "`padding`", count, 0)
    rest, indices, axes = iota(shape[0])[:, None] + pixel, [channel], []
    for axis in reversed(range(count)):
        lower, upper = -pads[axis], pads[axis] - gaps[axis] * (sizes[axis] - 1)
        room = leaves.add(extents[axis + 1], upper - lower)
        message = f"images with an extent of {{}} are smaller than the filter {sizes}"
        numeric.require(room > 0, LayoutError, message, extents[axis + 1], fix="pad them more.")
        outputs = leaves.ceil_div(leaves.at_least_one(room), steps[axis])
        offset: Any = leaves.as_leaf(tap // prod(sizes[axis + 1 :]) % sizes[axis] * gaps[axis])
        indices.insert(0, rest % outputs * steps[axis] + (offset + lower))
        axes.append((outputs, offset, lower, upper, steps[axis], gaps[axis] * (sizes[axis] - 1)))
        rest = rest // outputs
    dimensions, region = region_operands(source, [rest, *indices], shape, None, None)
    window = pack((pixel, *axes), CoordType(pretty_str((pixel, *axes))))
    return make("load", source.element_type, dimensions, **region, window=window, evict_first=False)
