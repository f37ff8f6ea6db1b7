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
    for index in path if isinstance(path, Sequence) else () if path is None else (path,):
        x = _mode(x, index)
    return x


def get(input: Any, mode: Path) -> Any:
    """The mode that the path `mode` leads to.

    >>> get((2, (3, 4)), mode=[1, 0])
    3
    """
    return _restructure(input, lambda x: _follow(x, mode))


def select(input: Any, mode: Sequence[int]) -> Any:
    """The top-level modes listed in `mode`, in that order.

    >>> print(select(Layout((2, 3, 4)), mode=[2, 0]))
    (4,2):(6,1)
    """
    chosen = mode if isinstance(mode, Sequence) else [mode]
    return _restructure(input, lambda x: tuple(_mode(x, index) for index in chosen))


def shape(input: Any, *, mode: Path = None) -> Tree:
    """The shape of a layout, a tensor or a tile, or of one mode of it."""
    return _follow(_shape_of(input), mode)


def size(a: Any, mode: Path = None) -> Leaf:
    """The number of coordinates of `a`, or of one mode. For a tiled copy or MMA, its threads.

    >>> size(Layout((4, (2, 3)))), size(Layout((4, (2, 3))), mode=[1])
    (24, 6)
    """
    if hasattr(a, "thread_count"):
        if mode not in (None, [], ()):
            raise LayoutError(
                f"{a} has threads, but no mode {mode}",
                fix="take the size of one of its layouts, such as `thr_layout_vmnk`.",
            )
        return a.thread_count
    return tuples.product(shape(a, mode=mode))


def rank(a: Any, mode: Path = None) -> int:
    """The number of top-level modes."""
    return len(modes(shape(a, mode=mode)))


def depth(a: Any, mode: Path = None) -> int:
    """How deeply the modes nest: 0 for an integer, 1 for a flat tuple."""
    nested = shape(a, mode=mode)
    return 1 + max(map(depth, nested), default=0) if isinstance(nested, tuple) else 0


def cosize(a: Shaped, mode: Path = None) -> Leaf:
    """One more than the distance from the lowest offset to the highest.

    A swizzle, and its offset, are left out. `SmemAllocator` allows for them.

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
    """The bytes that `layout` spans with elements of `dtype`; 0 for None."""
    check_dtype(dtype)
    return 0 if layout is None else _bytes(cosize(layout), dtype.memory_bits)


def is_static(x: Any) -> bool:
    """Whether all of `x` is known at compile time. For a tensor: whether its layout is."""
    if isinstance(x, tuple | list):
        return all(map(is_static, x))
    if isinstance(x, ComposedLayout):
        return is_static((x.inner, x.offset, x.outer))
    if isinstance(x, Shaped):
        return is_static((x.domain.shape, x.domain.stride))
    return tuples.is_static_leaf(x)


def static(value: Any) -> Any:
    """`value`, after a check that it is known at compile time."""
    if not is_static(value):
        raise LayoutError(
            f"{pretty_str(value)} is not known at compile time",
            fix="build it from Constexpr arguments or from a tensor with a static layout.",
        )
    return value


def is_congruent(a: Any, b: Any) -> bool:
    """Whether `a` and `b` are nested in the same way."""
    return is_weakly_congruent(a, b) and is_weakly_congruent(b, a)


def is_weakly_congruent(a: Any, b: Any) -> bool:
    """Whether `b` is nested as `a` is, and perhaps further."""
    a, b = _shape_of(a), _shape_of(b)
    if not isinstance(a, tuple):
        return True
    return isinstance(b, tuple) and len(a) == len(b) and all(map(is_weakly_congruent, a, b))


def front(input: Any) -> Any:
    """The first leaf of a tuple, or the first leaf mode of a layout."""
    return _restructure(input, lambda x: _mode(flatten_to_tuple(x), 0))


def is_major(mode: Path, stride: Tree) -> bool:
    """Whether `mode` starts with a stride of 1."""
    return same(front(_follow(stride, mode)), 1)


def leading_dim(shape: Tree, stride: Tree) -> int | tuple[int, ...] | None:
    """The position of the first mode with stride 1 and an extent other than 1, or None."""
    marks = tuples.transform_leaf(lambda s, d: int(same(d, 1) and not same(s, 1)), shape, stride)
    return tuples.find(marks, 1)


def flatten(a: Any) -> Any:
    """`a` with its leaves as its top-level modes.

    >>> print(flatten(Layout(((2, 3), 4))))
    (2,3,4):(1,2,6)
    """
    return _restructure(a, lambda x: flatten_to_tuple(x) if isinstance(x, tuple) else x)


def group_modes(input: Any, begin: int, end: int | None = None) -> Any:
    """Gather the modes from `begin` up to `end` into one.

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
    """Add `elem` as a last mode: once, or until there are `up_to_rank` modes.

    >>> append((2, 3), 1, up_to_rank=4)
    (2, 3, 1, 1)
    """
    return _extend(input, elem, up_to_rank, at_end=True)


def prepend(input: Any, elem: Any, up_to_rank: int | None = None) -> Any:
    """Add `elem` as a first mode: once, or until there are `up_to_rank` modes."""
    return _extend(input, elem, up_to_rank, at_end=False)


def append_ones(t: Any, up_to_rank: int | None = None) -> Any:
    """Append modes of extent 1."""
    return append(t, 1, up_to_rank)


def prepend_ones(t: Any, up_to_rank: int | None = None) -> Any:
    """Prepend modes of extent 1."""
    return prepend(t, 1, up_to_rank)


def slice_(src: Any, coord: Tree) -> Any:
    """The modes where `coord` holds None. A tensor or composed layout also moves to the others.

    >>> print(slice_(Layout((2, 3, 4)), (None, 1, None)), slice_((128, 256, 64), (None, 0, None)))
    (2,4):(1,6) (128, 64)
    """
    if not isinstance(src, Shaped):
        return tuples.keep_modes(tuples.as_tree(src), tuples.as_tree(coord), sliced=True)
    return src.slice_at(tuples.as_int_tuple(coord, "coordinate", allow_none=True))


def dice(src: Any, dicer: Tree) -> Any:
    """The modes where `dicer` does not hold None: those that `slice_` drops."""
    return _restructure(src, lambda x: tuples.keep_modes(x, tuples.as_tree(dicer), sliced=False))


def slice_and_offset(coord: Tree, src: Layout | ComposedLayout) -> tuple[Any, Leaf]:
    """``slice_(src, coord)``, and the offset to add to its values.

    >>> print(*slice_and_offset((None, 2), Layout((4, 8))))
    (4):(1) 8
    """
    if isinstance(src, ComposedLayout):
        return slice_(src, coord), 0
    return as_layout(src).sliced(tuples.as_int_tuple(coord, "coordinate", allow_none=True))


def crd2idx(coord: Tree, layout: Any) -> Any:
    """The value of `layout` at `coord`, in which None counts as 0. A shape is column-major."""
    function = layout if isinstance(layout, ComposedLayout) else as_layout(layout)
    at = tuples.as_int_tuple(coord, "coordinate", allow_none=True)
    return function(tuples.transform_leaf(lambda part: 0 if part is None else part, at))
