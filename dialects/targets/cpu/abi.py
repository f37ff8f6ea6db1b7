"""The ABI between CPU kernels and the executor.

The executor's function for `isa.name` is ``cute_name(thread, site, ...)``, where `site` is a C
string for the user's line. Then come the op's operands and modifiers, in order, as 64-bit words:

- a scalar as its bits, and one that is left out as `ABSENT`;
- a shared address with `ARRAY_SHIFT`ed above it the number of its array, from 1, or 0 if unknown;
- a global address, then the parameter that it was computed from, or 0 if unknown;
- a vector or a list as an address and a count. So is a vector result, which comes last;
- a string as its index in `CHOICES`, and an MMA atom as the address of its `atom_words`.
"""

from __future__ import annotations

from enum import IntFlag
from typing import Any

from cute.isa.amd.instructions import MfmaOpcode
from cute.isa.instructions import CHOICES
from cute.isa.mma import MmaRecord
from cute.isa.nvidia.targets import WARP_SIZE
from cute.isa.target import Feature, Target

PREFIX = "cute_"
_CHECKS = ("is_in_arrays", "is_array_disjoint", "check_bounds", "fail_block")
POOL = tuple(PREFIX + name for name in ("run_blocks", "should_continue", "move_lanes", *_CHECKS))
"""The executor functions that pure tile kernels and their launches call."""
BLACKWELL = tuple(
    PREFIX + name
    for name in (
        "tcgen05_",
        "try_cancel",
        "query_cancel",
        "ldmatrix_bytes",
        "stmatrix_bytes",
        "mma_narrow",
    )
)
"""How the names of Blackwell's models start. They are built apart, when first needed."""
ANSWER_BYTES = 64
"""The size of the prefix of a core's workspace that is zeroed when it joins a job."""
ABSENT = -1
ARRAY_SHIFT = 32
UNINITIALIZED_BYTE = 0xFF
"""What memory holds before it is written: -1 as an integer, and NaN as any float."""
ALL_LANES = 2**WARP_SIZE - 1
MAPPED, MIDDLE = 1 << 62, 1 << 31
_RANK_SHIFT, _LOW_RANK_SHIFT = 52, 24


class Use(IntFlag):
    """What an access does."""

    READS = 1
    WRITES = 2
    ATOMIC = 4


class Traits(IntFlag):
    """What a kernel does that its launch must prepare for."""

    TENSOR_MEMORY = 1
    CANCELS_CLUSTERS = 2
    COOPERATIVE = 4


def code(modifier: str, choice: str) -> int:
    return CHOICES[modifier].index(choice)


def mapped(address: Any, rank: Any) -> Any:
    """A pointer into a block of the cluster: `MAPPED`, the rank, then a shared address.

    The address is biased by `MIDDLE`, so that a negative offset does not borrow from the rank. The
    low 32 bits repeat the rank, as programs use them as a `shared::cluster` address.
    """
    return (MAPPED | rank << _RANK_SHIFT | address ^ MIDDLE) + (rank << _LOW_RANK_SHIFT)


def unmapped(pointer: Any) -> tuple[Any, Any]:
    """The shared address and the rank of a `mapped` pointer, or of its low 32 bits."""
    if pointer.width == 32:
        return pointer & (1 << _LOW_RANK_SHIFT) - 1, (pointer ^ MIDDLE) >> _LOW_RANK_SHIFT
    rank = (pointer ^ MAPPED) >> _RANK_SHIFT
    return pointer - (rank << _LOW_RANK_SHIFT) & (1 << _RANK_SHIFT) - 1 ^ MIDDLE, rank


def shuffle_sources(
    lane: Any, offset: Any, control: Any, warp_size: Any = WARP_SIZE
) -> tuple[dict[str, Any], Any]:
    """The lane to read in each mode, and a bound on it: from below for "up", else from above."""
    offset, clamp, segment = (each & warp_size - 1 for each in (offset, control, control >> 8))
    first = lane & segment
    moves = {"up": lane - offset, "down": lane + offset, "bfly": lane ^ offset}
    return {**moves, "idx": first | offset & ~segment}, first | clamp & ~segment


def gpu_words(target: Target) -> list[int]:
    """The fields of the executor's `Gpu`. NVIDIA's global f32 atomics flush subnormals."""
    return [
        *(target.warp_size, target.multiprocessors, target.resident_blocks, target.resident_warps),
        *(target.shared.per_multiprocessor, target.shared.reserved),
        target.registers.per_multiprocessor // target.warp_size,
        target.has(Feature.PTX),
    ]


def mfma_words(opcode: MfmaOpcode) -> list[int]:
    """The types of A, B and C; the bytes of an input; M, K and the number of blocks."""
    types = [code("element", dtype.short_name) for dtype in (opcode.a, opcode.b, opcode.c)]
    return [*types, opcode.a.width // 8, opcode.m, opcode.k, opcode.blocks]


def atom_words(record: MmaRecord) -> list[int]:
    """The types of A, B and C; M, N and K; whether A, and B, is MN-major; and if A is sparse."""
    types = [code("element", dtype.short_name) for dtype in (record.a, record.b, record.c)]
    majors = [getattr(record, name, "K") == "MN" for name in ("a_major", "b_major")]
    return [*types, *record.shape, *map(int, majors), int(record.is_sparse)]
