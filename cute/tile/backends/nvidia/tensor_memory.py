"""Fragments in tensor memory: the allocate-tensor-memory pass, and threads' loads and stores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from cute import arch
from cute.core.layout import Layout
from cute.core.numeric import Int32
from cute.core.tensor import Tensor
from cute.core.tuples import round_up
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import only_if
from cute.dialects.ir.types import VectorType, register_text
from cute.dialects.ir.vectors import TensorSSA, regrouped
from cute.errors import ArchitectureError
from cute.isa.nvidia.targets import WARP_SIZE, WARPGROUP_SIZE
from cute.tile.analysis import views
from cute.tile.analysis.effects import ByteRange, fragment_effects
from cute.tile.analysis.mma_tiling import tiling_of
from cute.tile.analysis.slices import program_of
from cute.tile.backend import Rules, TileBackend
from cute.tile.ir.editing import InsertionPoint, update
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.ir.types import FragmentType, buffer
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import assembled, picker, when
from cute.tile.passes.allocate_memory import live_ends

LANES, COLUMNS, COLUMN_ALIGNMENT, _FEWEST_COLUMNS = 128, 512, 8, 32
_STRIP, _MOST_REGISTERS = 16, 64
"""One load or store moves a strip of 16 rows, and at most this many registers of each thread."""


def scale_columns(rows: int, factors: int) -> int:
    """A column has four factors of 32 rows, and MMAs address groups of four columns."""
    return -(-rows // LANES) * factors


def columns_of(tile: Var) -> int:
    """Those that a tile takes. Each 128 of its rows lie side by side."""
    if tile.node.get("holds_scales"):
        return scale_columns(*tile.shape)
    return -(-tile.shape[0] // LANES) * tile.shape[1] * tile.dtype.width // 32


def allocate_tensor_memory(kernel: Kernel, backend: TileBackend) -> None:
    """Give each fragment its columns of tensor memory, by first fit, and allocate them all."""
    if not (fragments := kernel.ops("tile.alloc_fragment")):
        return
    ends, taken = live_ends(kernel, fragment_effects), dict[Node, ByteRange]()
    for node in fragments:
        live = [each for other, each in taken.items() if ends[other.result] >= node.position]
        size = columns_of(node.result) * node.get("stages", 1)
        starts = sorted({0, *(round_up(each.end, COLUMN_ALIGNMENT) for each in live)})
        free = (
            x for x in (ByteRange(at, at + size) for at in starts) if not any(map(x.overlaps, live))
        )
        if (found := taken.setdefault(node, next(free))).end > COLUMNS:
            node.set_location()
            held = sum(x.end - x.start for x in live)
            raise ArchitectureError(
                f"tensor memory has no room for the {size} columns of {node.result}\n"
                f"A block can have {COLUMNS}, and other MMAs hold {held}.",
                fix="use fewer columns, and a multiple of 128 rows.",
            )
    base = _allocate(kernel, max(each.end for each in taken.values()))
    for node, found in taken.items():
        update(node, base=base, column=found.start)
        # Two warpgroups reach the same lanes, so one's write must follow the other's reads.
        is_reused = sum(map(found.overlaps, taken.values())) > 1
        is_shared = node.result.layout.is_replicated and not node.get("holds_scales")
        if kernel.threads > WARPGROUP_SIZE and (is_reused or is_shared):
            stores = [x for x in node.result.users if x.name == "tile.fragment_store"]
            is_loaded = any(x.name == "tile.fragment_load" for x in node.result.users)
            for store in [node] * bool(node["x"]) + stores:
                InsertionPoint.before(store).add("tile.barrier")
                if is_shared and is_loaded:  # A loop may run no MMA, whose barrier would do.
                    InsertionPoint.after(store).add("tile.barrier")


def _allocate(kernel: Kernel, needed: int) -> Var:
    columns = max(1 << (needed - 1).bit_length(), _FEWEST_COLUMNS)
    group = max(each.get("cta_group", 1) for each in kernel.ops("tile.async_mma"))
    first = next(iter(kernel.ops("tile.init_pipelines")), program_of(kernel)[0])
    at, word = InsertionPoint.before(first, kernel), buffer(Int32, SharedLayout.row_major((1,), 4))
    slot = at.add("tile.alloc", word, use="address", permanent=True).result
    base = at.add("tile.alloc_tensor_memory", "i32", slot=slot, columns=columns, cta_group=group)
    InsertionPoint.at_end(kernel.main_block, kernel).add(
        "tile.free_tensor_memory", base=base.result
    )
    kernel.named["resident_blocks"] = COLUMNS // columns
    return base.result


def fence_after_sync() -> None:
    current().emit("isa.tcgen05_fence", after=True)


def _fence_before_sync() -> None:
    current().emit("isa.tcgen05_fence", after=False)


def _sync_pair() -> None:
    arch.cluster_arrive()
    arch.cluster_wait()


def _alloc(node: Node, gpu: Emitter) -> Value:
    slot, group = gpu[node["slot"]].pointer(0, 4), node["cta_group"]
    if group > 1:  # The other block must have started.
        _sync_pair()
    with only_if(gpu.warp == 0):
        columns = value_of(node["columns"], Int32)
        current().emit("isa.tcgen05_alloc", dst=slot.value, columns=columns, cta_group=group)
        current().emit("isa.tcgen05_relinquish", cta_group=group)
    _fence_before_sync()
    arch.sync_threads()
    fence_after_sync()
    return value_of(Tensor(slot, Layout(1))[0], Int32)


def _free(node: Node, gpu: Emitter) -> None:
    columns, group = (node["base"].node[name] for name in ("columns", "cta_group"))
    _fence_before_sync()
    _sync_pair() if group > 1 else gpu.barrier()
    with only_if(gpu.warp == 0):
        fence_after_sync()
        given = {"address": gpu[node["base"]], "columns": value_of(columns, Int32)}
        current().emit("isa.tcgen05_dealloc", **given, cta_group=group)


@dataclass(frozen=True)
class _Fragment:
    """What a fragment is lowered to. An MMA of 64 rows uses half of each warp's lanes."""

    tile: Var
    start: Any
    mma_rows: int
    is_accumulator: bool

    def address(self, row: Any, column: Any) -> Value:
        lane, width = row % LANES, self.tile.dtype.width
        if self.mma_rows < LANES:
            lane = lane % 64 // _STRIP * WARP_SIZE + lane // 64 * _STRIP + lane % _STRIP
        offset = (row // LANES * self.tile.shape[1] + column) * width // 32
        return value_of(self.start + (lane << 16) + offset, Int32)

    def accesses(self, gpu: Emitter) -> Iterator[tuple[list[int], Value, str]]:
        """The values, the address and the shape of each of a warp's loads or stores."""
        layout: RegisterLayout = self.tile.layout
        run = 2 if self.is_accumulator else 32 // self.tile.dtype.width
        strips: dict[int, list[int]] = defaultdict(list)

        def register_order(value: int) -> tuple[int, ...]:
            row, column = layout.of_value(value)
            return column // (4 * run), row, column

        for value in sorted(range(layout.size), key=register_order):
            strips[layout.of_value(value)[0] // _STRIP].append(value)
        top, left = layout.of_thread(gpu.warp * WARP_SIZE)
        for values in strips.values():
            while values:
                most = min(len(values), _MOST_REGISTERS * 32 // self.tile.dtype.width)
                own, values = values[: (count := 1 << most.bit_length() - 1)], values[count:]
                row, column = layout.of_value(own[0])
                shape = "16x256b" if self.is_accumulator else "16x128b"
                yield own, self.address(top + row, left + column), shape


@dataclass(frozen=True)
class _Scales:
    """What a fragment of scale factors is lowered to. Each warp's lanes hold a copy of them all."""

    rows: int
    start: Any

    def address(self, row: int, word: int, lane: Any = 0) -> Value:
        column = word * scale_columns(self.rows, 4) + row // WARP_SIZE
        return value_of(self.start + (lane << 16) + column, Int32)


def _write_scales(node: Node, gpu: Emitter, start: Any) -> _Scales:
    (rows, factors), layout = node.result.shape, node.result.layout
    made, pick = _Scales(rows, start), picker(regrouped(gpu.read(node["x"], layout), Int32))
    count = rows // WARP_SIZE
    run = count & -count
    with when(gpu.warp < LANES // WARP_SIZE):
        fence_after_sync()
        for word, first in product(range(factors // 4), range(0, count, run)):
            words = pick(range(word * count + first, word * count + first + run)).value
            address = made.address(first * WARP_SIZE, word, gpu.warp * WARP_SIZE)
            current().emit("isa.tcgen05_st", address=address, words=words, access_shape="32x32b")
        current().emit("isa.tcgen05_wait", stores=True)
        _fence_before_sync()
    return made


def _write(fragment: _Fragment, x: Var, gpu: Emitter) -> None:
    pick = picker(gpu.read(x, layout := fragment.tile.layout))
    with when(layout.is_first(gpu.warp * WARP_SIZE)):
        fence_after_sync()
        for values, address, shape in fragment.accesses(gpu):
            words = regrouped(pick(values), Int32).value
            current().emit("isa.tcgen05_st", address=address, words=words, access_shape=shape)
        current().emit("isa.tcgen05_wait", stores=True)
        _fence_before_sync()


def _alloc_fragment(node: Node, gpu: Emitter) -> _Fragment | _Scales:
    var, start = node.result, gpu.number(node["base"], Int32) + node["column"]
    if node.get("holds_scales"):
        return _write_scales(node, gpu, start) if node["x"] else _Scales(var.shape[0], start)
    mma = next(
        x
        for x in node.kernel.ops("tile.async_mma")
        for y in fragment_effects(x)
        if y.through is var
    )
    atom = tiling_of(mma).atom
    assert atom
    made = _Fragment(var, start, atom.m, views.allocation_of(mma["acc"]) is var)
    if node["x"]:
        _write(made, node["x"], gpu)
    return made


def _load(node: Node, gpu: Emitter) -> TensorSSA:
    fence_after_sync()
    loaded = []
    for values, address, shape in gpu[node["fragment"]].accesses(gpu):
        kind = register_text(Int32, len(values))
        words = current().emit("isa.tcgen05_ld", kind, address=address, access_shape=shape)
        loaded.append((values, TensorSSA(words, VectorType(Int32, len(values)))))
    current().emit("isa.tcgen05_wait", stores=False)
    _fence_before_sync()
    pieces = ((values, regrouped(words, node.result.dtype)) for values, words in loaded)
    return assembled(pieces, range(node.result.layout.size))


def _subview(node: Node, gpu: Emitter) -> Any:
    if not isinstance(node.result.kind, FragmentType):
        return node.definition.lower(node, gpu)
    whole, index = gpu[node["buffer"]], gpu.number(node["index"], Int32)
    return replace(whole, start=whole.start + index * columns_of(node.result))


RULES: Rules = {
    "tile.alloc_tensor_memory": _alloc,
    "tile.free_tensor_memory": _free,
    "tile.alloc_fragment": _alloc_fragment,
    "tile.fragment_load": _load,
    "tile.fragment_store": lambda node, gpu: _write(gpu[node["fragment"]], node["x"], gpu),
    "tile.subview": _subview,
}
