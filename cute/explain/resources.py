"""The resources that each compiled kernel takes, and how many blocks fit on a multiprocessor."""

from __future__ import annotations

import re
from typing import NamedTuple

from cute.core.tuples import round_up
from cute.dialects.targets.amd.code_object import usage_in
from cute.errors import ToolchainError
from cute.explain.report import Occupancy
from cute.isa.target import Feature, Target


class Usage(NamedTuple):
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    registers: int
    static_shared_bytes: int
    accumulator_registers: int = 0
    scalar_registers: int = 0
    scalar_spills: int = 0


def _of_code_object(kernel: str, report: str) -> Usage:
    """The metadata counts spilled registers, so each counts as one store and one load.

    The launch's shared memory includes the kernel's own.
    """
    used = usage_in(report, kernel)
    spilled = 4 * used.vgpr_spill_count
    others = used.agpr_count, used.sgpr_count, used.sgpr_spill_count
    return Usage(used.private_segment_fixed_size, spilled, spilled, used.vgpr_count, 0, *others)


def usage_of(kernel: str, report: str, target: Target) -> Usage:
    if not target.has(Feature.PTX):
        return _of_code_object(kernel, report)
    found = re.search(
        rf"properties for {kernel}\s+(\d+) bytes stack frame, (\d+) bytes spill stores, "
        r"(\d+) bytes spill loads.*?Used (\d+) registers(?:[^\n]*?(\d+) bytes smem)?",
        report,
        re.DOTALL,
    )
    if not found:
        raise ToolchainError(
            f"ptxas did not say what {kernel} uses\n{report:.2000}",
            fix="leave out any PtxasOptions that change what it compiles or prints.",
        )
    return Usage(*map(int, found.groups("0")))


def warnings_in(report: str) -> tuple[str, ...]:
    """A wgmma that is serialised, or a setmaxnreg that is ignored, is only "info" with a code."""
    lines = (line for line in report.splitlines() if re.search(r"warning|\(C\d+\)", line))
    return tuple(dict.fromkeys(line.partition(":")[2].strip() for line in lines))


def occupancy(target: Target, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    file, shared = target.registers, target.shared
    warps = -(-threads // target.warp_size)
    warp_registers = round_up(max(registers, 1), file.allocation_unit) * target.warp_size
    partition_warps = file.per_multiprocessor // file.partitions // warp_registers
    block_bytes = round_up(shared_bytes + shared.reserved, shared.allocation_unit)
    limits = {
        "registers": partition_warps * file.partitions // warps,
        "shared memory": shared.per_multiprocessor // block_bytes
        if block_bytes
        else target.resident_blocks + 1,
        "warps": target.resident_warps // warps,
        "blocks": target.resident_blocks,
    }
    blocks = min(limits.values())
    limited_by = tuple(name for name, limit in limits.items() if limit == blocks)
    return Occupancy(blocks, blocks * warps, target.resident_warps, limited_by)
