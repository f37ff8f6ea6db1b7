"""The allocate-registers pass: `setmaxnreg` moves the producers' registers to the consumers."""

from __future__ import annotations

from cute import arch
from cute.dialects.ir.builder import current
from cute.errors import ArchitectureError
from cute.isa.nvidia.targets import WARP_SIZE, WARPGROUP_SIZE
from cute.isa.target import Feature
from cute.tile.analysis.mma_tiling import tiling_of
from cute.tile.backend import Rules, TileBackend
from cute.tile.ir.graph import Kernel, Node
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import when

_FOR_PRODUCERS, _MOST = 32, 248
_BESIDE_ACCUMULATOR = 26
"""The registers that ptxas needs around a wgmma's own."""


def _rounded(count: int) -> int:
    return count - count % current().target.registers.allocation_unit


def _min_blocks(kernel: Kernel) -> int:
    return int(kernel.attribute("cute.min_blocks") or 1)


def _even_share(kernel: Kernel, threads: int) -> int:
    """The registers that each thread starts with."""
    return _rounded(current().target.registers.per_multiprocessor // _min_blocks(kernel) // threads)


def allocate_registers(kernel: Kernel, backend: TileBackend) -> None:
    """Pad the producers to a warpgroup if the others can use its registers, and check wgmmas."""
    wgmmas = [each for each in kernel.ops("tile.mma") if tiling_of(each).is_async]
    roles, threads = kernel.ops("tile.role"), kernel.threads + WARPGROUP_SIZE
    # On Hopper, a kernel with mma.sync alone has small tiles, and gains more from a second block.
    target = current().target
    has_large_tiles = wgmmas if target.has(Feature.WGMMA) else kernel.ops("tile.mma")
    can_move = target.has(Feature.SETMAXNREG) and len(roles) == 2
    if has_large_tiles and can_move and kernel.threads % WARPGROUP_SIZE == 0:
        even = _even_share(kernel, threads)
        spare = even * threads - _FOR_PRODUCERS * WARPGROUP_SIZE
        if _FOR_PRODUCERS < even < (most := min(_rounded(spare // kernel.threads), _MOST)):
            kernel.named["block_threads"] = threads
            for role in roles:
                role.named["registers"] = _FOR_PRODUCERS if role["first_warp"] else most
    for mma in (each for each in wgmmas if tiling_of(each).accumulates_in_registers):
        _check_fits(mma, kernel)


def _check_fits(mma: Node, kernel: Kernel) -> None:
    threads, atom = kernel.launched_threads, tiling_of(mma).atom
    assert atom
    if _min_blocks(kernel) * threads > current().target.resident_warps * WARP_SIZE:
        return  # ptxas ignores a count of blocks that no multiprocessor holds.
    needed = atom.n * mma.result.dtype.width // 64 + _BESIDE_ACCUMULATOR
    if needed > (share := _even_share(kernel, threads)):
        mma.set_location()
        raise ArchitectureError(
            f"a wgmma for {mma.result} needs {needed} registers in each thread, which "
            f"starts with {share}\nThe block has {threads} threads, with any that load.",
            fix="use fewer columns, a smaller block, or a lower `min_blocks_per_mp`.",
        )


def _role(node: Node, gpu: Emitter) -> None:
    if count := node.get("registers"):
        change = (
            arch.setmaxregister_decrease if node["first_warp"] else arch.setmaxregister_increase
        )
        change(count)
    with when(not node.get("first_block_only") or arch.block_idx_in_cluster() == 0):
        node.definition.lower(node, gpu)


RULES: Rules = {"tile.role": _role}
