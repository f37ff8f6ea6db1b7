"""Loads of which only some rows are needed, by a count that the host knows.

The host gives TMA's descriptor a box of that height, and each wgmma that reads the tile as its B
takes only that many columns. One binary thereby has tiles of several sizes.
"""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Float32, Int32, operate
from cute.isa.nvidia.mma import WarpgroupMma
from cute.tile.analysis import views
from cute.tile.analysis.mma_tiling import tiling_of
from cute.tile.analysis.slices import is_known_on_host
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import InsertionPoint, erase
from cute.tile.ir.graph import Kernel, Node, Var

STEP, COUNT = 8, 8
"""A wgmma's N is a multiple of `STEP`. Each of `COUNT` widths takes a copy of the main loop."""


def _widths(most: int) -> range:
    return range(most, 0, -STEP)[:COUNT]


def _stages(copy: Node) -> list[Var]:
    """Each view of one stage of the buffer that a copy fills."""
    return [x.result for x in views.allocation_of(copy["dst"]).users if x.name == "tile.subview"]


def _readers(copy: Node) -> list[Node]:
    return [reader for stage in _stages(copy) for reader in views.readers(stage)]


def _takes_rows_as_columns(mma: Node, buffer: Var) -> bool:
    """Whether each of its instructions has all the rows of a stage as the columns of B."""
    if mma.name != "tile.async_mma" or views.allocation_of(mma["a"]) is buffer:
        return False
    atom, window = tiling_of(mma).atom, views.window_of(mma["b"])
    if not (isinstance(atom, WarpgroupMma) and atom.c is Float32) or atom.is_sparse or not window:
        return False
    is_stage = views.allocation_of(window.root) is buffer
    return is_stage and window.axes == (1, 0) and atom.n == buffer.shape[0]


def can_leave_out_rows(copy: Node) -> bool:
    """Whether a TMA copy can skip the rows that are not needed, as nothing would read them."""
    if not (copy.get("rows") and is_known_on_host(copy["rows"])):
        return False
    if copy["dst"].layout.axis != 1 or copy["window"] or copy.get("extents"):
        return False
    if any(x is not copy and x.get("dst") is stage for stage in _stages(copy) for x in stage.users):
        return False
    readers, buffer = _readers(copy), views.allocation_of(copy["dst"])
    loops = {each.block.owner for each in readers if each.block}
    is_one_loop = len(loops) == 1 and all(x.get("stages") and not x.results for x in loops)
    return is_one_loop and all(_takes_rows_as_columns(each, buffer) for each in readers)


def box_rows(rows: Any, most: int, blocks: int) -> Any:
    """What each of `blocks` loads, so that the narrowest wgmma with `rows` columns is covered.

    Each block's part starts where the swizzle's pattern does.
    """
    clamped = Int32(operate("min", operate("max", rows, _widths(most)[-1]), most))
    return ((clamped + blocks - 1) // blocks + STEP - 1) & -STEP


def narrow_mmas(kernel: Kernel, backend: TileBackend) -> None:
    """Copy a main loop for each width of wgmma that a load's run-time `rows` may call for.

    A branch inside the loop would cost each iteration about 20 ns.
    """
    for copy in kernel.ops("tile.async_copy"):
        if rows := copy["descriptor"] and copy["descriptor"].node["rows"]:
            buffer = views.allocation_of(copy["dst"])
            for loop in dict.fromkeys(each.block.owner for each in _readers(copy) if each.block):
                _copy_for_each_width(loop, buffer, rows)


def _copy_for_each_width(loop: Node, buffer: Var, rows: Var) -> None:
    at, widths = InsertionPoint.before(loop), _widths(buffer.shape[0])
    for width in widths:
        inside = at
        if width != widths[-1]:
            branch, inside = at.branch(at.arith("slt", width - STEP, rows), [])
            at = InsertionPoint.at_end(branch.blocks[1])
        inside.clone([loop], {})
        for node in inside.block.nodes[inside.block.nodes.index(inside.next) - 1].walk():
            if node.name == "tile.async_mma" and views.allocation_of(node["b"]) is buffer:
                node.named["columns"] = width
    erase(loop)
