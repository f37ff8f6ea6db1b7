"""`picture`, which chooses how to draw what it is given."""

from __future__ import annotations

from typing import Any

from cute.core.layout import Layout, as_layout
from cute.core.modes import is_static, size
from cute.core.numeric import DType, check_dtype
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tensor import AddressSpace, Tensor
from cute.core.tuples import Tree, as_count, modes, pretty_str
from cute.errors import ArgumentError, LayoutError
from cute.pictures import offsets, parsing
from cute.pictures.panel import Figure
from cute.pictures.result import Picture
from cute.pictures.thread_values import draw_thread_values

DEFAULT_LIMIT = (32, 64)
MAX_LIMIT = 256


def picture(
    x: Any, *, dtype: DType | None = None, tile: Tree = None, limit: Tree = DEFAULT_LIMIT
) -> Picture:
    """Draw a layout, a swizzle, a tensor's layout, a copy or an MMA; or the text of a layout.

    Args:
        x: What to draw. A shape stands for its column-major layout.
        dtype: An element type. With one, or with a swizzle, offsets are coloured by their bank of
            shared memory.
        tile: The shape of a tile. With one, `x` maps (thread, value) to a column-major index into
            it, and each element shows its thread.
        limit: How many of the first rows and columns are drawn, at most 256 of each.

    Returns:
        A picture to print, show or save.

    Raises:
        LayoutError: If the layout is empty or has run-time values.

    Example:
        >>> print(cute.picture("(2,4):(4,1)"))
        (2,4):(4,1)
           0  1  2  3
        0  0  1  2  3
        1  4  5  6  7
    """
    x, shared_bits = parsing.read(x) if isinstance(x, str) else (x, None)
    x = Layout(x) if isinstance(x, int | tuple | list) else x
    if dtype is not None:
        check_dtype(dtype)
    bits = None if dtype is None else dtype.memory_bits
    figure = Figure(str(x), _as_limit(limit))
    if not isinstance(x, Layout | ComposedLayout | Swizzle | Tensor):
        _draw_atom(figure, x, has_options=dtype is not None or tile is not None)
    elif not isinstance(x, Swizzle) and not (_is_known(x) and size(x)):
        raise LayoutError(
            f"{x} " + ("has no elements" if _is_known(x) else "is not known until run time"),
            fix="draw a layout of positive extents, with a number in place of each `?`.",
        )
    elif tile is not None:
        shape = as_layout(tile).shape
        if bits or not is_static(shape):
            raise ArgumentError(
                f"cannot draw {x} over the tile {pretty_str(shape)}",
                fix="give a tile of compile-time extents, and no dtype.",
            )
        figure.title += f" over {pretty_str(shape)}"
        draw_thread_values(figure, x, shape)  # type: ignore[arg-type]
    elif isinstance(x, Swizzle):
        offsets.draw_swizzle(figure, x, bits)
    elif isinstance(x, Tensor):
        _draw_tensor(figure, x, bits)
    else:
        offsets.draw_layout(figure, x, bits or shared_bits)
    return Picture(figure)


def _is_known(x: Layout | ComposedLayout | Tensor) -> bool:
    if isinstance(x, Tensor):
        return is_static(x.layout) and (x.in_memory or is_static(x.iterator))
    return is_static(x)


def _as_limit(limit: Tree) -> tuple[int, int]:
    counts = [as_count(each, "limit") for each in modes(as_layout(limit).shape)]
    if len(counts) != 2 or not all(0 < count <= MAX_LIMIT for count in counts):
        raise ArgumentError(
            f"a picture cannot be cut to {limit}",
            fix=f"give the rows and the columns, each from 1 to {MAX_LIMIT}.",
        )
    return counts[0], counts[1]


def _draw_tensor(figure: Figure, tensor: Tensor, bits: int | None) -> None:
    if not tensor.in_memory and bits is None:
        offsets.draw_values(figure, tensor.shape, tensor.__getitem__)
        return
    if bits is not None:
        raise ArgumentError(f"{tensor} takes no dtype", fix="draw its `.layout`.")
    layout = tensor.layout
    if getattr(tensor.iterator.type, "space", None) is AddressSpace.smem:
        bits = tensor.element_type.memory_bits
        if swizzle := tensor.iterator.type.swizzle:
            layout = ComposedLayout(swizzle, 0, layout, bits)
        figure.note("It is drawn as if it started at address 0.")
    offsets.draw_layout(figure, layout, bits)


def _draw_atom(figure: Figure, x: object, has_options: bool) -> None:
    # These load MLIR, which a layout's picture does not need.
    from cute.atom import CopyAtom, MmaAtom
    from cute.pictures import atoms

    if not isinstance(x, CopyAtom | MmaAtom):
        raise ArgumentError(
            f"cannot draw the {type(x).__name__} {x!r:.80}",
            fix="pass a layout, a swizzle, a tensor, a copy or an MMA. Make an atom of an op with "
            "make_copy_atom or make_mma_atom.",
        )
    if has_options:
        raise ArgumentError(f"{x} has its own tile and types", fix="leave out dtype and tile.")
    if isinstance(x, CopyAtom):
        atoms.draw_copy(figure, x)
    else:
        atoms.draw_mma(figure, x)
