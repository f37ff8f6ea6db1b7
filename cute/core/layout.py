"""Layouts, which map coordinates to offsets, and the ways to make one."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from cute.core import leaves, tuples
from cute.core.basis import E, ScaledBasis
from cute.core.display import Drawn
from cute.core.leaves import Leaf, same
from cute.core.tuples import Tree, flatten_to_tuple, modes, pretty_str, product, transform_leaf
from cute.errors import LayoutError

_Arguments = ParamSpec("_Arguments")
ShapedT = TypeVar("ShapedT", bound="Shaped")
"""A layout or a tensor. A result has the class of the argument."""


set_slot = object.__setattr__
"""Sets an attribute of an `Immutable`. It is quicker than `_set`, for those that are made most."""


class Immutable:
    """A value whose attributes are set once. Tracing never has to watch it for changes."""

    __slots__ = ()

    def _set(self, **attributes: Any) -> None:
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed; make a new one")

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        self._set(**state[1])


class Shaped(Immutable):
    """Whatever is indexed through a layout: a layout itself, a composed layout or a tensor.

    The algebra changes `domain` and keeps the rest.
    """

    __slots__ = ()

    @property
    def domain(self) -> Layout:
        """The plain layout that coordinates go through first."""
        raise NotImplementedError

    def with_domain(self, domain: Layout, offset: Leaf = 0) -> Self:
        """The same object, seen through `domain` from `offset` onwards."""
        raise NotImplementedError

    def slice_at(self, coord: Tree) -> Self:
        """The modes where `coord` holds None, moved to where the others point."""
        return self.with_domain(*self.domain.sliced(coord))

    @property
    def shape(self) -> Tree:
        """The extents, nested as the modes are."""
        return self.domain.shape


class Layout(Shaped, Drawn):
    """A function from the coordinates of `shape` to offsets: their inner product with `stride`.

    Call it with a coordinate, or with one index, which runs through the first mode fastest.
    A coordinate that holds `None` slices. ``layout[i]`` is mode `i`.

    Args:
        shape: An integer, or a nested tuple of integers. They may be run-time values.
        stride: One stride for each extent, nested like `shape`. By default the layout is compact
            and column-major.

    Raises:
        LayoutError: If an extent is negative, or `stride` is not nested like `shape`.

    Example:
        >>> layout = Layout((4, 8), (8, 1))
        >>> layout(1, 2), layout(9), str(layout(None, 2))
        (10, 10, '(4):(8)')
    """

    __slots__ = ("shape", "stride")
    shape: Tree
    stride: Tree

    def __init__(self, shape: Tree, stride: Tree = None) -> None:
        shape = transform_leaf(_as_extent, tuples.as_int_tuple(shape, "shape"))
        if stride is None:
            stride = compact_strides(shape)
        stride = tuples.as_int_tuple(stride, "stride", basis=True)
        if tuples.repeat_like(0, shape) != tuples.repeat_like(0, stride):
            raise LayoutError(
                f"the stride {pretty_str(stride)} is not nested like the shape {pretty_str(shape)}",
                fix="give one stride for each extent, in tuples of the same form.",
            )
        self._set(shape=shape, stride=stride)

    @property
    def domain(self) -> Layout:
        return self

    def with_domain(self, domain: Layout, offset: Leaf = 0) -> Layout:
        return domain

    def __call__(self, *coord: Tree) -> Any:
        given = coord[0] if len(coord) == 1 else coord
        if (offset := tuples.plain_offset(given, self.shape, self.stride)) is not None:
            return offset
        at = tuples.as_int_tuple(given, "coordinate", allow_none=True)
        if tuples.has_underscore(at):
            return self.sliced(at)[0]
        return leaves.as_coordinate(tuples.offset_of(at, self.shape, self.stride))

    def sliced(self, coord: Tree) -> tuple[Layout, Leaf]:
        """The modes where `coord` holds None, and the offset that the others add up to."""
        offset = leaves.as_coordinate(tuples.offset_of(coord, self.shape, self.stride))
        return self.restructured(lambda x: tuples.keep_modes(x, coord, sliced=True)), offset

    def restructured(self, change: Callable[[Tree], Tree]) -> Layout:
        """The layout with `change` applied to its shape and to its stride."""
        return unchecked_layout(change(self.shape), change(self.stride))

    def leaves(self) -> list[tuple[Leaf, Leaf]]:
        """List the (extent, stride) pair of each leaf mode, from left to right."""
        return list(zip(flatten_to_tuple(self.shape), flatten_to_tuple(self.stride), strict=True))

    def get_hier_coord(self, idx: Leaf) -> Tree:
        """Find the coordinate at which a compact layout gives the offset `idx`.

        Args:
            idx: An offset.

        Returns:
            A coordinate that is nested like the shape.

        Example:
            >>> cute.Layout((4, (2, 3)), (6, (3, 1))).get_hier_coord(10)
            (1, (1, 1))
        """

        def part(extent: Leaf, stride: Leaf) -> Leaf:
            if same(extent, 1) or same(stride, 0):
                return 0
            steps = leaves.floordiv(index, leaves.at_least_one(stride))
            return leaves.mod(steps, leaves.at_least_one(extent))

        index = leaves.natural(tuples.as_int_tuple(idx, "index"))
        return transform_leaf(part, self.shape, self.stride)

    def get_flat_coord(self, idx: Leaf) -> Tree:
        """Find the coordinate of the offset `idx`, with one index for each top-level mode.

        Args:
            idx: An offset of this layout, which must be compact.

        Returns:
            The result of `get_hier_coord`, with each nested mode turned into one index.
        """
        coord = self.get_hier_coord(idx)
        if not isinstance(coord, tuple):
            return coord
        return tuple(Layout(mode)(part) for mode, part in zip(self.shape, coord, strict=True))

    def __getitem__(self, mode: int) -> Layout:
        shapes = modes(self.shape)
        mode = tuples.as_count(mode, "mode") if leaves.is_integer(mode) else mode
        if type(mode) is not int or not -len(shapes) <= mode < len(shapes):
            raise LayoutError(
                f"{self} has no mode {mode}",
                fix=f"index with a number below {len(shapes)}; call the layout to evaluate it.",
            )
        return unchecked_layout(shapes[mode], modes(self.stride)[mode])

    def __iter__(self) -> Iterator[Layout]:
        return map(unchecked_layout, modes(self.shape), modes(self.stride))

    def _identity(self) -> Tree:
        return transform_leaf(leaves.identity, (self.shape, self.stride))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"{pretty_str(self.shape)}:{pretty_str(self.stride)}"


def _as_extent(extent: Leaf) -> Leaf:
    if type(extent) is int and extent < 0:
        raise LayoutError(f"the extent {extent} is negative", fix="use extents of 0 or more.")
    return extent if type(extent) is int else leaves.natural(extent)


def unchecked_layout(shape: Tree, stride: Tree) -> Layout:
    """A layout from parts that are already checked, as the algebra's own results are."""
    layout = object.__new__(Layout)
    set_slot(layout, "shape", shape)
    set_slot(layout, "stride", stride)
    return layout


def static_key(layout: Layout) -> bytes | None:
    """Bytes that identify a layout of Python ints; None if it has any other leaf."""
    try:  # This checks every leaf at C's speed. Version 2 gives equal trees equal bytes.
        return marshal.dumps((layout.shape, layout.stride), 2)
    except ValueError:
        return None


def memoized(function: Callable[[Layout, Layout], Layout]) -> Callable[[Layout, Layout], Layout]:
    """Remember the results of an operation of the algebra on layouts of Python ints."""

    @lru_cache(maxsize=2048)
    def of_keys(*keys: bytes) -> Layout:
        return function(*(unchecked_layout(*marshal.loads(key)) for key in keys))

    @wraps(function)
    def remembering(a: Layout, b: Layout) -> Layout:
        if (first := static_key(a)) and (second := static_key(b)):
            return of_keys(first, second)
        return function(a, b)

    return remembering


def concatenate(layouts: Iterable[Layout]) -> Layout:
    """The layout whose modes are `layouts`."""
    shapes, strides = [], []
    for part in layouts:
        shapes.append(part.shape)
        strides.append(part.stride)
    return unchecked_layout(tuple(shapes), tuple(strides))


def from_leaves(pairs: list[tuple[Leaf, Leaf]]) -> Layout:
    """A flat layout in its simplest form: ``1:0`` for no pairs, and no tuple for one."""
    if len(pairs) > 1:
        return unchecked_layout(*zip(*pairs, strict=True))
    return unchecked_layout(*pairs[0]) if pairs else unchecked_layout(1, 0)


def domain_of(x: object) -> Layout:
    if not isinstance(x, Shaped):
        raise LayoutError(
            f"expected a layout or a tensor, got the {type(x).__name__} {x!r:.80}",
            fix="make a layout of a shape with cute.make_layout; arrays become tensors as "
            "arguments of a @cute.jit function.",
        )
    return x.domain


def as_layout(x: Any) -> Layout:
    """A plain layout itself, or the compact layout of a shape."""
    if isinstance(x, Shaped) and not isinstance(x, Layout):
        raise LayoutError(
            f"expected a plain layout or a shape, got {x}",
            fix="pass a tensor's `.layout`, or a composed layout's `.outer`.",
        )
    return x if isinstance(x, Layout) else Layout(x)


def on_domain(
    function: Callable[Concatenate[Layout, _Arguments], Layout],
) -> Callable[Concatenate[ShapedT, _Arguments], ShapedT]:
    """Extend a function of a layout, named `input`, to composed layouts and tensors."""

    @wraps(function)
    def extended(input: ShapedT, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> ShapedT:
        domain = function(domain_of(input), *args, **kwargs)
        return input.with_domain(domain)

    return extended  # type: ignore[return-value]


def compact_strides(shape: Tree, start: Leaf = 1) -> Tree:
    """Column-major strides. A mode of extent 1 gets stride 0."""
    strides, previous = [], 1
    for extent in flatten_to_tuple(shape):
        start, previous = leaves.mul(start, previous), extent
        strides.append(0 if same(extent, 1) else start)
    return tuples.unflatten(strides, shape)


def make_layout(shape: Tree, stride: Tree = None) -> Layout:
    """Make a layout from a shape and its strides.

    Args:
        shape: An integer, or a nested tuple of integers, which may be run-time values. A tuple of
            layouts, with no `stride`, is concatenated.
        stride: One stride for each extent, nested like `shape`. By default the layout is compact
            and column-major.

    Returns:
        The layout.

    Raises:
        LayoutError: If an extent is negative, or `stride` is not nested like `shape`.

    Example:
        >>> print(make_layout((4, 8)), make_layout((4, 8), stride=(8, 1)))
        (4,8):(1,4) (4,8):(8,1)
    """
    given = modes(tuples.as_tree(shape))
    if stride is None and given and all(isinstance(mode, Layout) for mode in given):
        return concatenate(given)
    return Layout(shape, stride)


def make_ordered_layout(shape: Tree, order: Tree) -> Layout:
    """Make a compact layout whose modes are laid out from the lowest `order` to the highest.

    Args:
        shape: An integer, or a nested tuple of integers. They may be run-time values.
        order: A number for each mode. The mode with the lowest gets stride 1. Ties, and then
            entries that are not compile-time integers, go from left to right.

    Returns:
        A layout of `shape`.

    Example:
        >>> print(make_ordered_layout((4, 6), order=(1, 0)))
        (4,6):(6,1)
    """
    shape = Layout(shape, tuples.repeat_like(0, tuples.as_int_tuple(shape, "shape"))).shape
    order = tuples.as_int_tuple(order, "mode order", basis=True)

    def parts(mode: Tree, at: Tree) -> list[Tree]:
        if not isinstance(at, tuple):
            return [mode]
        return [part for a, m in tuples.zip_modes(at, mode, "order") for part in parts(m, a)]

    shapes, ranks = parts(shape, order), flatten_to_tuple(order)
    keys = [(0, rank) if type(rank) is int else (1, 0) for rank in ranks]
    sequence = sorted(range(len(shapes)), key=keys.__getitem__)
    strides = dict(zip(sequence, compact_strides(tuple(shapes[i] for i in sequence)), strict=True))
    return unchecked_layout(
        shape, tuples.unflatten([strides[i] for i in range(len(shapes))], order)
    )


def without_broadcasts(shape: Tree, stride: Tree) -> Tree:
    """`shape` with extent 1 wherever `stride` is 0."""
    return transform_leaf(
        lambda step, mode: tuples.repeat_like(1, mode) if same(step, 0) else mode, stride, shape
    )


def make_layout_like(input: Shaped) -> Layout:
    """Make a compact layout with the shape of `input`, its order of strides, and its zero strides.

    Args:
        input: A layout or a tensor.

    Returns:
        The compact layout.

    Example:
        >>> print(make_layout_like(make_layout((4, 3, 2), stride=(100, 0, 7))))
        (4,3,2):(2,0,1)
    """
    layout = domain_of(input)
    extents = without_broadcasts(layout.shape, layout.stride)
    return unchecked_layout(layout.shape, make_ordered_layout(extents, layout.stride).stride)


def fragment_layout(layout: Layout) -> Layout:
    """Like `make_layout_like`, but mode 0, which holds an atom's values, comes first."""
    if len(modes(layout.shape)) < 2:
        return Layout(layout.shape)
    values, *rest = layout
    extents = without_broadcasts(values.shape, values.stride)
    first = unchecked_layout(values.shape, compact_strides(extents))
    others = concatenate(rest)
    ordered = make_ordered_layout(others.shape, others.stride)
    scaled = transform_leaf(lambda step: leaves.mul(step, product(extents)), ordered.stride)
    return concatenate([first, *unchecked_layout(others.shape, scaled)])


def make_identity_layout(shape: Tree) -> Layout:
    """Make the layout that maps each coordinate of `shape` to itself.

    Args:
        shape: An integer, or a nested tuple of integers. They may be run-time values.

    Returns:
        A layout with basis strides, which gives coordinates instead of offsets.

    Example:
        >>> print(make_identity_layout((4, 8)), make_identity_layout((4, 8))(9))
        (4,8):(1@0,1@1) (1, 2)
    """

    def basis(mode: Tree, path: tuple[int, ...]) -> ScaledBasis | Tree:
        if isinstance(mode, tuple):
            return tuple(basis(inner, (*path, index)) for index, inner in enumerate(mode))
        return E(path)

    shape = tuples.as_int_tuple(shape, "shape")
    return Layout(shape, basis(shape, ()))
