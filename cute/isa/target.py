"""What a kernel is compiled for: the features and the limits of one GPU architecture.

Each vendor's package registers its own targets, as `cute.isa.nvidia.targets` does.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from cute.core.swizzle import Static
from cute.core.tensor import AddressSpace
from cute.errors import ArchitectureError


class Feature(Enum):
    """A group of instructions that only some targets have."""

    MFMA = auto()
    """AMD's matrix fused multiply-add."""
    BUFFER_ACCESS = auto()
    """Loads and stores that the hardware checks against a buffer's size."""
    FNUZ_FP8 = auto()
    """Conversions of the 8-bit floats that have no negative zero."""
    PTX = auto()
    """Inline PTX."""
    NAMED_BARRIERS = auto()
    """Barriers for some of a block's warps, at which a warp can arrive without waiting."""
    MBARRIER = auto()
    """Barriers in shared memory."""
    MBARRIER_TRY_WAIT = auto()
    """A thread can sleep on an mbarrier, instead of polling it."""
    WARP_REDUCE = auto()
    ELECT = auto()
    BF16_ATOMICS = auto()
    VECTOR_ATOMICS = auto()
    """`atom` and `red` of up to 16 bytes of floats."""
    FP8 = auto()
    """Conversions and MMAs of E4M3 and E5M2."""
    LDMATRIX = auto()
    STMATRIX = auto()
    CP_ASYNC = auto()
    TMA = auto()
    """Bulk copies, with their descriptors, transaction counts and proxy fences."""
    TENSOR_MAP_REPLACE = auto()
    """A kernel can edit a TMA descriptor."""
    CLUSTERS = auto()
    PDL = auto()
    """Programmatic dependent launch."""
    SETMAXNREG = auto()
    MMA_SYNC = auto()
    WGMMA = auto()
    TCGEN05 = auto()
    """Tensor memory, its MMAs and copies, and TMA loads for a pair of blocks."""
    TCGEN05_INT8 = auto()
    """`tcgen05.mma` of 8-bit integers."""
    TCGEN05_SHIFT = auto()
    """`tcgen05.shift`, and sparse `tcgen05.mma` of packed 4-bit floats."""
    TCGEN05_LOAD_REDUCE = auto()
    """`tcgen05.ld.red`."""
    CLUSTER_LAUNCH_CONTROL = auto()
    """A cluster can cancel one that has not started, and do its work."""
    PACKED_F32 = auto()
    """Arithmetic on pairs of Float32, and the minimum and maximum of three."""
    NARROW_FLOATS = auto()
    """Conversions of E2M1, E2M3, E3M2 and UE8M0."""
    BYTE_MATRICES = auto()
    """ldmatrix and stmatrix of 8-bit elements, and ldmatrix that unpacks 4- and 6-bit ones."""
    MMA_SYNC_F8F6F4 = auto()
    """mma.sync of 4- and 6-bit floats, and with block scaling."""


@dataclass(frozen=True, kw_only=True)
class Space:
    """An on-chip memory that the blocks of a multiprocessor divide among them. Sizes are in bytes.

    Attributes:
        capacity: The most that one block can have.
        allocation_unit: A block's share is rounded up to a multiple of this.
        bank_bytes: The width of one bank.
        row_bytes: The width of all the banks together.
        wide_read_lanes: The lanes in the order in which 16-byte reads serve them, if that is not
            their own.
        pairs_loads: Whether a load is served in fewer phases if lanes read alike in pairs.
        reserved: What the system takes for each block, besides the block's own.
    """

    capacity: int
    allocation_unit: int
    bank_bytes: int
    row_bytes: int
    wide_read_lanes: tuple[int, ...] = ()
    pairs_loads: bool = True
    reserved: int = 0

    @property
    def per_multiprocessor(self) -> int:
        return self.capacity + self.reserved


@dataclass(frozen=True, kw_only=True)
class RegisterFile:
    """Counts of 32-bit registers.

    Attributes:
        per_multiprocessor: All that its resident threads share.
        per_thread: The most that one thread can have.
        allocation_unit: A thread's count is rounded up to a multiple of this.
        partitions: How many equal parts the file has. A warp's registers all lie in one.
    """

    per_multiprocessor: int
    per_thread: int
    allocation_unit: int
    partitions: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Target(Static):
    """A GPU architecture. Code that serves more than one reads their differences from here.

    Attributes:
        name: As `cute.GPUArch` takes it, such as "sm_90a".
        vendor: Selects the back end.
        generation: The vendor's own number for it, such as 90.
        vector_bytes: The widest load or store of one thread.
        sector_bytes: The unit in which global memory is accessed.
        max_block: The largest extents of a block, as `max_grid` has those of a grid.
        max_cluster_blocks: The largest cluster that every such GPU runs; 1 if there are none.
        resident_warps: The most on one multiprocessor, as is `resident_blocks`.
        memory: The on-chip memories that a kernel allocates.
        multiprocessors: How many the CPU has when it stands for this GPU.
    """

    name: str
    vendor: str
    generation: int
    features: frozenset[Feature]
    warp_size: int
    vector_bytes: int
    sector_bytes: int
    max_block_threads: int
    max_block: tuple[int, int, int]
    max_grid: tuple[int, int, int]
    max_cluster_blocks: int
    resident_warps: int
    resident_blocks: int
    memory: Mapping[AddressSpace, Space] = field(hash=False)
    registers: RegisterFile
    multiprocessors: int = 132

    def __repr__(self) -> str:
        return f"<target {self.name}>"

    @property
    def shared(self) -> Space:
        return self.memory[AddressSpace.smem]

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return self.shared.capacity

    def has(self, feature: Feature | None) -> bool:
        """None stands for what every target has."""
        return feature is None or feature in self.features

    def check(self, what: object, feature: Feature | None) -> None:
        """Refuse `what` if this target lacks `feature`, and name the targets that have it."""
        if self.has(feature):
            return
        others = targets_with(feature)
        others = [each for each in others if each.vendor == self.vendor] or others
        oldest = (each for each in others if each.generation == others[0].generation)
        example = max(oldest, key=lambda each: (len(each.features), each.name.endswith("a")))
        raise ArchitectureError(
            f"{what} needs {_listed(others)}, but the target is {self.name}",
            fix=f'compile with cute.GPUArch("{example.name}"), or use what {self.name} has.',
        )

    def check_shared_memory(self, requested: int) -> None:
        if requested > self.shared.capacity:
            raise ArchitectureError(
                f"the kernel needs {requested:,} bytes of shared memory, "
                f"but a block on {self.name} can have {self.shared.capacity:,}",
                fix="use smaller tiles or fewer stages.",
            )


TARGETS: dict[str, Target] = {}
"""Every target by its name. Each vendor adds its own, the oldest first."""


def named(name: object) -> Target:
    if found := TARGETS.get(str(name).strip().lower()):
        return found
    raise ArchitectureError(
        f"{name!r} is not a supported architecture", fix=f"use one of {', '.join(TARGETS)}."
    )


def targets_with(feature: Feature | None) -> list[Target]:
    return [each for each in TARGETS.values() if each.has(feature)]


def _listed(targets: list[Target]) -> str:
    *names, last = (each.name for each in targets)
    if not names:
        return last
    of_vendor = [each for each in TARGETS.values() if each.vendor == targets[0].vendor]
    if of_vendor[-len(targets) :] == targets:
        return f"{names[0]} or later"
    return f"{', '.join(names)} or {last}"
