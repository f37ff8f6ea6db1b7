"""The GPU architectures that can be compiled for, and their limits."""

from __future__ import annotations

from dataclasses import dataclass

from cute.errors import ArchitectureError

WARP_SIZE = 32
WARPGROUP_SIZE = 128
MAX_BLOCK_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_CLUSTER_BLOCKS = 8
NAMED_BARRIERS = 16
REGISTER_FILE = 1 << 16
"""The registers of a multiprocessor."""
WORD, BANK_BYTES, SECTOR = 4, 128, 32
"""The bytes of one bank of shared memory, of all the banks, and of a global access at least."""
RESERVED_SHARED_BYTES = 1024
"""What the system takes of a multiprocessor's shared memory for each block."""


@dataclass(frozen=True)
class Needs:
    """What an instruction asks of an architecture: a generation or later, or one exact target.

    With `is_specific`, the target must be an architecture-specific one, whose name ends in "a".
    """

    since: int = 80
    only: str | None = None
    is_specific: bool = False

    def __str__(self) -> str:
        if self.is_specific:
            return f'sm_{self.since}a or a later target that ends in "a"'
        return self.only or f"sm_{self.since} or later"


AMPERE, ADA, HOPPER, HOPPER_ONLY = Needs(80), Needs(89), Needs(90), Needs(90, only="sm_90a")
SPECIFIC = Needs(90, is_specific=True)


@dataclass(frozen=True)
class Architecture:
    """`shared_bytes` is the most that one block can have.

    A multiprocessor holds at most `resident_warps` and `resident_blocks`.
    """

    name: str
    generation: int
    shared_bytes: int
    resident_warps: int
    resident_blocks: int

    @property
    def runs_on(self) -> range:
        """The generations that run its CUBINs: later ones of its family, unless it ends in "a"."""
        end = self.generation + 1 if self.name.endswith("a") else self.generation // 10 * 10 + 10
        return range(self.generation, end)

    @property
    def ptx_version(self) -> int:
        """That of its PTX, without the point."""
        return _NEWER_PTX_VERSIONS.get(self.generation, 88)

    @property
    def ptx_header(self) -> str:
        """The `.version` and `.target` directives of its PTX."""
        return f".version {self.ptx_version / 10}\n.target {self.name}"

    def has(self, needs: Needs) -> bool:
        if needs.is_specific and not self.name.endswith("a"):
            return False
        return self.generation >= needs.since and needs.only in (None, self.name)

    def check(self, what: object, needs: Needs) -> None:
        if not self.has(needs):
            example = needs.only or ("sm_90a" if needs.since == 90 else f"sm_{needs.since}")
            raise ArchitectureError(
                f"{what} needs {needs}, but the target is {self.name}",
                fix=f'compile with cute.GPUArch("{example}"), or use what {self.name} has.',
            )

    def check_shared_memory(self, requested: int) -> None:
        if requested > self.shared_bytes:
            raise ArchitectureError(
                f"the kernel needs {requested:,} bytes of shared memory, "
                f"but a block on {self.name} can have {self.shared_bytes:,}",
                fix="use smaller tiles or fewer stages.",
            )


_KIBIBYTES_WARPS_BLOCKS = {
    80: (163, 64, 32),
    86: (99, 48, 16),
    87: (163, 48, 16),
    88: (99, 48, 16),
    89: (99, 48, 24),
    90: (227, 64, 32),
    100: (227, 64, 32),
    103: (227, 64, 32),
    107: (227, 32, 16),
    110: (227, 48, 24),
    120: (99, 48, 24),
    121: (99, 48, 24),
}
_NEWER_PTX_VERSIONS = {88: 90, 107: 94, 110: 90}
ARCHITECTURES = {
    name: Architecture(name, generation, kibibytes * 1024, warps, blocks)
    for generation, (kibibytes, warps, blocks) in _KIBIBYTES_WARPS_BLOCKS.items()
    for name in [f"sm_{generation}"] + [f"sm_{generation}a"] * (generation >= 90)
}
DEFAULT = ARCHITECTURES["sm_90a"]
CPU_MULTIPROCESSORS = 132
"""The CPU runs kernels as an H100 would, with this many."""


def named(name: object) -> Architecture:
    if found := ARCHITECTURES.get(str(name).strip().lower()):
        return found
    raise ArchitectureError(
        f"{name!r} is not a supported architecture", fix=f"use one of {', '.join(ARCHITECTURES)}."
    )


def of_generation(generation: int) -> Architecture:
    """The richest target that a GPU of compute capability `generation` / 10 runs."""
    return ARCHITECTURES.get(f"sm_{generation}a") or named(f"sm_{generation}")
