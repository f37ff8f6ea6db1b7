"""Nested tuples: the form of every shape, stride and coordinate."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, TypeAlias

from cute.core import leaves
from cute.core.basis import ScaledBasis
from cute.core.leaves import Leaf, is_integer
from cute.core.numeric import Numeric, require
from cute.errors import LayoutError

_SEQUENCES = (tuple, list)
_PLAIN_PARTS = frozenset({int, type(None)})

Tree: TypeAlias = Any
"""A leaf, or a tuple of trees."""

MAX_DEPTH = 64


def deeper(depth: int) -> int:
    if depth == MAX_DEPTH:
        raise LayoutError(
            f"a tuple is nested over {MAX_DEPTH} deep",
            fix="flatten it, or group it in fewer levels.",
        )
    return depth + 1


def pretty_str(x: Any) -> str:
    """Format a value as CuTe prints it.

    Args:
        x: A nested tuple, or any other value.

    Returns:
        The text, with ``_`` for None and ``?`` for a run-time integer.

    Example:
        >>> pretty_str(((2, 3), (4,), None))
        '((2,3),(4),_)'
    """
    if type(x) is int:
        return str(x)
    if isinstance(x, _SEQUENCES):
        return f"({','.join(map(pretty_str, x))})"
    return "_" if x is None else str(leaves.describe(x))


def as_int_tuple(
    x: Any, role: str, *, basis: bool = False, allow_none: bool = False, depth: int = 0
) -> Tree:
    """Check and normalise what a user gave as a shape, stride or coordinate."""
    if type(x) is int or (allow_none and x is None):
        return x
    if isinstance(x, _SEQUENCES):
        inner, items = deeper(depth), []
        for item in x:
            if type(item) is not int:
                item = as_int_tuple(item, role, basis=basis, allow_none=allow_none, depth=inner)
            items.append(item)
        return tuple(items)
    if basis and isinstance(x, ScaledBasis):
        scale = leaves.as_leaf(x.value)
        return x if scale is None else ScaledBasis(scale, x.path)
    if (leaf := leaves.as_leaf(x)) is None:
        fix = "use integers and tuples of them; divide with `//`, not `/`."
        if isinstance(x, slice):
            fix = "write None for a whole mode, and take a part of one with cute.local_tile."
        elif x is None or isinstance(x, str):
            fix = "use integers and tuples of them. A fake tensor's may also be a cute.sym_int()."
        kind = type(x).__name__.replace("WeakFloat", "float")
        raise LayoutError(f"a {role} holds integers, not the {kind} {x}", fix=fix)
    return leaf


def as_tree(x: Any, depth: int = 0) -> Tree:
    """`x` with its lists as tuples, since a list would otherwise count as one leaf."""
    if not isinstance(x, _SEQUENCES):
        return x
    return tuple([item if type(item) is int else as_tree(item, deeper(depth)) for item in x])


def as_subscript(key: Any) -> Tree:
    """What stood in square brackets, as a coordinate. A bare ``:`` is None."""
    if type(key) is tuple and _PLAIN_PARTS.issuperset(map(type, key)):
        return key

    def colon_as_none(part: Any) -> Any:
        return None if isinstance(part, slice) and part == slice(None) else part

    return as_int_tuple(transform_leaf(colon_as_none, as_tree(key)), "coordinate", allow_none=True)


def as_count(x: Any, role: str) -> int:
    """An integer that decides a structure, and so is needed at compile time."""
    if type(x) is int:
        return x
    if not is_integer(x) or isinstance(x, leaves.SymInt):
        raise LayoutError(f"a {role} cannot be {x!r:.80}", fix="pass a compile-time integer.")
    return operator.index(x)


def modes(x: Tree) -> tuple[Tree, ...]:
    """The top-level modes. A leaf is its own only mode."""
    return x if isinstance(x, tuple) else (x,)


def zip_modes(a: Tree, b: Tree, what: str) -> Iterator[tuple[Tree, Tree]]:
    if not (isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b)):
        raise LayoutError(
            f"the {what} {pretty_str(a)} does not match the modes of {pretty_str(b)}",
            fix=f"give the {what} one entry for each mode.",
        )
    return zip(a, b, strict=True)


def flatten_to_tuple(x: Tree) -> tuple[Leaf, ...]:
    """List the leaves of a nested tuple, from left to right.

    Args:
        x: A nested tuple, or a single leaf.

    Returns:
        A flat tuple.

    Example:
        >>> flatten_to_tuple(((1, 2), (3, (4,))))
        (1, 2, 3, 4)
    """
    if not isinstance(x, tuple):
        return (x,)
    found: list[Leaf] = []
    for item in x:
        if isinstance(item, tuple):
            found += flatten_to_tuple(item)
        else:
            found.append(item)
    return tuple(found)


def unflatten(sequence: Iterable[Any], profile: Tree) -> Tree:
    """Nest the items of `sequence` as `profile` is nested.

    Args:
        sequence: One item for each leaf of `profile`.
        profile: A nested tuple, whose leaves are ignored.

    Returns:
        The nested items.

    Raises:
        LayoutError: If the numbers of items and of leaves differ.

    Example:
        >>> unflatten([1, 2, 3], ((0, 0), 0))
        ((1, 2), 3)
    """
    items = list(sequence)
    if len(items) != len(flatten_to_tuple(profile)):
        raise LayoutError(
            f"{len(items)} items cannot fill the profile {pretty_str(profile)}",
            fix="give one item for each leaf of the profile.",
        )
    remaining = iter(items)
    return transform_leaf(lambda _: next(remaining), profile)


def transform_leaf(f: Callable[..., Any], *args: Tree) -> Tree:
    """Apply `f` to corresponding leaves, keeping the nesting of the first argument.

    Args:
        f: A function with one parameter for each of `args`.
        *args: Tuples that are nested alike.

    Returns:
        The results of `f`, nested like the first tuple.

    Example:
        >>> transform_leaf(lambda a, b: a + b, (1, (2, 3)), (10, (20, 30)))
        (11, (22, 33))
    """
    if not isinstance(args[0], tuple):
        return f(*args)
    if len(args) == 1:
        return tuple([transform_leaf(f, x) if isinstance(x, tuple) else f(x) for x in args[0]])
    for other in args[1:]:
        zip_modes(args[0], other, "tuple")
    return tuple([transform_leaf(f, *items) for items in zip(*args, strict=True)])


def transform_apply(*args: Tree, f: Callable[..., Any], g: Callable[..., Any]) -> Any:
    """Apply `f` to corresponding top-level modes, and pass all the results to `g`.

    Args:
        *args: Tuples with the same number of modes.
        f: A function with one parameter for each of `args`.
        g: A function with one parameter for each mode.

    Returns:
        ``g(f(a[0], b[0], ...), f(a[1], b[1], ...), ...)`` for the tuples `a`, `b`, ...
    """
    for other in args[1:]:
        zip_modes(modes(args[0]), modes(other), "tuple")
    return g(*(f(*items) for items in zip(*map(modes, args), strict=True)))


def tuple_cat(*tuples: Tree) -> tuple[Tree, ...]:
    """Concatenate tuples.

    Args:
        *tuples: The tuples. A leaf counts as a tuple of one.

    Returns:
        One tuple of all their top-level modes.

    Example:
        >>> cute.tuple_cat((1, 2), 3, ((4, 5),))
        (1, 2, 3, (4, 5))
    """
    return tuple([item for each in tuples for item in modes(each)])


def filter_tuple(*args: Tree, f: Callable[..., Any]) -> Any:
    """Concatenate the tuples that `f` gives for each mode.

    Args:
        *args: Tuples with the same number of modes.
        f: A function of one mode of each of `args`, which returns the tuple of items to keep.

    Returns:
        The items that were kept.

    Example:
        >>> filter_tuple((1, 2, 3), f=lambda x: (x,) if x % 2 else ())
        (1, 3)
    """
    return transform_apply(*args, f=f, g=tuple_cat)


def find_if(t: Tree, pred_fn: Callable[[Any, int], bool]) -> int | tuple[int, ...] | None:
    """Find the first leaf that satisfies a predicate.

    Args:
        t: A nested tuple, or a single leaf.
        pred_fn: A function of a leaf and of its index in the tuple that holds it.

    Returns:
        The leaf's index, its path if it is nested, or None if there is none.

    Example:
        >>> find_if((3, (4, 5)), lambda leaf, index: leaf == 5)
        (1, 1)
    """
    for index, item in enumerate(modes(t)):
        if not isinstance(item, tuple):
            if pred_fn(item, index):
                return index
        elif (inner := find_if(item, pred_fn)) is not None:
            return (index, *modes(inner))
    return None


def find(t: Tree, x: int) -> int | tuple[int, ...] | None:
    """Find the first leaf that is known at compile time to equal `x`.

    Args:
        t: A nested tuple, or a single leaf.
        x: The integer to look for.

    Returns:
        The leaf's index, its path if it is nested, or None if there is none.
    """
    return find_if(t, lambda leaf, _: leaves.same(leaf, x))


def get_leaves(x: Tree) -> list[Leaf]:
    """List the leaves of a nested tuple, from left to right.

    Args:
        x: A nested tuple, or a single leaf.

    Returns:
        A flat list.
    """
    return list(flatten_to_tuple(x))


def repeat_as_tuple(x: Any, n: int) -> tuple[Any, ...]:
    """Repeat a value `n` times.

    Args:
        x: Any value.
        n: A compile-time count of 1 or more.

    Returns:
        A tuple of `n` items, even if `n` is 1.
    """
    if (n := as_count(n, "count")) < 1:
        raise LayoutError(f"cannot repeat a value {n} times", fix="use a count of 1 or more.")
    return (x,) * n


def repeat(x: Any, n: int) -> Any:
    """Repeat a value `n` times, as a mode of a shape or a coordinate.

    Args:
        x: Any value.
        n: A compile-time count of 1 or more.

    Returns:
        A tuple of `n` items, or `x` itself if `n` is 1.
    """
    return x if as_count(n, "count") == 1 else repeat_as_tuple(x, n)


def repeat_like(x: Any, target: Tree) -> Tree:
    """Replace each leaf of `target` with `x`.

    Args:
        x: Any value.
        target: A nested tuple.

    Returns:
        A tuple that is nested like `target`.

    Example:
        >>> cute.repeat_like(0, (4, (2, 3)))
        (0, (0, 0))
    """
    return transform_leaf(lambda _: x, target)


def is_int_tuple(x: object) -> bool:
    """Test whether `x` is an integer or a nested tuple of integers.

    Args:
        x: Any object.

    Returns:
        True if every leaf is a compile-time or run-time integer.
    """
    return all(map(is_integer, flatten_to_tuple(x)))


def has_underscore(x: Tree) -> bool:
    """Test whether a coordinate holds None, which keeps a mode when slicing.

    Args:
        x: A coordinate.

    Returns:
        True if any leaf is None.
    """
    return type(None) in map(type, flatten_to_tuple(x))


def get_divisibility(x: Leaf) -> int:
    """Return the largest number that is known at compile time to divide `x`.

    Args:
        x: An integer, or a tuple of integers.

    Returns:
        A divisor of every leaf.
    """
    return leaves.common_divisor(*flatten_to_tuple(as_int_tuple(x, "value", basis=True)))


def product(a: Tree) -> Leaf:
    """Multiply all the leaves. The result never wraps.

    Args:
        a: A nested tuple, or a single leaf.

    Returns:
        The product.

    Example:
        >>> product((2, (3, 4)))
        24
    """
    if type(a) is int:
        return a
    if type(a) is tuple and (plain := _plain_product(a, 1)) is not None:
        return plain
    return reduce(leaves.mul, flatten_to_tuple(as_int_tuple(a, "shape")), 1)


def _plain_product(shape: tuple[Tree, ...], depth: int) -> int | None:
    """The fast path of `product`. None unless there are only tuples and Python ints."""
    result = 1
    for mode in shape:
        if type(mode) is tuple and depth < MAX_DEPTH:
            mode = _plain_product(mode, depth + 1)
        if type(mode) is not int:
            return None
        result *= mode
    return result


def total(terms: Sequence[Leaf]) -> Leaf:
    """The sum of one or more strides. One alone keeps its basis."""
    return reduce(leaves.add, terms)


def product_each(a: Tree) -> tuple[Leaf, ...]:
    """Multiply the leaves of each top-level mode.

    Args:
        a: A nested tuple, or a single leaf.

    Returns:
        A flat tuple with one product for each mode.

    Example:
        >>> product_each((2, (3, 4)))
        (2, 12)
    """
    return tuple(map(product, modes(as_tree(a))))


def product_like(a: Tree, target_profile: Tree) -> Tree:
    """Multiply together whatever `a` holds at each leaf of `target_profile`.

    Args:
        a: A nested tuple, or a single leaf.
        target_profile: A tuple that is nested as `a` is, or less deeply.

    Returns:
        The products, nested like `target_profile`.

    Example:
        >>> cute.product_like(((2, 3), (4, (5, 6))), (1, (1, 1)))
        (6, (4, 30))
    """
    a, target_profile = as_tree(a), as_tree(target_profile)
    if not isinstance(target_profile, tuple):
        return product(a)
    return tuple(product_like(x, p) for p, x in zip_modes(target_profile, a, "profile"))


def _divide(a: Tree, b: Tree, divide: Callable[[Leaf, Leaf], Leaf]) -> Tree:
    if not isinstance(a, tuple):
        return divide(a, product(b))
    if isinstance(b, tuple):
        padded = b + (1,) * (len(a) - len(b))
        return tuple(_divide(x, y, divide) for y, x in zip_modes(padded, a, "divisor"))
    quotients = []
    for index, mode in enumerate(a, 1):
        quotients.append(_divide(mode, b, divide))
        if index < len(a):
            b = divide(b, leaves.at_least_one(product(mode)))
    return tuple(quotients)


def ceil_div(a: Tree, b: Tree) -> Tree:
    return _divide(as_int_tuple(a, "shape"), as_int_tuple(b, "divisor"), leaves.ceil_div)


def shape_div(lhs: Tree, rhs: Tree) -> Tree:
    """Divide `rhs` out of the shape `lhs`, from the left.

    Args:
        lhs: A shape.
        rhs: An integer, or a tuple that divides mode by mode.

    Returns:
        What remains, nested like `lhs`.

    Raises:
        LayoutError: If neither of an extent and its divisor divides the other.

    Example:
        >>> shape_div((4, 5, 6), 40)
        (1, 1, 3)
    """

    def divide(a: Leaf, b: Leaf) -> Leaf:
        quotient = leaves.ceil_div(a, b)
        require(
            (leaves.mod(a, b) == 0) | (leaves.mod(b, leaves.at_least_one(a)) == 0),
            LayoutError,
            "shape_div({}, {}) is inexact: neither of {} and {} divides the other",
            *(pretty_str(lhs), pretty_str(rhs), a, b),
            fix="choose extents that divide, or round up with ceil_div.",
        )
        return quotient

    return _divide(as_int_tuple(lhs, "shape"), as_int_tuple(rhs, "divisor"), divide)


def round_up(a: Tree, b: Tree) -> Tree:
    """Round each leaf of `a` up to a multiple of the corresponding leaf of `b`.

    Args:
        a: An integer or a tuple of integers.
        b: An integer, or a tuple if `a` is one. Modes of `a` past its end are unchanged.

    Returns:
        The rounded values, nested like `a`.

    Example:
        >>> round_up((10, 16), (4, 8))
        (12, 16)
    """
    a, b = as_tree(a), as_tree(b)
    if isinstance(a, tuple):
        padded = b + (1,) * (len(a) - len(b)) if isinstance(b, tuple) else b
        return tuple(round_up(x, y) for y, x in zip_modes(padded, a, "multiple"))
    return leaves.mul(ceil_div(a, b), product(b))


def elem_less(lhs: Tree, rhs: Tree) -> Any:
    """Test whether every leaf of `lhs` is less than that of `rhs`, as a bounds check does.

    Args:
        lhs: A coordinate.
        rhs: A shape.

    Returns:
        A bool, or a `Boolean` if that depends on run-time values.

    Example:
        >>> elem_less((1, 7), (2, 8)), elem_less((1, 8), (2, 8))
        (True, False)
    """
    lhs, rhs = as_tree(lhs), as_tree(rhs)
    if not isinstance(lhs, tuple):
        return as_int_tuple(lhs, "coordinate") < product(rhs)
    tests = [elem_less(a, b) for a, b in zip_modes(lhs, rhs, "coordinate")]
    return reduce(lambda a, b: a & b, tests) if tests else True


def is_inside(coord: Tree, shape: Tree, *, open_ended: bool = False) -> bool:
    """False if a constant in `coord` is negative or, unless `open_ended`, past a known extent."""
    if isinstance(coord, tuple):
        for part, mode in zip_modes(coord, shape, "coordinate"):
            if part is not None and not is_inside(part, mode, open_ended=open_ended):
                return False
        return True
    if type(coord) is not int:
        return True
    return coord >= 0 and (
        open_ended or type(extent := product(shape)) is not int or coord < extent
    )


def check_inside(coord: Tree, shape: Tree, *, open_ended: bool = False) -> None:
    if not is_inside(coord, shape, open_ended=open_ended):
        raise LayoutError(
            f"{pretty_str(coord)} is outside the shape {pretty_str(shape)}",
            fix="use coordinates from 0 up to each extent; they do not count from the end.",
        )


def split_index(index: Leaf, shape: Sequence[Tree]) -> list[Leaf]:
    """One index as an index for each mode, first mode fastest. The last mode has no end."""
    parts = []
    index = leaves.natural(index) if len(shape) > 1 else index
    for mode in shape[:-1]:
        extent = leaves.at_least_one(product(mode))
        parts.append(leaves.mod(index, extent))
        index = leaves.floordiv(index, extent)
    return [*parts, index][: len(shape)]


def match_modes(coord: Tree, shape: Tree) -> Iterable[tuple[Tree, Tree]]:
    """Pair a coordinate's modes with a shape's. One index is split among them."""
    if isinstance(coord, tuple):
        return zip_modes(coord, shape, "coordinate")
    return zip(split_index(coord, shape), shape, strict=True)


def idx2crd(idx: Tree, shape: Tree) -> Tree:
    """Convert an index into a coordinate, with the first mode running fastest.

    Args:
        idx: An index, or a coordinate with an index for each mode.
        shape: The shape that it indexes.

    Returns:
        A coordinate that is nested like `shape`.

    Example:
        >>> idx2crd(11, (4, (2, 3)))
        (3, (0, 1))
    """
    idx, shape = as_int_tuple(idx, "coordinate"), as_int_tuple(shape, "shape")
    if not isinstance(shape, tuple) and not isinstance(idx, tuple):
        return idx
    return tuple(idx2crd(part, mode) for part, mode in match_modes(idx, shape))


def plain_offset(coord: Any, shape: Tree, stride: Tree) -> int | None:
    """A quick `offset_of`. It gives None unless all are Python's ints, and `coord` is inside."""
    if type(coord) is int:
        rest, total = _plain_split(coord, shape, stride)
        return None if rest else total
    if type(coord) is not tuple or type(shape) is not tuple or len(coord) != len(shape):
        return None
    total = 0
    for part, extent, step in zip(coord, shape, stride, strict=True):
        if (offset := plain_offset(part, extent, step)) is None:
            return None
        total += offset
    return total


def _plain_split(index: int, shape: Tree, stride: Tree) -> tuple[int, int]:
    """What is left of `index` past `shape`, which is negative on a failure, and the offset."""
    if type(shape) is not tuple:
        if type(shape) is int and type(stride) is int and shape > 0:
            return index // shape, index % shape * stride
        return -1, 0
    total = 0
    for at, extent in enumerate(shape):
        if type(extent) is type(step := stride[at]) is int and extent > 0:
            index, offset = index // extent, index % extent * step
        else:
            index, offset = _plain_split(index, extent, step)
        total += offset
    return index, total


def offset_of(coord: Tree, shape: Tree, stride: Tree) -> Leaf:
    """The inner product of a coordinate with the strides. `None` counts as 0."""
    if coord is None:
        return 0
    if not isinstance(shape, tuple) and not isinstance(coord, tuple):
        return leaves.mul(coord, stride)
    if type(coord) is int and (plain := plain_offset(coord, shape, stride)) is not None:
        return plain
    total = 0
    for index, (part, mode) in enumerate(match_modes(coord, shape)):
        total = leaves.add(total, offset_of(part, mode, stride[index]))
    return total


def keep_modes(x: Tree, coord: Tree, *, sliced: bool) -> Tree:
    """The parts of `x` where `coord` holds None (if `sliced`), or where it does not."""

    def kept(part: Tree, at: Tree) -> list[Tree]:
        if not isinstance(at, tuple):
            return [part] if (at is None) == sliced else []
        found = []
        for inner_at, mode in zip_modes(at, part, "coordinate"):
            if isinstance(inner_at, tuple):
                found += kept(mode, inner_at)
            elif (inner_at is None) == sliced:
                found.append(mode)
        return found

    whole = not isinstance(coord, tuple) and (coord is None) == sliced
    return x if whole else tuple(kept(x, coord))


def is_static_leaf(leaf: object) -> bool:
    if type(leaf) is int:
        return True
    if isinstance(leaf, ScaledBasis):
        return leaf.is_static()
    return leaf.is_constant if isinstance(leaf, Numeric) else not isinstance(leaf, leaves.SymInt)
