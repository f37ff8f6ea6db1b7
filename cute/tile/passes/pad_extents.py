"""The pad-extents pass.

Only the factors of an extent that divide the block's size spread over its threads, and an MMA takes
only multiples of its own shape. This pass chooses larger extents where that matters, and then asks
each op to keep the padding out of memory and out of its results.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from math import inf, prod
from typing import NamedTuple

from cute.dialects.ir.builder import current
from cute.dialects.ir.types import TileType
from cute.tile.analysis import views
from cute.tile.analysis.axis_groups import AxisGroups, Extents, shape_with
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.backend import TileBackend
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.padding import Axis, Padding, tiles_of
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.passes.infer_layouts import LayoutAssignment
from cute.tile.passes.select_mma import has_tensor_cores, tilings

_LEAST_RATIO, _LEAST_SAVED = 1.5, 8
"""A tile is padded only if each thread then holds fewer values by this factor, and by this many."""
_MMA_MULTIPLES, _K_MULTIPLES = (1, 8, 16, 32, 64, 128), (1, 4, 8, 16, 32)
_LARGE_ACCUMULATOR = 128
"""With more values than this in each thread, a GEMM is also padded to keep more warps busy."""


def pad_extents(kernel: Kernel, backend: TileBackend) -> None:
    """Pad extents that spread badly over the block, or keep a GEMM off the tensor cores."""
    nodes = list(kernel.ops())
    tiles = list(dict.fromkeys(var for node in nodes for var in tiles_of(node)))
    sizes = {*(x.origin.threads for x in tiles), *(extent for var in tiles for extent in var.shape)}
    gemms = [
        x
        for x in kernel.ops("tile.gemm")
        if has_tensor_cores(backend, *(y.dtype for y in x.operands))
    ]
    is_round = all(size & size - 1 == 0 for size in sizes)
    needy = [x for x in gemms if not _is_fast(x, backend)]
    if is_round and not needy:
        return
    groups, extents = AxisGroups(kernel), Extents()
    for gemm in needy:
        extents |= _for_tensor_cores(gemm, backend, groups, extents)
    groups.fixed |= {group for gemm in gemms for group in _mnk(gemm, groups)}
    _spread(nodes, groups, extents)
    tiles += (var for node in nodes for block in node.blocks for var in block.arguments)
    shapes = {var: shape_with(groups.of(var), extents) for var in tiles if var.is_tile}
    true_shapes = {var: var.shape for var, shape in shapes.items() if shape != var.shape}
    affected = [x for x in nodes if x.is_tile_op and not true_shapes.keys().isdisjoint(tiles_of(x))]
    for var in true_shapes:
        var.set_kind(TileType(var.dtype, shapes[var]))
    padding = Padding(true_shapes)
    for node in affected:
        node.definition.apply_padding(node, padding)


def _choices(
    axes: Iterable[Axis], multiples: Iterable[int], groups: AxisGroups, extents: Extents
) -> Iterator[Extents]:
    """Each way to round up some of these groups, starting with no change."""
    free = tuple(each for each in dict.fromkeys(axes) if each not in groups.fixed)
    rounded = (sorted({x + -x % each for each in multiples}) for x in shape_with(free, extents))
    return (extents | dict(zip(free, each, strict=True)) for each in product(*rounded))


def _mnk(gemm: Node, groups: AxisGroups) -> tuple[Axis, ...]:
    return *groups.of(gemm.result), groups.of(gemm["a"])[1]


def _is_fast(gemm: Node, backend: TileBackend) -> bool:
    shape = (*gemm.result.shape, gemm["a"].shape[1])
    if prod(shape[:2]) <= _LARGE_ACCUMULATOR * current().target.warp_size:
        return any(tilings(gemm, backend, shape))
    return any(
        prod(shape[:2]) <= _LARGE_ACCUMULATOR * x.busy_threads
        or x.busy_threads * _LEAST_RATIO > x.threads
        for x in tilings(gemm, backend, shape)
    )


def _for_tensor_cores(
    gemm: Node, backend: TileBackend, groups: AxisGroups, extents: Extents
) -> Extents:
    """The padding that leaves each thread the least work. An asynchronous MMA counts half."""
    axes, warps = _mnk(gemm, groups), gemm.threads // current().target.warp_size
    counts = {1, warps // (warps & -warps), *gemm["split"]}
    multiples = {count * each for count in counts for each in _MMA_MULTIPLES}

    def work(choice: Extents) -> tuple[float, int]:
        size = prod(shape := shape_with(axes, choice))
        each = (size / x.busy_threads / (1 + x.is_async) for x in tilings(gemm, backend, shape))
        return min(each, default=inf), size

    choices = (
        choice
        for along_k in _choices(axes[2:], _K_MULTIPLES, groups, extents)
        for choice in _choices(axes[:2], multiples, groups, along_k)
    )
    best = min(choices, key=work)
    return best if work(best)[0] < inf else extents


class _Tiles(NamedTuple):
    """Tiles whose axes are in these `groups`, with vectors of `run` elements along `axis`."""

    groups: tuple[Axis, ...]
    axis: int | None
    run: int
    threads: int

    def values(self, extents: Extents) -> int:
        """How many each thread holds."""
        shape = shape_with(self.groups, extents)
        return RegisterLayout.blocked(shape, self.threads, self.axis, self.run).size


def _held_tiles(nodes: list[Node], groups: AxisGroups) -> dict[_Tiles, int]:
    """Each kind of tile that threads hold, with the most values that one takes without padding."""
    kinds: dict[frozenset[object], _Tiles] = {}
    layouts, held = LayoutAssignment(nodes), dict[_Tiles, int]()

    def add(var: Var, axis: int | None, run: int) -> None:
        own = groups.of(var)
        key = frozenset(each for each, extent in zip(own, var.shape, strict=True) if extent > 1)
        kind = kinds.setdefault(key, _Tiles(own, axis, run, var.origin.threads))
        held[kind] = max(held.get(kind, 0), layouts.wanted(var).size)

    for region in (MemoryRegion(node) for node in nodes if node.get("memory")):
        add(region.tile, region.axis, region.vector_size)
    for node in (each for each in nodes if each.is_tile_op and not views.is_view(each)):
        if node.name != "tile.gemm" and not node.definition.is_cheap(node):
            tiles = [x for x in tiles_of(node) if not x.type.startswith("!tile.shared")]
        else:
            tiles = list(filter(layouts.takes_registers, node.results))
        for var in tiles:
            add(var, None, current().target.vector_bytes * 8 // var.dtype.memory_bits)
    return held


def _spread(nodes: list[Node], groups: AxisGroups, extents: Extents) -> None:
    """Update `extents` for each tile that spreads badly, from the largest."""
    held = _held_tiles(nodes, groups)
    for kind in sorted(held, key=lambda each: -prod(shape_with(each.groups, {}))):
        shape = shape_with(kind.groups, extents)
        before = min(
            kind.values(extents), held[kind] * prod(shape) // prod(shape_with(kind.groups, {}))
        )
        most = min(before / _LEAST_RATIO, before - _LEAST_SAVED)
        if most * kind.threads < prod(shape) or most < 1:
            continue
        related = [each for each in held if not set(each.groups).isdisjoint(kind.groups)]
        whole = kind.threads * kind.run
        multiples = [each for each in range(1, min(whole, 2 * max(shape)) + 1) if whole % each == 0]
        axes = (each for each, extent in zip(kind.groups, shape, strict=True) if extent > 1)
        choices = (
            each
            for each in _choices(axes, multiples, groups, extents)
            if prod(shape_with(kind.groups, each)) <= most * kind.threads
            and (kind.values(each) <= most)
        )
        extents |= min(
            [extents, *choices],
            key=lambda x: (sum(y.values(x) for y in related), prod(shape_with(kind.groups, x))),
        )
