"""What ptxas says that each kernel takes, and how many blocks then fit on a multiprocessor."""

from __future__ import annotations

import re
from typing import NamedTuple

from cute.core.tuples import round_up
from cute.errors import ToolchainError
from cute.explain.report import Occupancy
from cute.isa.architecture import RESERVED_SHARED_BYTES, WARP_SIZE, Architecture

_SCHEDULERS, _SCHEDULER_REGISTERS, _REGISTER_UNIT = 4, 16384, 8
_SHARED_UNIT = 128


class Usage(NamedTuple):
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    registers: int
    static_shared_bytes: int


def usage_of(kernel: str, report: str) -> Usage:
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


def occupancy(arch: Architecture, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    warps = -(-threads // WARP_SIZE)
    warp_registers = round_up(max(registers, 1), _REGISTER_UNIT) * WARP_SIZE
    block_bytes = round_up(shared_bytes + RESERVED_SHARED_BYTES, _SHARED_UNIT)
    limits = {
        "registers": _SCHEDULER_REGISTERS // warp_registers * _SCHEDULERS // warps,
        "shared memory": (arch.shared_bytes + RESERVED_SHARED_BYTES) // block_bytes,
        "warps": arch.resident_warps // warps,
        "blocks": arch.resident_blocks,
    }
    blocks = min(limits.values())
    limited_by = tuple(name for name, limit in limits.items() if limit == blocks)
    return Occupancy(blocks, blocks * warps, arch.resident_warps, limited_by)
