"""Where a kernel misses the hardware's fast path: the cause, and what to change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd

from cute.core import leaves
from cute.core.numeric import BFloat16, Float32, Int8, Int32, Integer, TFloat32
from cute.dialects.ir.context import line_of
from cute.explain.report import ALIGN_TENSOR, Place, Slowdown, Tile
from cute.isa.nvidia.tma import MAX_RANK
from cute.isa.target import Feature, Target
from cute.tile.analysis.regions import MemoryRegion
from cute.tile.analysis.slices import stages_of
from cute.tile.backend import TileBackend
from cute.tile.backends.nvidia import im2col
from cute.tile.backends.nvidia.tma import Tma, can_pad
from cute.tile.ir.graph import Kernel, Node
from cute.tile.passes.select_mma import has_tensor_cores

_Reason = tuple[str, str]
"""A cause, and its fix."""


def _why_no_tensor_cores(mma: Node, backend: TileBackend) -> _Reason:
    a, b, c = (each.dtype for each in mma.operands)
    wide, narrow = (Int32, [Int8]) if issubclass(a, Integer) else (Float32, [TFloat32, BFloat16])
    if has_tensor_cores(backend, a, b, c):
        return (
            "its extents are not multiples of an MMA's and cannot be padded, as a tile that shares "
            "them is pinned, passed to threads or gathered in a cluster",
            "make M and N multiples of 16 and K a multiple of 32, or leave out tile.pin.",
        )
    if has_tensor_cores(backend, a, b, wide):
        return f"no MMA accumulates {a} in {c}", f"make the accumulator {wide}."
    usable = next(each for each in narrow if has_tensor_cores(backend, each, each, wide))
    fix = f"if that is exact enough, convert both operands with `.to(cute.{usable})`"
    return f"no MMA of this target multiplies {a}", fix + f", and accumulate in {wide}" * (
        c is not wide
    ) + "."


def _why_start_is_unaligned(region: MemoryRegion, elements: int) -> _Reason | None:
    """Why the start along the contiguous mode is not known to be a multiple of `elements`."""
    if region.mode is None or leaves.divisor(start := region.starts[region.mode]) % elements == 0:
        return None
    if type(start) is int:
        cause = f"it starts at {start} in mode {region.mode}, which is not a multiple of {elements}"
        return cause, f"start the tile at a multiple of {elements}."
    return (
        f"its run-time start in mode {region.mode} is not known to be a multiple of {elements}",
        f"if it always is one, write `cute.assume(start, divby={elements})`.",
    )


def _why_no_tma(copy: Node, backend: TileBackend, target: Target) -> _Reason:
    region, tma = MemoryRegion(copy), Tma(backend)
    unit = target.vector_bytes // region.item
    if copy["mask"] or copy["fill"]:
        fix = "leave it out, and choose elements with tile.where. What is outside the tensor is 0."
        fix += " For the end of a sequence, pass `end=`." * bool(copy["mask"])
        return f"it has a `{'mask' if copy['mask'] else 'fill'}`", fix
    if copy["indices"] and not copy["window"]:
        return "it gathers by a tile of indices", "load each run of rows from a scalar start."
    if copy["window"] and not im2col.can_load(region):
        return (
            "TMA's im2col mode cannot describe it",
            "make the channels contiguous, and the tile's extents multiples of 64. Use strides up "
            "to 8, padding and filters below 16, and a pixel number of Int32.",
        )
    if region.mode in region.ends:
        return "its contiguous mode has a bound", "leave that out, and choose with tile.where."
    if len(region.axes) <= MAX_RANK < len(region.axes) + 2 * len(region.ends):
        cause = f"a descriptor has up to {MAX_RANK} modes, and each bound takes two more"
        return cause, "bound one mode only, of a tensor with at most three."
    if region.mode is None:
        return "no axis of the tile is contiguous", "pass a tensor with the stride 1 along one."
    if len(region.tile.shape) > 2 or len(region.axes) > MAX_RANK:
        return "it has too many axes", f"load a matrix, from a tensor of up to {MAX_RANK} modes."
    if reason := _why_start_is_unaligned(region, unit):
        return reason
    if region.row_alignment < unit:
        return "the tensor's rows are not known to be aligned", f"{ALIGN_TENSOR}."
    if not can_pad(region):
        cause = f"the tile is padded from {region.extents} to {region.tile.shape}"
        return cause, f"give it the shape {region.tile.shape}."
    if not tma.can_load(region):
        return (
            "its shape is not a whole number of boxes",
            "use multiples of 8 rows and of 128 bytes.",
        )
    if copy.kernel.threads + tma.producer_threads > target.max_block_threads:
        most = target.max_block_threads - tma.producer_threads
        return "the block has no room for a producer warp", f"use at most {most} threads."
    return (
        "a producer warp could not run ahead to it",
        "compute its start and its condition from scalars alone, and pass it a tensor that the "
        "kernel does not write. Use no tile.all_gather, cluster barrier or fence before it.",
    )


def widest_vector(region: MemoryRegion, target: Target) -> int:
    """The elements that an access would take at once, if it were known to be aligned."""
    if not region.is_global or region.is_masked_or_gathered or region.axis is None:
        return 1
    return gcd(region.extents[region.axis], target.vector_bytes // region.item)


def in_tile_kernel(kernel: Kernel, backend: TileBackend, target: Target) -> Iterator[Slowdown]:
    """`kernel` has just been through select-copies."""

    def slowdown(node: Node, what: str, reason: _Reason) -> Slowdown:
        return Slowdown(Place.of(line_of(node.location)), f"{what}: {reason[0]}", reason[1])

    for mma in (each for each in kernel.ops("tile.mma") if not each["atom"]):
        yield slowdown(
            mma, "the GEMM does not use the tensor cores", _why_no_tensor_cores(mma, backend)
        )
    produced = [each.name for each in backend.copy_engines() if each.producer_threads]
    for node in kernel.ops("tile.load", "tile.async_copy", "tile.store"):
        region, is_pipelined = MemoryRegion(node), node.get("engine") and stages_of(node) > 1
        if is_pipelined and target.has(Feature.TMA) and node["engine"] not in produced:
            yield slowdown(node, "the load does not use TMA", _why_no_tma(node, backend, target))
        elif reason := _why_start_is_unaligned(region, widest_vector(region, target)):
            yield slowdown(node, "the access is narrow", reason)


def of_spills(
    place: Place, tiles: Sequence[Tile], threads: int, min_blocks: int, target: Target
) -> Slowdown:
    """For a kernel that spills. `place` is that of its launch."""
    file, most = target.registers.per_multiprocessor, target.registers.per_thread
    cause, largest = "registers spill", max(tiles, key=lambda each: each.registers, default=None)
    if min_blocks > 1 and (share := file // (threads * min_blocks)) < min(most, file // threads):
        cause += f": `min_blocks_per_mp={min_blocks}` leaves each thread {share}"
        return Slowdown(place, cause, "lower it, or leave it out.")
    if largest is None:
        return Slowdown(place, cause, "keep fewer values live: unroll less, or use shared memory.")
    cause += f": the largest tile, {largest.type}, takes {largest.registers} in each thread"
    if 2 * threads * most <= file:
        return Slowdown(largest.place, cause, f"launch with `block={2 * threads}`.")
    return Slowdown(
        largest.place,
        cause,
        "use smaller tiles, in a loop. A larger block has no more registers in all.",
    )
