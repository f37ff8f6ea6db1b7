"""Swizzles, and the composed layouts that apply one after a layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cute.core import leaves, tuples
from cute.core.display import Drawn
from cute.core.layout import Layout, Shaped, as_layout
from cute.core.leaves import Leaf
from cute.core.tuples import Tree, pretty_str
from cute.errors import LayoutError


class Static:
    """A compile-time description. Tracing compares it with ``==`` and never looks inside."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Swizzle(Static, Drawn):
    """A permutation of offsets that spreads rows over the banks of shared memory.

    It XORs `num_bits` bits, from bit `num_base` up, with those `num_shift` places higher.
    A negative shift exchanges the two roles.

    Args:
        num_bits: How many bits are changed.
        num_base: How many of the lowest bits are left alone.
        num_shift: The distance between the two groups of bits. Its magnitude is at least
            `num_bits`.

    Example:
        >>> print(Swizzle(2, 0, 2), [Swizzle(2, 0, 2)(i) for i in range(4, 8)])
        S<2,0,2> [5, 4, 7, 6]
    """

    num_bits: int
    num_base: int
    num_shift: int

    def __post_init__(self) -> None:
        bits, base, shift = self.num_bits, self.num_base, self.num_shift
        if (
            any(type(field) is not int for field in (bits, base, shift))
            or min(bits, base) < 0
            or not bits <= abs(shift) <= 62 - bits - base
        ):
            raise LayoutError(
                f"{self} is not a valid swizzle",
                fix="use compile-time integers with b >= 0, m >= 0, |s| >= b and b + m + |s| < 63.",
            )

    @property
    def period(self) -> int:
        """Adding a multiple of this before the swizzle is the same as adding it after."""
        return 1 << self.num_base + self.num_bits + abs(self.num_shift)

    @property
    def span(self) -> int:
        """The swizzle permutes each aligned run of this many offsets within itself."""
        return 1 << self.num_base + self.num_bits + max(-self.num_shift, 0) if self.num_bits else 1

    def __call__(self, offset: Leaf) -> Leaf:
        mask = (1 << self.num_bits) - 1 << self.num_base
        if self.num_shift >= 0:
            return offset ^ (offset >> self.num_shift & mask)
        return offset ^ (offset & mask) << -self.num_shift

    def rescaled(self, new_bits: int, old_bits: int) -> Swizzle:
        """Express the same permutation of memory for offsets in units of another size.

        Args:
            new_bits: The width of the new unit.
            old_bits: The width of the unit that this swizzle counts.

        Returns:
            A swizzle with another `num_base`.

        Raises:
            LayoutError: If this swizzle moves pieces smaller than the new unit.
        """
        base = self.num_base + old_bits.bit_length() - new_bits.bit_length()
        if base < 0 and self.num_bits:
            raise LayoutError(
                f"{self} on {old_bits}-bit elements moves pieces smaller than {new_bits} bits",
                fix="use a swizzle with a larger base, or narrower elements.",
            )
        return Swizzle(self.num_bits, max(base, 0), self.num_shift)

    def __repr__(self) -> str:
        return f"S<{self.num_bits},{self.num_base},{self.num_shift}>"


NO_SWIZZLE = Swizzle(0, 4, 3)


class ComposedLayout(Shaped, Drawn):
    """The function ``inner(offset + outer(coord))``.

    The shared-memory layouts of wgmma and TMA have `element_bits` set: their swizzle acts on byte
    addresses, as the hardware's does, and moves onto the pointer of a tensor made with them.

    Args:
        inner: A swizzle or a layout; or a Python function, which is called for each element.
        offset: What is added to the result of `outer`.
        outer: The layout that is applied first.
        element_bits: The width of an element if `inner` acts on byte addresses, or else None.
    """

    __slots__ = ("element_bits", "inner", "offset", "outer")
    inner: Any
    offset: Leaf
    outer: Any
    element_bits: int | None

    def __init__(
        self, inner: Any, offset: Tree, outer: Any, element_bits: int | None = None
    ) -> None:
        if not callable(inner) or isinstance(inner, type):
            raise LayoutError(
                f"the inner function of a composed layout cannot be {inner!r}",
                fix="pass a swizzle, a layout or a function; then the offset and the outer layout.",
            )
        offset = tuples.as_int_tuple(offset, "offset")
        outer = outer if isinstance(outer, ComposedLayout) else as_layout(outer)
        self._set(inner=inner, offset=offset, outer=outer, element_bits=element_bits)

    @property
    def domain(self) -> Layout:
        domain: Layout = self.outer.domain
        return domain

    def with_domain(self, domain: Layout, offset: Leaf = 0) -> ComposedLayout:
        if isinstance(self.outer, ComposedLayout):
            outer = self.outer.with_domain(domain, offset)
            return ComposedLayout(self.inner, self.offset, outer, self.element_bits)
        moved = leaves.add(self.offset, offset)
        return ComposedLayout(self.inner, moved, domain, self.element_bits)

    @property
    def on_elements(self) -> Any:
        """`inner` as a function of element offsets."""
        return self.inner.rescaled(self.element_bits, 8) if self.element_bits else self.inner

    def __call__(self, *coord: Tree) -> Any:
        at = tuples.as_int_tuple(
            coord[0] if len(coord) == 1 else coord, "coordinate", allow_none=True
        )
        if tuples.has_underscore(at):
            return self.slice_at(at)
        return self.on_elements(leaves.add(self.offset, self.outer(at)))

    def _identity(self) -> tuple[object, ...]:
        offset = tuples.transform_leaf(leaves.identity, self.offset)
        return self.inner, offset, self.outer, self.element_bits

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ComposedLayout) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        unit = f" o smem_ptr[{self.element_bits}b]" if self.element_bits else ""
        inner = getattr(self.inner, "__name__", self.inner)
        return f"{inner}{unit} o {pretty_str(self.offset)} o {self.outer}"


def make_swizzle(b: int, m: int, s: int) -> Swizzle:
    """Make the swizzle that XORs `b` bits, from bit `m` up, with the bits `s` places higher.

    Args:
        b: How many bits are changed.
        m: How many of the lowest bits are left alone.
        s: The shift. Its magnitude is at least `b`.

    Returns:
        ``Swizzle(b, m, s)``.

    Example:
        >>> cute.make_swizzle(3, 0, 3)(9)
        8
    """
    return Swizzle(*(tuples.as_count(field, "swizzle field") for field in (b, m, s)))


def make_composed_layout(inner: Any, offset: Tree, outer: Layout) -> ComposedLayout:
    """Make the layout ``coord -> inner(offset + outer(coord))``.

    Args:
        inner: A swizzle or a layout; or a Python function, which is called for each element.
        offset: What is added to the result of `outer`.
        outer: The layout that is applied first.

    Returns:
        A composed layout. Its `cosize` is that of `outer` alone.

    Example:
        >>> tile = make_composed_layout(make_swizzle(3, 0, 3), 0, Layout((8, 8), (8, 1)))
        >>> print(tile, tile(1, 0))
        S<3,0,3> o 0 o (8,8):(8,1) 9
    """
    return ComposedLayout(inner, offset, outer)


def get_swizzle_portion(layout: Layout | ComposedLayout) -> Swizzle:
    """Return the swizzle of a composed layout.

    Args:
        layout: A plain or composed layout.

    Returns:
        Its swizzle. If it has none, a swizzle that changes nothing.
    """
    swizzled = isinstance(layout, ComposedLayout) and isinstance(layout.inner, Swizzle)
    return layout.inner if swizzled else NO_SWIZZLE  # type: ignore[union-attr]


def get_nonswizzle_portion(layout: Layout | ComposedLayout) -> Layout | ComposedLayout:
    """Return a layout without its swizzle.

    Args:
        layout: A plain or composed layout.

    Returns:
        The layout under the swizzle, or `layout` itself if it has none.
    """
    if isinstance(layout, ComposedLayout) and isinstance(layout.inner, Swizzle):
        outer: Layout | ComposedLayout = layout.outer
        return outer
    return layout
