"""Decoding and validating the instruction descriptor of a tcgen05.mma."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from cute.core.numeric import Boolean, select
from cute.dialects.targets.cpu.abi import ABSENT, code
from cute.errors import MemoryAccessError
from cute.executor.blackwell.formats import Format
from cute.executor.blackwell.pipeline import Operation
from cute.executor.blackwell.shared_tiles import first_problem
from cute.executor.blackwell.tensor_memory import lane_of
from cute.executor.language import Embedded, Field, Registers, Word, native, pick
from cute.executor.reports import fault
from cute.isa.nvidia.targets import TMEM_LANES

_NARROW = {0: Format.E4M3, 1: Format.E5M2, 3: Format.E2M3, 4: Format.E3M2, 5: Format.E2M1}
_FORMATS = {
    "f16": {0: Format.F16, 1: Format.BF16},
    "tf32": {2: Format.TF32},
    "f8f6f4": _NARROW,
    "i8": {0: Format.U8, 1: Format.S8},
    "mxf8f6f4": _NARROW,
    "mxf4": {1: Format.E2M1},
    "mxf4nvf4": {1: Format.E2M1},
}
"""For each kind, what the values of the fields `atype` and `btype` mean."""
_CONTAINER_BITS = {"f16": 16, "tf32": 32, "mxf4": 4, "mxf4nvf4": 4}
_DEPTH_BITS = 256


class Accumulator(IntEnum):
    F16 = 0
    F32 = 1
    S32 = 2


class Mma(Operation):
    """The operands of a tcgen05.mma, and then what its descriptor says. Absent ones are `ABSENT`.

    `k` is that of B. `scales` is how many scale factors a row has, or 0.
    """

    d = Field()
    a = Field()
    a_tmem = Field()
    b = Field()
    descriptor = Field()
    accumulates = Field()
    metadata = Field()
    scale_a = Field()
    scale_b = Field()
    disabled_lanes = Embedded(Registers, 2 * TMEM_LANES // 32)
    zero_columns = Field()
    kind = Field()
    input_scale = Field()
    is_weight_stationary = Field()
    shifts_a = Field()
    m = Field()
    n = Field()
    k = Field()
    a_format = Field()
    b_format = Field()
    accumulator = Field()
    container_bits = Field()
    scales = Field()

    def bits(self, first: int, count: int = 1) -> Any:
        return self.descriptor >> first & (1 << count) - 1

    def is_kind(self, *names: str) -> Any:
        return pick(self.kind, {code("kind", name): 1 for name in names}) != 0

    @property
    def is_sparse(self) -> Any:
        return self.metadata != ABSENT

    @property
    def a_depth(self) -> Any:
        """How many elements of a row of A are stored."""
        return self.k >> self.bits(2)

    @property
    def uses_half_the_lanes(self) -> Any:
        """Whether each quadrant has 16 rows: layouts C and F of the PTX ISA."""
        is_full_width = (self.cta_group == 1) | self.is_sparse
        return (self.m == 64 * self.cta_group) & is_full_width & (self.is_weight_stationary == 0)


def _format(op: Mma, field: Any) -> Any:
    formats = {code("kind", kind): pick(field, table, -1) for kind, table in _FORMATS.items()}
    return pick(op.kind, formats)


def _among(x: Any, *values: Any) -> Any:
    found = Boolean(False)
    for value in values:
        found |= x == value
    return found


def _has_valid_shape(op: Mma) -> Any:
    m, n, group, is_scaled = op.m, op.n, op.cta_group, op.scales != 0
    has_transposed_bytes = (op.container_bits == 8) & (op.bits(16) != 0)
    is_coarse = has_transposed_bytes | op.is_kind("i8") & ((n > 32) | (group == 2))
    has_half = ~is_scaled | (group == 2) & ~op.is_sparse
    ordinary = (m == 128 * group) | (m == 64 * group) & has_half
    ordinary &= (n > 0) & (n <= 256) & (n % (select(is_coarse, 16, 8) * group) == 0)
    stationary = _among(m, 32, 64, 128) & (_among(n, 64, 128) | (n == 256) & ~op.is_sparse)
    return select(op.is_weight_stationary != 0, stationary & (group == 1) & ~is_scaled, ordinary)


def _has_valid_accumulator(op: Mma) -> Any:
    may_be_half = op.is_kind("f8f6f4") | (op.a_format == Format.F16)
    is_float = (op.accumulator == Accumulator.F32) | (
        op.accumulator == Accumulator.F16
    ) & may_be_half
    return select(op.is_kind("i8"), op.accumulator == Accumulator.S32, is_float)


def _problems(op: Mma) -> dict[str, Any]:
    is_scaled, is_fp4 = op.scales != 0, op.container_bits == 4
    reserved = select(is_scaled, select(is_fp4, 0x0700104B, 0x8700004B), 0x20800040)
    reserved |= select(op.is_kind("i8"), 0x6000, 8)
    ids, id_step = op.bits(4, 2) | op.bits(29, 2), select(op.k == 96, op.scales // 3, op.scales)
    may_be_ue4m3 = op.is_kind("mxf4nvf4") & (op.scales >= 4)
    return {
        "a reserved bit is set": op.descriptor & reserved != 0,
        "its kind has no such type of A or B": (op.a_format < 0) | (op.b_format < 0),
        "one of A and B is f16, and the other bf16": op.is_kind("f16")
        & (op.a_format != op.b_format),
        "its operands have no such type of D": ~_has_valid_accumulator(op),
        "its sparsity bit disagrees with the instruction": (op.bits(2) != 0) != op.is_sparse,
        "the instruction has no such M and N": ~_has_valid_shape(op),
        "K = 96 needs a dense MMA with M = 256": is_fp4
        & (op.bits(31) != 0)
        & (op.is_sparse | (op.m != 256)),
        "packed 4-bit operands cannot be MN-major": is_fp4 & (op.bits(15, 2) != 0),
        "A in tensor memory cannot be M-major": (op.a_tmem != ABSENT) & (op.bits(15) != 0),
        "its scale factors must be UE8M0": is_scaled & (op.bits(23) == 0) & ~may_be_ue4m3,
        "a scale factor ID is not aligned": is_scaled & (ids & id_step - 1 != 0),
        "the sparsity selector must be 0": op.is_sparse
        & (op.container_bits < 16)
        & (op.bits(0, 2) != 0),
        "ashift needs 128 rows to a block, and A in tensor memory": (op.shifts_a != 0)
        & ((op.m != 128 * op.cta_group) | (op.a_tmem == ABSENT)),
    }


@native
def decode_descriptor(op: Mma, scale_block: Word) -> None:
    is_scaled = op.is_kind("mxf8f6f4", "mxf4", "mxf4nvf4")
    widths = {code("kind", kind): bits for kind, bits in _CONTAINER_BITS.items()}
    op.container_bits = pick(op.kind, widths, 8)
    depth = select(
        (op.container_bits == 4) & (op.bits(31) != 0), 96, _DEPTH_BITS // op.container_bits
    )
    op.m, op.n, op.k = op.bits(24, 5) << 4, op.bits(17, 6) << 3, depth << op.bits(2)
    op.a_format, op.b_format = _format(op, op.bits(7, 3)), _format(op, op.bits(10, 3))
    op.accumulator = select(is_scaled, int(Accumulator.F32), op.bits(4, 2))
    op.scales = select(is_scaled, depth // scale_block, 0)
    if (problem := first_problem(_problems(op))).exists:
        text = "gives tcgen05.mma an invalid instruction descriptor, 0x{:x} (M = {}, N = {}): {}"
        fix = "encode a shape and types that this kind and CTA group have."
        values = op.descriptor, op.m, op.n, problem
        fault(op.thread, op.site, MemoryAccessError, text, *values, fix=fix)
    lane = lane_of(op.d)
    is_aligned = (lane == 0) | (lane == 16) & op.uses_half_the_lanes
    for address in (op.a_tmem, op.metadata):
        is_aligned &= (address == ABSENT) | (lane_of(address) == lane)
    if not is_aligned:
        text = "gives tcgen05.mma a D at lane {} of tensor memory, or an operand at another lane"
        fix = "start them all at lane 0; or all at lane 16, for 64 rows to a block."
        fault(op.thread, op.site, MemoryAccessError, text, lane, fix=fix)
