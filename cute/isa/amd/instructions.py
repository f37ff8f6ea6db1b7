"""AMD's own instructions, by the feature that they need. Section numbers are the CDNA3 ISA's."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from cute.core.numeric import (
    BFloat16,
    DType,
    Float8E4M3FNUZ,
    Float8E5M2FNUZ,
    Float16,
    Float32,
    Float64,
    Int8,
    Int32,
    TFloat32,
)
from cute.errors import ArgumentError
from cute.isa.amd.targets import WAVE_SIZE
from cute.isa.instructions import CHOICES, Instruction, register
from cute.isa.target import Feature

FNUZ_TYPES: tuple[DType, ...] = (Float8E4M3FNUZ, Float8E5M2FNUZ)
_TYPE_NAMES: dict[DType, str] = {Float8E4M3FNUZ: "fp8", Float8E5M2FNUZ: "bf8", TFloat32: "xf32"}


@dataclass(frozen=True)
class MfmaOpcode:
    """A dense MFMA: `blocks` independent products D = A B + C, each of m x n x k (7.1.2)."""

    a: DType
    b: DType
    c: DType
    m: int
    n: int
    k: int
    blocks: int

    @property
    def name(self) -> str:
        """The mnemonic without `v_mfma_`, such as "f32_32x32x4_2b_f16"."""
        inputs = (self.a, self.b) if self.a in FNUZ_TYPES else (self.a,)
        parts = [self.c.short_name, f"{self.m}x{self.n}x{self.k}"]
        parts += [f"{self.blocks}b"] * (self.blocks > 1)
        return "_".join(parts + [_TYPE_NAMES.get(each, each.short_name) for each in inputs])

    @property
    def inputs_per_lane(self) -> int:
        """How many elements of A each lane holds. It holds as many of B."""
        return self.blocks * self.m * self.k // WAVE_SIZE

    @property
    def outputs_per_lane(self) -> int:
        """How many elements of C each lane holds. It gets as many of D."""
        return self.blocks * self.m * self.n // WAVE_SIZE

    def check_operands(self, a_bits: int, b_bits: int, c_bits: int) -> None:
        inputs, outputs = self.inputs_per_lane * self.a.width, self.outputs_per_lane * self.c.width
        if (a_bits, b_bits, c_bits) != (inputs, inputs, outputs):
            raise ArgumentError(
                f"v_mfma_{self.name} cannot take operands of {a_bits}, {b_bits} and {c_bits} bits",
                fix=f"give each lane {inputs} bits of A and of B, and {outputs} bits of C.",
            )


def buffer_access_bytes(bits: int) -> int:
    """The size of a buffer access of `bits` bits, if there is an instruction for it."""
    if bits not in (8, 16, 32, 64, 96, 128):
        raise ArgumentError(
            f"no buffer instruction moves {bits} bits", fix="move 1, 2, 4, 8, 12 or 16 bytes."
        )
    return bits // 8


def _opcodes(a: DType, b: DType, c: DType, *shapes: tuple[int, int, int]) -> list[MfmaOpcode]:
    """Each shape is M (which equals N), K and the number of blocks."""
    return [MfmaOpcode(a, b, c, m, m, k, blocks) for m, k, blocks in shapes]


def _multi_block(k: int) -> list[tuple[int, int, int]]:
    return [(32, k, 2), (16, k, 4), (4, k, 16)]


MFMA_OPCODES: dict[str, MfmaOpcode] = {
    each.name: each
    for group in (
        _opcodes(Float32, Float32, Float32, *_multi_block(1), (32, 2, 1), (16, 4, 1)),
        _opcodes(Float16, Float16, Float32, *_multi_block(4), (32, 8, 1), (16, 16, 1)),
        _opcodes(BFloat16, BFloat16, Float32, *_multi_block(4), (32, 8, 1), (16, 16, 1)),
        _opcodes(Int8, Int8, Int32, *_multi_block(4), (32, 16, 1), (16, 32, 1)),
        _opcodes(TFloat32, TFloat32, Float32, (32, 4, 1), (16, 8, 1)),
        _opcodes(Float64, Float64, Float64, (16, 4, 1), (4, 4, 4)),
        *(
            _opcodes(a, b, Float32, (32, 16, 1), (16, 32, 1))
            for a, b in product(FNUZ_TYPES, repeat=2)
        ),
    )
    for each in group
}
"""Every dense MFMA, by its name."""

CHOICES.update(opcode=tuple(MFMA_OPCODES))

# An operand is a lane's items in order (7.1.4), as any scalar or vector of the right size. The
# result has the type of `c`. All 64 lanes must execute it. CBSZ, ABID and BLGP are 0.
register(
    Feature.MFMA,
    mfma=Instruction("`v_mfma`", dict.fromkeys("abc", "any"), "any", ("opcode",)),
)
# These access a raw buffer of `bytes` bytes at `base`, and both counts are unsigned. The data is a
# scalar or vector of 1, 2, 4, 8, 12 or 16 bytes. Each 4 bytes of it are checked on their own: out
# of range, a load gives 0 and a store is dropped. The end of the buffer must not lie inside them.
_BUFFER = {"base": "gmem", "bytes": "i32", "offset": "i32"}
register(
    Feature.BUFFER_ACCESS,
    buffer_load=Instruction("`buffer_load`, which gives 0 out of range.", _BUFFER, "any"),
    buffer_store=Instruction(
        "`buffer_store`, which is dropped out of range.", {**_BUFFER, "value": "any"}
    ),
)
# A float that rounds beyond the type's range becomes NaN, as MODE.FP16_OVFL is 0 (7.2).
register(
    Feature.FNUZ_FP8,
    pack_fnuz=Instruction(
        "`v_cvt_pk_fp8_f32` or `v_cvt_pk_bf8_f32`, which do not saturate.",
        {"low": "f32", "high": "f32"},
        "i16",
        ("element",),
        pure=True,
    ),
    unpack_fnuz=Instruction(
        "`v_cvt_f32_fp8` or `v_cvt_f32_bf8`, of the lowest byte.",
        {"word": "i32"},
        "f32",
        ("element",),
        pure=True,
    ),
)
