"""The assign-memory pass."""

from __future__ import annotations

from math import gcd

from cute.tile.analysis import views
from cute.tile.analysis.mma_tiling import K_AXES, MmaTiling, tiling_of
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.analysis.roles import crosses_roles, readers_by_role, role_of
from cute.tile.analysis.slices import stages_of
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, arguments_of, erase, redefine, update
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.ir.types import buffer

_VECTOR = 16
"""A copy engine moves rows of at least so many bytes."""


def assign_memory(kernel: Kernel, backend: TileBackend) -> None:
    """Put MMA operands and pipelined loads into buffers in shared memory, and lay those out."""
    buffers = _Buffers(backend)
    addressing = _address_tiles(kernel)
    for var in _passed_tiles(kernel):
        buffers.pass_on(var)
    for node in kernel.ops("tile.alloc_shared", "tile.load"):
        is_pipelined = _is_global_load(node.result) and stages_of(node) > 1
        is_pipelined = is_pipelined and not _is_left_to_threads(node.result, backend)
        if node.name == "tile.alloc_shared" or (is_pipelined and node.result not in addressing):
            buffers.panel_units[node.result] = 0
        elif _is_global_load(node.result) and views.operand_copies(node.result):
            buffers.panel_units[node.result] = 0  # Threads would load an MMA's layout slowly.
    for mma in kernel.ops("tile.mma"):
        buffers.place_operands(mma)
    stores = (x for x in kernel.ops("tile.store") if x["x"] not in buffers.panel_units)
    for store in list(filter(_can_bypass_registers, stores)):
        load = store["x"].node
        redefine(store, "tile.async_copy", **arguments_of(load), dst=store["memory"])
        erase(load)
    for var in buffers.panel_units:
        buffers.make_buffer(var)
    for var in (node.result for node in kernel.ops() if node.definition.result_is_buffer):
        var.set_kind(buffer(var.dtype, SharedLayout.row_major(var.shape, _item(var))))


def _passed_tiles(kernel: Kernel) -> list[Var]:
    """Those that go from one of the user's warp roles to another."""
    reads = (x for node in kernel.ops() if kernel.get("roles") for x in node.operands if x.is_tile)
    return list(filter(crosses_roles, dict.fromkeys(map(views.root_of, reads))))


def _item(var: Var) -> int:
    return var.dtype.memory_bits // 8


def _is_global_load(var: Var) -> bool:
    return var.node.name == "tile.load" and MemoryRegion(var.node).is_global and bool(var.shape)


def _is_left_to_threads(var: Var, backend: TileBackend) -> bool:
    """Whether it is a few rows or columns, such as of scale factors, that no producer can load.

    The threads would have to stage it themselves, which takes a barrier in each iteration.
    """
    if len(var.shape) != 2:
        return False
    is_thin = 1 in var.shape or var.shape[MemoryRegion(var.node).axis or 0] * _item(var) < _VECTOR
    is_small = is_thin and max(var.shape) <= 2 * var.node.threads
    has_mma = any(x.name == "tile.mma" and tiling_of(x).is_async for x in var.block.nodes)
    producers = [each for each in backend.copy_engines() if each.producer_threads]
    if not (is_small and has_mma and producers):
        return False
    return not any(each.can_load_small(MemoryRegion(var.node)) for each in producers)


def _address_tiles(kernel: Kernel) -> set[Var]:
    """The tiles from which indices and masks are computed. Threads need those in registers."""
    names = ("indices", "mask")
    pairs = (zip(node.operand_names, node.operands, strict=False) for node in kernel.ops())
    pending, found = [var for each in pairs for name, var in each if name in names], set()
    while pending:
        if (var := pending.pop()).is_tile and var not in found and not var.carried:
            found.add(var)
            pending += var.node.operands
    return found


def _can_bypass_registers(store: Node) -> bool:
    """Whether it fills a user's shared tile, for later reads, with a load that has no other use."""
    x: Var = store["x"]
    memory = store["memory"]
    if not (
        memory.is_tile and _is_global_load(x) and x.block is store.block and x.users == [store]
    ):
        return False
    region, nodes = MemoryRegion(x.node), x.block.nodes
    between = nodes[nodes.index(x.node) + 1 : nodes.index(store)]
    return (
        MemoryRegion(store).is_whole
        and views.last_use(memory) is not store
        and not region.is_masked_or_gathered
        and region.axis == len(memory.shape) - 1
        and all(each is memory.node or (each.is_pure and not each.is_tile_op) for each in between)
    )


class _Buffers:
    """`panel_units` has the tiles that go to shared memory, with what their panels must divide."""

    def __init__(self, backend: TileBackend) -> None:
        self._backend, self.panel_units, self._axes = backend, dict[Var, int](), dict[Var, int]()

    def _contiguous_axis(self, var: Var) -> int:
        axis = MemoryRegion(var.node).axis if _is_global_load(var) else self._axes.get(var)
        return len(var.shape) - 1 if axis is None else axis

    def _layout(self, var: Var, unit: int = 0) -> SharedLayout:
        return self._backend.shared_layout(var.shape, _item(var), self._contiguous_axis(var), unit)

    def _can_read_in_place(self, var: Var, k_axis: int, tiling: MmaTiling) -> bool:
        """Whether the instruction can read an operand where a load or the user puts it."""
        root, window = views.root_of(var), views.window_of(var)
        if not (_is_global_load(root) or root in self.panel_units):
            return False
        if not tiling.is_async:
            return bool(tiling.atom or window)
        if window is None:
            return False
        layout = self._layout(root)
        return self._backend.can_read_in_place(layout, window.axes[k_axis] == layout.axis)

    def _copy_of(self, var: Var, axis: int) -> Var:
        """It is made as soon as the tile is, and so not in each iteration of an inner loop."""
        is_result = var.node.block is var.block
        at = InsertionPoint.after(var.node) if is_result else InsertionPoint.at_start(var.block)
        at.role = var.origin.role
        copy = at.to_buffer(var, SharedLayout.row_major(var.shape, _item(var)))
        self._axes[copy] = axis
        return copy

    def pass_on(self, var: Var) -> None:
        """Other roles read a load where it arrives, and any other tile from a copy."""
        readers = readers_by_role(var)
        if not _is_global_load(var):
            others = [x for role, own in readers.items() if role != role_of(var) for x in own]
            views.redirect_readers(var, copy := self._copy_of(var, len(var.shape) - 1), others)
            copy.node.kernel.reindex()
            var = copy
        self.panel_units[var] = 0

    def place_operands(self, mma: Node) -> None:
        tiling = tiling_of(mma)
        for name, k_axis in K_AXES.items():
            if mma.get(f"{name}_in_registers"):  # A back end's pass has chosen that.
                continue
            if not self._can_read_in_place(mma[name], k_axis, tiling):
                if name == "a" and tiling.atom:
                    mma.named["a_in_registers"] = True
                    continue
                update(mma, **{name: self._copy_of(mma[name], k_axis)})
            root, unit = views.root_of(mma[name]), 0
            if window := views.window_of(mma[name]):
                unit = window.starts[axis := self._contiguous_axis(root)]
                if tiling.is_async and tiling.atom and window.axes[k_axis] != axis:
                    unit = gcd(unit, tiling.atom.shape[1 - k_axis])
            self.panel_units[root] = gcd(self.panel_units.get(root, 0), unit)

    def make_buffer(self, var: Var) -> None:
        node, kind = var.node, buffer(var.dtype, self._layout(var, self.panel_units[var]))
        var.set_kind(kind)
        if node.name == "tile.load":
            InsertionPoint.after(node).add("tile.async_copy", **arguments_of(node), dst=var)
        redefine(node, "tile.alloc", mutable=node.name == "tile.alloc_shared" or None)
