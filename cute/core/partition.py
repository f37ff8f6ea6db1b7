"""How a tiled copy or a tiled MMA partitions a tile among its threads, as pure layout algebra.

A thread-value (TV) layout maps (thread, value) to a column-major index into a tile.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cute.core import tuples
from cute.core.compose import composition
from cute.core.inverses import complement, left_inverse, right_inverse
from cute.core.layout import Layout, Shaped, as_layout, concatenate, domain_of
from cute.core.leaves import Leaf
from cute.core.modes import cosize, is_static, rank, shape, size, slice_
from cute.core.recast import upcast
from cute.core.simplify import coalesce_static, filter
from cute.core.swizzle import Static
from cute.core.tiling import (
    logical_divide,
    logical_product,
    raked_product,
    tiled_product,
    zipped_divide,
)
from cute.core.tuples import Tree, pretty_str, product_each, repeat
from cute.errors import LayoutError

OPERAND_MODES = {"A": (0, 2), "B": (1, 2), "C": (0, 1)}
"""Which of M, N and K each operand of an MMA spans."""


def _check_numbering(layout: Layout, what: str) -> None:
    if not is_static(layout) or size(right_inverse(layout)) != size(layout) or not size(layout):
        raise LayoutError(
            f"the {what} layout {layout} does not number its {what}s 0, 1, 2, ... once each",
            fix="use a compact compile-time layout, such as one from make_ordered_layout.",
        )


def _check_rank(tensor: Shaped, needed: int, user: str) -> None:
    if rank(domain_of(tensor)) < needed:
        raise LayoutError(
            f"{user} partitions {needed} modes, but {tensor} has {rank(tensor)}",
            fix=f"pass a tensor with at least {needed} modes.",
        )


def make_layout_tv(thr_layout: Layout, val_layout: Layout) -> tuple[Tree, Layout]:
    """Compute the tile that a grid of threads covers, and its thread-value (TV) layout.

    Args:
        thr_layout: A compact layout from a position in the grid of threads to a thread's index.
        val_layout: A compact layout from a position in one thread's block to a value's index.

    Returns:
        The shape of the tile, and the layout from (thread, value) to a column-major index into it.

    Raises:
        LayoutError: If a layout does not give 0, 1, 2, ... once each, or has run-time values.

    Example:
        >>> print(*make_layout_tv(Layout((2, 4), (4, 1)), Layout((1, 8))))
        (2, 32) ((4,2),8):((16,1),2)
    """
    threads, values = as_layout(thr_layout), as_layout(val_layout)
    _check_numbering(threads, "thread")
    _check_numbering(values, "value")
    owners = raked_product(threads, values)
    tv = composition(right_inverse(owners), Layout((size(threads), size(values))))
    return product_each(owners.shape), tv


@dataclass(frozen=True)
class CopyTiling(Static):
    """A copy atom repeated over threads and values. `tv` indexes the tile that `tiler` cuts.

    `source` and `destination` are the atom's own TV layouts; `reference` is the one of them that
    `tv` is written for.
    """

    source: Layout
    destination: Layout
    reference: Layout
    tv: Layout
    tiler: Any

    def __post_init__(self) -> None:
        if not is_static((self.tv, self.tiler)) or rank(self.tv) != 2:
            raise LayoutError(
                f"{self.tv} over the tile {pretty_str(self.tiler)} is not a thread-value layout",
                fix="use a compile-time layout with two modes, threads and values.",
            )
        for mode, what in enumerate(("threads", "values for each thread")):
            have, need = size(self.tv, mode), size(self.reference, mode)
            if have % need:
                raise LayoutError(
                    f"the copy atom takes {need} {what}, but the layout {self.tv} has {have}",
                    fix=f"give the layout a multiple of {need} {what}, or use a smaller atom.",
                )
        if cosize(self.tv) > size(self.tiler):
            raise LayoutError(
                f"{self.tv} reaches outside the tile {pretty_str(self.tiler)}",
                fix="take the layout and the tile from one call of make_layout_tv.",
            )

    def _for_side(self, side: Layout) -> Layout:
        """(thread, (atom's values, atoms)) -> index in the tile."""
        by_atom = zipped_divide(self.tv, product_each(self.reference.shape))
        one, rest = composition(by_atom, (composition(right_inverse(self.reference), side), None))
        zipped = concatenate(concatenate(pair) for pair in zip(one, rest, strict=True))
        return coalesce_static(zipped, (1, (1, 1)))

    @cached_property
    def source_tv(self) -> Layout:
        return self._for_side(self.source)

    @cached_property
    def destination_tv(self) -> Layout:
        return self._for_side(self.destination)

    def tv_in_tile(self, side_tv: Layout) -> Layout:
        """One side's TV layout, with its modes split where the tile's are."""
        split: Layout = composition(Layout(shape(self.tiler)), side_tv)
        return split

    def partition(self, tensor: Shaped, side_tv: Layout, thread: Leaf) -> Any:
        """(values, tiles in M, tiles in N, ...) of one thread."""
        _check_rank(tensor, rank(self.tiler), "this copy")
        tiles = composition(zipped_divide(tensor, self.tiler), (side_tv, None))
        return slice_(tiles, ((thread, None), repeat(None, rank(tiles, 1))))

    def retile(self, fragment: Shaped) -> Any:
        """Regroup a thread's (values, M, N, ...) as this copy's `partition` would have it."""
        _check_rank(fragment, rank(self.tiler) + 1, "this copy")
        values = size(fragment, 0)
        owners = composition(right_inverse(self.tv), Layout(shape(self.tiler)))
        groups = upcast(owners, size(self.tv, 0) * values)
        order = logical_product(Layout(values), right_inverse(groups))
        by_atom = zipped_divide(order, Layout(size(self.reference, 1)))
        tiles = zipped_divide(fragment, (values, *product_each(groups.shape)))
        regrouped = composition(tiles, (by_atom, None))
        retiled = slice_(regrouped, (None, (0, *[None] * (rank(fragment) - 1))))
        if is_static(fragment) and size(retiled) != size(fragment):
            raise LayoutError(
                f"this copy would move {size(retiled)} values of a fragment that has "
                f"{size(fragment)}, in the shape {pretty_str(fragment.shape)}",
                fix="make the fragment from a partition of the same MMA, or use a smaller atom.",
            )
        return retiled


def smallest_tile(tv: Layout, tile: tuple[int, ...], values: int) -> tuple[Layout, Any]:
    """The TV layout and tiler of just the first `values` values of each thread of `tv`."""
    if values > size(tv, 1):
        raise LayoutError(
            f"the copy atom moves {values} values, but each thread holds {size(tv, 1)} of {tv}",
            fix="use a smaller atom, or a larger permutation_mnk in the tiled MMA.",
        )
    return _cut_to_fit(composition(tv, Layout((size(tv, 0), values))), tile)


def _cut_to_fit(tv: Layout, tile: tuple[int, ...]) -> tuple[Layout, Any]:
    """The tiler of the elements of `tile` that `tv` names, and `tv` as indices into those."""
    axes = (Layout(tile, tuple(int(i == j) for j in range(len(tile)))) for i in range(len(tile)))
    tiler = tuple(filter(composition(axis, tv)) for axis in axes)
    return composition(left_inverse(composition(Layout(tile), tiler)), tv), tiler


def cotiled(offsets_tv: Layout, data: Layout) -> tuple[Layout, Any]:
    """The TV layout and tiler with which each (thread, value) gets its offset out of `data`."""
    tv = composition(left_inverse(data), offsets_tv)
    wanted = coalesce_static(offsets_tv)
    if cosize(tv) > size(data) or coalesce_static(composition(data, tv)) != wanted:
        raise LayoutError(
            f"{offsets_tv} gives offsets that {data} does not have",
            fix="map each thread and value to an element of the data.",
        )
    return _cut_to_fit(tv, tuples.product_each(tuples.modes(data.shape)))


@dataclass(frozen=True)
class MmaTiling(Static):
    """An MMA atom of `shape_mnk`, run by `atom_threads` threads, repeated as `atom_layout` says."""

    shape_mnk: tuple[int, int, int]
    atom_threads: int
    atom_tv: tuple[Layout, Layout, Layout]
    atom_layout: Layout
    permutation: tuple[Any, ...]

    def __post_init__(self) -> None:
        if rank(self.atom_layout) != 3 or len(self.permutation) != 3:
            raise LayoutError(
                f"a tiled MMA has modes M, N and K, not those of {self.atom_layout} "
                f"and {pretty_str(self.permutation)}",
                fix="give atom_layout_mnk and permutation_mnk at most three modes.",
            )
        _check_numbering(self.atom_layout, "atom")
        for mode, name in enumerate("MNK"):
            if not is_static(self.permutation[mode]) or self.tile_size(mode) % self._covered(mode):
                raise LayoutError(
                    f"the atoms cover {self._covered(mode)} elements in {name}, which does not "
                    f"divide the permutation {pretty_str(self.permutation[mode])}",
                    fix=f"make its size a compile-time multiple of {self._covered(mode)}.",
                )
            if not 0 < self.tile_size(mode) == size(filter(as_layout(self.tile(mode)))):
                raise LayoutError(
                    f"{pretty_str(self.permutation[mode])} is not a permutation of {name}",
                    fix="use a positive extent, or a layout that gives each index once.",
                )

    def _covered(self, mode: int) -> int:
        return int(self.shape_mnk[mode] * size(self.atom_layout, mode))

    def tile(self, mode: int) -> Any:
        return self._covered(mode) if self.permutation[mode] is None else self.permutation[mode]

    def tile_size(self, mode: int) -> int:
        return int(size(self.tile(mode)))

    def tile_shape(self, operand: str) -> tuple[int, ...]:
        return tuple(map(self.tile_size, OPERAND_MODES[operand]))

    @cached_property
    def threads_vmnk(self) -> Layout:
        """(thread of an atom, atom in M, atom in N, atom in K) -> thread."""
        threads: Layout = tiled_product(Layout(self.atom_threads), self.atom_layout)
        return threads

    def thread_fragments(self, operand: str, tensor: Shaped) -> Any:
        """((thread of an atom, (atom row, atom column)), (value, (rest row, rest column, ...)))."""
        _check_rank(tensor, 2, "an MMA")
        spanned = OPERAND_MODES[operand]
        permuted = logical_divide(tensor, tuple(map(self.tile, spanned)))
        by_atom = zipped_divide(permuted, tuple(self.shape_mnk[mode] for mode in spanned))
        (threads, values), rest = composition(
            by_atom.domain, (self.atom_tv["ABC".index(operand)], None)
        )
        atoms, repeats = zipped_divide(rest, tuple(size(self.atom_layout, m) for m in spanned))
        fragments = concatenate([concatenate([threads, atoms]), concatenate([values, repeats])])
        return tensor.with_domain(fragments)

    def partition(self, operand: str, tensor: Shaped, thread: Leaf) -> Any:
        """(values, repeats in the first mode, repeats in the second, ...) of one thread."""
        fragments = self.thread_fragments(operand, tensor)
        lane, *atom = self.threads_vmnk.get_flat_coord(tuples.as_int_tuple(thread, "thread index"))
        position = tuple(atom[mode] for mode in OPERAND_MODES[operand])
        return slice_(fragments, ((lane, position), (None, repeat(None, rank(fragments, (1, 1))))))

    def tv(self, operand: str) -> Layout:
        """The TV layout of all the threads over one tile of `operand`."""
        (lanes, atoms), values = self.thread_fragments(operand, Layout(self.tile_shape(operand)))
        along = dict(zip(OPERAND_MODES[operand], atoms, strict=True))
        every_atom = [along.get(m, Layout(size(self.atom_layout, m), 0)) for m in range(3)]
        vmnk = self.threads_vmnk
        numbering = right_inverse(concatenate([vmnk, complement(vmnk)]))
        return concatenate([composition(concatenate([lanes, *every_atom]), numbering), values])
