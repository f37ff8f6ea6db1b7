"""Measuring, picking and regrouping the modes of tuples, layouts and tensors alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cute.core import leaves, tuples
from cute.core.basis import ScaledBasis, basis_value
from cute.core.layout import Layout, Shaped, as_layout, concatenate, domain_of
from cute.core.leaves import Leaf, same
from cute.core.numeric import DType, check_dtype
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tuples import Tree, flatten_to_tuple, modes, pretty_str
from cute.errors import LayoutError

Path = int | Sequence[int] | None


def _restructure(x: Any, change: Callable[[Tree], Tree]) -> Any:
    if isinstance(x, Shaped):
        return x.with_domain(x.domain.restructured(change))
    return change(tuples.as_tree(x))


def _shape_of(x: Any) -> Tree:
    """The shape of a layout or tensor; for a tuple, the shapes of whatever it holds."""
    if type(x) is int:
        return x
    if isinstance(x, Shaped):
        return x.shape
    if isinstance(x, tuple | list):
        return tuple(map(_shape_of, x))
    return getattr(x, "shape", x) if not leaves.is_integer(x) else x


def _mode(x: Tree, index: int) -> Tree:
    index = tuples.as_count(index, "mode")
    if not -len(modes(x)) <= index < len(modes(x)):
        raise LayoutError(
            f"{pretty_str(x)} has no mode {index}",
            fix=f"use a compile-time index below {len(modes(x))}.",
        )
    return modes(x)[index]


def _follow(x: Tree, path: Path) -> Tree:
    if path is None:
        return x
    for index in path if type(path) is not int and isinstance(path, Sequence) else (path,):
        x = _mode(x, index)
    return x


def get(input: Any, mode: Path) -> Any:
    """Return one mode of a tuple, a layout or a tensor.

    Args:
        input: A tuple, a layout or a tensor.
        mode: The index of a mode, or the path to a nested one. None means the whole.

    Returns:
        That mode, of the same kind as `input`.

    Raises:
        LayoutError: If there is no such mode.

    Example:
        >>> get((2, (3, 4)), mode=[1, 0])
        3
    """
    return _restructure(input, lambda x: _follow(x, mode))


def select(input: Any, mode: Sequence[int]) -> Any:
    """Pick and reorder top-level modes.

    Args:
        input: A tuple, a layout or a tensor.
        mode: The indices of the modes to keep, in their new order.

    Returns:
        Those modes, of the same kind as `input`.

    Raises:
        LayoutError: If there is no such mode.

    Example:
        >>> print(select(Layout((2, 3, 4)), mode=[2, 0]))
        (4,2):(6,1)
    """
    chosen = mode if isinstance(mode, Sequence) else [mode]
    return _restructure(input, lambda x: tuple(_mode(x, index) for index in chosen))


def shape(input: Any, *, mode: Path = None) -> Tree:
    """Return the shape of a layout, a tensor or a tile, or of one of its modes.

    Args:
        input: A layout, a tensor, a tile or a shape.
        mode: The index of a mode, or the path to a nested one. None means the whole.

    Returns:
        An integer or a nested tuple.

    Example:
        >>> cute.shape(cute.Layout((4, (2, 3))), mode=1)
        (2, 3)
    """
    return _follow(_shape_of(input), mode)


def size(a: Any, mode: Path = None) -> Leaf:
    """Count the coordinates of `a`, or of one of its modes.

    Args:
        a: A shape, a layout, a tensor or a tile; or a tiled copy or MMA.
        mode: The index of a mode, or the path to a nested one. None means the whole.

    Returns:
        The product of the extents. For a tiled copy or MMA, its number of threads.

    Example:
        >>> size(Layout((4, (2, 3)))), size(Layout((4, (2, 3))), mode=[1])
        (24, 6)
    """
    if not isinstance(a, Shaped) and hasattr(a, "thread_count"):
        if mode not in (None, [], ()):
            raise LayoutError(
                f"{a} has threads, but no mode {mode}",
                fix="take the size of one of its layouts, such as `thr_layout_vmnk`.",
            )
        return a.thread_count
    return tuples.product(shape(a, mode=mode))


def rank(a: Any, mode: Path = None) -> int:
    """Count the top-level modes of `a`, or of one of its modes.

    Args:
        a: A tuple, a layout or a tensor.
        mode: The index of a mode, or the path to a nested one. None means the whole.

    Returns:
        The number of modes. An integer has one.

    Example:
        >>> cute.rank((4, (2, 3, 5))), cute.rank((4, (2, 3, 5)), mode=1)
        (2, 3)
    """
    return len(modes(shape(a, mode=mode)))


def depth(a: Any, mode: Path = None) -> int:
    """Measure how deeply the modes of `a` are nested.

    Args:
        a: A tuple, a layout or a tensor.
        mode: The index of a mode, or the path to a nested one. None means the whole.

    Returns:
        0 for an integer, 1 for a flat tuple, and so on.

    Example:
        >>> cute.depth((4, (2, 3)))
        2
    """
    nested = shape(a, mode=mode)
    return 1 + max(map(depth, nested), default=0) if isinstance(nested, tuple) else 0


def cosize(a: Shaped, mode: Path = None) -> Leaf:
    """Count the elements that a layout spans, from its lowest offset to its highest.

    A swizzle, and its offset, are left out. `SmemAllocator` allows for them.

    Args:
        a: A layout or a tensor.
        mode: The index of a mode, or the path to a nested one. None means the whole.

    Returns:
        One more than the distance between those offsets, or 0 for an empty layout.

    Example:
        >>> cosize(Layout((4, 2), (1, 8)))
        12
    """
    pairs = get(domain_of(a), mode).leaves()
    if any(same(extent, 0) for extent, _ in pairs):
        return 0
    last = 0
    for extent, stride in pairs:
        step = leaves.magnitude(basis_value(stride))
        reach = leaves.mul(leaves.add(leaves.at_least_one(extent), -1), step)
        last = leaves.add(
            last, ScaledBasis(reach, stride.path) if isinstance(stride, ScaledBasis) else reach
        )
    return tuples.product(tuples.transform_leaf(lambda leaf: leaves.add(leaf, 1), last))


def footprint(layout: Shaped) -> Leaf:
    """How many elements an allocation needs so that it holds every offset of `layout`."""
    if any(type(stride) is int and stride < 0 for _, stride in domain_of(layout).leaves()):
        raise LayoutError(
            f"{layout} reaches below offset 0, so it has no allocation",
            fix="allocate with positive strides, then make a reversed view.",
        )
    if not isinstance(layout, ComposedLayout):
        return cosize(layout)
    inner = layout.on_elements
    if not isinstance(inner, Swizzle):
        return footprint(inner)
    return tuples.round_up(leaves.add(layout.offset, footprint(layout.outer)), inner.span)


def _bytes(count: Leaf, bits: int) -> Leaf:
    return leaves.mul(count, bits // 8) if bits >= 8 else tuples.ceil_div(count, 8 // bits)


def size_in_bytes(dtype: DType, layout: Shaped | None) -> Leaf:
    """Count the bytes that a layout spans.

    Args:
        dtype: The element type.
        layout: A layout, a tensor or None.

    Returns:
        The bytes of ``cosize(layout)`` elements, rounded up. For None it is 0.

    Example:
        >>> cute.size_in_bytes(cute.Float16, cute.Layout((8, 64)))
        1024
    """
    check_dtype(dtype)
    return 0 if layout is None else _bytes(cosize(layout), dtype.memory_bits)


def is_static(x: Any) -> bool:
    """Test whether all of `x` is known at compile time.

    Args:
        x: A number, a tuple, a layout or a tensor. Only the layout of a tensor counts.

    Returns:
        False if any part is a run-time value.
    """
    if isinstance(x, tuple | list):
        return all(map(is_static, x))
    if isinstance(x, ComposedLayout):
        return is_static((x.inner, x.offset, x.outer))
    if isinstance(x, Shaped):
        return is_static((x.domain.shape, x.domain.stride))
    return tuples.is_static_leaf(x)


def static(value: Any) -> Any:
    """Check that `value` is known at compile time.

    Args:
        value: Anything that `is_static` takes.

    Returns:
        `value`.

    Raises:
        LayoutError: If any part is a run-time value.
    """
    if not is_static(value):
        raise LayoutError(
            f"{pretty_str(value)} is not known at compile time",
            fix="build it from Constexpr arguments or from a tensor with a static layout.",
        )
    return value


def is_congruent(a: Any, b: Any) -> bool:
    """Test whether `a` and `b` are nested in the same way.

    Args:
        a: A tuple, a layout or a tensor.
        b: Another tuple, layout or tensor.

    Returns:
        True if their shapes differ only in their leaves.

    Example:
        >>> cute.is_congruent((2, (3, 4)), (5, (6, 7))), cute.is_congruent((2, 3), (5, (6, 7)))
        (True, False)
    """
    return is_weakly_congruent(a, b) and is_weakly_congruent(b, a)


def is_weakly_congruent(a: Any, b: Any) -> bool:
    """Test whether `b` is nested as `a` is, and perhaps further.

    Args:
        a: A tuple, a layout or a tensor.
        b: Another tuple, layout or tensor.

    Returns:
        True if the nesting of `b` is that of `a`, with any of its leaves replaced by tuples.
    """
    a, b = _shape_of(a), _shape_of(b)
    if not isinstance(a, tuple):
        return True
    return isinstance(b, tuple) and len(a) == len(b) and all(map(is_weakly_congruent, a, b))


def front(input: Any) -> Any:
    """Return the first leaf of a tuple, or the first leaf mode of a layout.

    Args:
        input: A tuple, a layout or a tensor.

    Returns:
        That leaf, of the same kind as `input`.
    """
    return _restructure(input, lambda x: _mode(flatten_to_tuple(x), 0))


def is_major(mode: Path, stride: Tree) -> bool:
    """Test whether a mode starts with a stride of 1.

    Args:
        mode: The index of a mode, or the path to a nested one. None means the whole.
        stride: The strides of a layout.

    Returns:
        True if the first stride of that mode is known to be 1.
    """
    return same(front(_follow(stride, mode)), 1)


def leading_dim(shape: Tree, stride: Tree) -> int | tuple[int, ...] | None:
    """Find the first mode that has stride 1 and an extent other than 1.

    Args:
        shape: The shape of a layout.
        stride: Its strides.

    Returns:
        The mode's index, its path if it is nested, or None if there is no such mode.

    Example:
        >>> cute.leading_dim((4, 8), (8, 1))
        1
    """
    marks = tuples.transform_leaf(lambda s, d: int(same(d, 1) and not same(s, 1)), shape, stride)
    return tuples.find(marks, 1)


def flatten(a: Any) -> Any:
    """Remove all nesting, so that the leaves become the top-level modes.

    Args:
        a: A tuple, a layout or a tensor.

    Returns:
        A flat value of the same kind as `a`.

    Example:
        >>> print(flatten(Layout(((2, 3), 4))))
        (2,3,4):(1,2,6)
    """
    return _restructure(a, lambda x: flatten_to_tuple(x) if isinstance(x, tuple) else x)


def group_modes(input: Any, begin: int, end: int | None = None) -> Any:
    """Gather the modes from `begin` up to `end` into one nested mode.

    Args:
        input: A tuple, a layout or a tensor.
        begin: The first mode of the group. A negative index counts from the end.
        end: The mode after its last. By default the group runs to the end.

    Returns:
        The regrouped value, of the same kind as `input`.

    Raises:
        LayoutError: If the range is empty or out of bounds.

    Example:
        >>> print(group_modes(Layout((2, 3, 4)), 0, 2))
        ((2,3),4):((1,2),6)
    """
    count = rank(input)
    begin, end = (tuples.as_count(at, "mode") for at in (begin, count if end is None else end))
    chosen = range(count)[begin:end]
    if not chosen or begin < -count or end > count:
        raise LayoutError(
            f"cannot group modes {begin} to {end} of {pretty_str(input)}",
            fix=f"choose a range that is not empty within its {count} modes.",
        )
    low, high = chosen.start, chosen.stop
    return _restructure(input, lambda x: (*modes(x)[:low], modes(x)[low:high], *modes(x)[high:]))


def _extend(input: Any, elem: Any, up_to_rank: int | None, *, at_end: bool) -> Any:
    count = 1 if up_to_rank is None else tuples.as_count(up_to_rank, "rank") - rank(input)
    if count < 0:
        raise LayoutError(
            f"{pretty_str(input)} already has more than {up_to_rank} modes",
            fix=f"pass up_to_rank={rank(input)} or more.",
        )
    if count == 0:
        return input
    if isinstance(input, Shaped):
        old, new = list(input.domain), [as_layout(elem)] * count
        return input.with_domain(concatenate(old + new if at_end else new + old))
    given = modes(tuples.as_tree(input))
    return given + (elem,) * count if at_end else (elem,) * count + given


def append(input: Any, elem: Any, up_to_rank: int | None = None) -> Any:
    """Add `elem` as a last mode.

    Args:
        input: A tuple, a layout or a tensor.
        elem: The mode to add. For a layout or a tensor, it is a layout or a shape.
        up_to_rank: Add modes until there are this many. By default one is added.

    Returns:
        The extended value, of the same kind as `input`.

    Raises:
        LayoutError: If `input` has more than `up_to_rank` modes.

    Example:
        >>> append((2, 3), 1, up_to_rank=4)
        (2, 3, 1, 1)
    """
    return _extend(input, elem, up_to_rank, at_end=True)


def prepend(input: Any, elem: Any, up_to_rank: int | None = None) -> Any:
    """Add `elem` as a first mode.

    Args:
        input: A tuple, a layout or a tensor.
        elem: The mode to add. For a layout or a tensor, it is a layout or a shape.
        up_to_rank: Add modes until there are this many. By default one is added.

    Returns:
        The extended value, of the same kind as `input`.

    Raises:
        LayoutError: If `input` has more than `up_to_rank` modes.
    """
    return _extend(input, elem, up_to_rank, at_end=False)


def append_ones(t: Any, up_to_rank: int | None = None) -> Any:
    """Append modes of extent 1.

    Args:
        t: A tuple, a layout or a tensor.
        up_to_rank: Add modes until there are this many. By default one is added.

    Returns:
        The extended value, of the same kind as `t`.
    """
    return append(t, 1, up_to_rank)


def prepend_ones(t: Any, up_to_rank: int | None = None) -> Any:
    """Prepend modes of extent 1.

    Args:
        t: A tuple, a layout or a tensor.
        up_to_rank: Add modes until there are this many. By default one is added.

    Returns:
        The extended value, of the same kind as `t`.
    """
    return prepend(t, 1, up_to_rank)


def slice_(src: Any, coord: Tree) -> Any:
    """Keep the modes where `coord` holds None.

    Args:
        src: A tuple, a layout or a tensor.
        coord: None for each mode to keep, and an index into each of the others.

    Returns:
        The kept modes. A tensor or a composed layout also moves to the offset of the indices; a
        plain layout drops that offset, which `slice_and_offset` returns.

    Example:
        >>> print(slice_(Layout((2, 3, 4)), (None, 1, None)))
        (2,4):(1,6)
        >>> slice_((128, 256, 64), (None, 0, None))
        (128, 64)
    """
    if not isinstance(src, Shaped):
        return tuples.keep_modes(tuples.as_tree(src), tuples.as_tree(coord), sliced=True)
    return src.slice_at(tuples.as_int_tuple(coord, "coordinate", allow_none=True))


def dice(src: Any, dicer: Tree) -> Any:
    """Keep the modes where `dicer` does not hold None: those that `slice_` drops.

    Args:
        src: A tuple, a layout or a tensor.
        dicer: None for each mode to drop, and any integer for each of the others.

    Returns:
        The kept modes, of the same kind as `src`.

    Example:
        >>> cute.dice((128, 256, 64), (1, None, 1))
        (128, 64)
    """
    return _restructure(src, lambda x: tuples.keep_modes(x, tuples.as_tree(dicer), sliced=False))


def slice_and_offset(coord: Tree, src: Layout | ComposedLayout) -> tuple[Any, Leaf]:
    """Slice a layout, and also return the offset at which the slice starts.

    Args:
        coord: None for each mode to keep, and an index into each of the others.
        src: A layout, which may be composed.

    Returns:
        ``slice_(src, coord)``, and the offset to add to its values.

    Example:
        >>> print(*slice_and_offset((None, 2), Layout((4, 8))))
        (4):(1) 8
    """
    if isinstance(src, ComposedLayout):
        return slice_(src, coord), 0
    return as_layout(src).sliced(tuples.as_int_tuple(coord, "coordinate", allow_none=True))


def crd2idx(coord: Tree, layout: Any) -> Any:
    """Evaluate a layout at a coordinate.

    Args:
        coord: A coordinate or an index. None in it counts as 0.
        layout: A layout, or a shape, which stands for its column-major layout.

    Returns:
        The offset.

    Example:
        >>> cute.crd2idx((1, 2), (4, 8))
        9
    """
    function = layout if isinstance(layout, ComposedLayout) else as_layout(layout)
    at = tuples.as_int_tuple(coord, "coordinate", allow_none=True)
    return function(tuples.transform_leaf(lambda part: 0 if part is None else part, at))
