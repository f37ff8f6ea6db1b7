"""The allocate-registers pass: `setmaxnreg` moves the producers' registers to the consumers."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from cute import arch
from cute.core.tuples import round_up
from cute.dialects.ir.builder import current
from cute.errors import ArchitectureError
from cute.isa.nvidia.targets import WARP_SIZE, WARPGROUP_SIZE
from cute.isa.target import Feature
from cute.tile.analysis.mma_tiling import tiling_of
from cute.tile.analysis.roles import LOAD, MMA, SCALES, user_roles
from cute.tile.backend import Rules, TileBackend
from cute.tile.ir.graph import Kernel, Node
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import when

_FEWEST, _FOR_PRODUCERS, _FOR_SCALES, _MOST, _MOST_WHEN_ASKED = 24, 32, 72, 248, 256
_MANY_MMAS = 4
"""With so many accumulators in registers, the last ones are worth more to the consumers."""
_BESIDE_ACCUMULATOR = 26
"""The registers that ptxas needs around a wgmma's own."""
_HALVED_COLUMNS = 128
"""Half of a multiple of this is whole panels of an operand in shared memory."""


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
    # On Hopper, a kernel with mma.sync alone has small tiles, and gains more from a second block.
    target, asked = current().target, user_roles(kernel)
    has_large_tiles = wgmmas if target.has(Feature.WGMMA) else kernel.ops("tile.mma")
    roles = kernel.ops("tile.role")
    # Beside an MMA warp, the epilogue holds the whole accumulator.
    has_mma_warp = any(each["name"] == MMA for each in roles)
    is_worthwhile = asked or has_mma_warp or (has_large_tiles and len(roles) == 2)
    if is_worthwhile and target.has(Feature.SETMAXNREG) and kernel.threads % WARPGROUP_SIZE == 0:
        _share_out(kernel, {name: x.registers for name, x in asked.items() if x.registers})
    for mma in (each for each in wgmmas if tiling_of(each).accumulates_in_registers):
        _fit(mma, kernel)


def _share_out(kernel: Kernel, asked: dict[str, int]) -> None:
    """Roles that have not `asked` for a number of registers get equal ones."""
    counts = Counter(x.block for x in kernel.ops("tile.mma")).values()
    has_many = not current().target.has(Feature.TCGEN05) and any(n >= _MANY_MMAS for n in counts)
    is_tight = bool(asked) or has_many
    roles, fixed = kernel.ops("tile.role"), {LOAD: _FEWEST if is_tight else _FOR_PRODUCERS, **asked}
    # Blackwell's MMA warp and the warp for its scale factors are in the producer's warpgroup.
    groups = {x: LOAD if x["name"] in (MMA, SCALES) else x["name"] for x in roles}
    sizes = {groups[x]: round_up(x["warps"] * WARP_SIZE, WARPGROUP_SIZE) for x in roles}
    if any(x["name"] == SCALES for x in roles):
        fixed[LOAD] = _FOR_SCALES
    even = _even_share(kernel, threads := sum(sizes.values()))
    spare = even * threads - sum(fixed.get(name, 0) * size for name, size in sizes.items())
    sharing = sum(sizes[x] for x in sizes if x not in fixed)
    most = min(_rounded(spare // sharing), _MOST_WHEN_ASKED if asked else _MOST)
    if LOAD in sizes and not (asked or current().target.has(Feature.WGMMA)):
        # Blackwell's producer needs more to load scale factors, so it gets what rounding leaves.
        fixed[LOAD] += _rounded((spare - most * sharing) // sizes[LOAD])
    if asked and most < _FOR_PRODUCERS:
        raise ArchitectureError(
            f"the roles ask for {asked} registers, which leaves {max(most, 0)} for other threads",
            fix=f"ask for fewer. The average of all {threads} threads can be {even}.",
        )
    if asked or max(fixed[LOAD], _FOR_PRODUCERS) < even < most:
        kernel.named["block_threads"] = threads
        for role in roles:
            role.named["registers"] = fixed.get(groups[role], most)


def _fit(mma: Node, kernel: Kernel) -> None:
    """ptxas needs each wgmma to fit in the registers that a thread starts with."""
    threads, tiling = kernel.launched_threads, tiling_of(mma)
    if _min_blocks(kernel) * threads > current().target.resident_warps * WARP_SIZE:
        return  # ptxas ignores a count of blocks that no multiprocessor holds.
    atom: Any = tiling.atom
    needed = atom.n * mma.result.dtype.width // 64 + _BESIDE_ACCUMULATOR
    if needed <= (share := _even_share(kernel, threads)):
        return
    own = max((x.get("registers", 0) for x in mma.ancestors() if x.name == "tile.role"), default=0)
    if needed <= own and atom.n % _HALVED_COLUMNS == 0 and tiling.repeats[0] == 1:
        mma.named["atom"] = str(replace(atom, n=atom.n // 2))  # Its layouts stay the same.
        return _fit(mma, kernel)
    mma.set_location()
    raise ArchitectureError(
        f"a wgmma for {mma.result} needs {needed} registers in each thread, which "
        f"starts with {share}\nThe block has {threads} threads, with any that load.",
        fix="use fewer columns, a smaller block, or a lower `min_blocks_per_mp`.",
    )


def _role(node: Node, gpu: Emitter) -> None:
    if count := node.get("registers"):
        is_fewer = count < _even_share(node.kernel, node.kernel.launched_threads)
        (arch.setmaxregister_decrease if is_fewer else arch.setmaxregister_increase)(count)
    with when(not node.get("first_block_only") or arch.block_idx_in_cluster() == 0):
        node.definition.lower(node, gpu)


RULES: Rules = {"tile.role": _role}
