"""The instructions that Blackwell's MMA atoms become, for `cute.gemm`."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Float8E8M0FNU, Int32, Uint32, Uint64
from cute.core.tensor import Tensor
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.lowering.views import Address
from cute.isa.nvidia import tcgen05
from cute.isa.nvidia.mma import NarrowWarpMma
from cute.isa.nvidia.tcgen05 import Tcgen05Mma
from cute.isa.nvidia.tmem import BYTE_SHIFT


def descriptor(start: Address) -> Value:
    """Only the low half of a matrix descriptor changes from tile to tile."""
    low = Uint64(scalar(start.value, Uint32))
    return value_of(low | start.type.descriptor >> 32 << 32, Uint64)


def tcgen05_mma(
    record: Tcgen05Mma, d: Tensor, a: Tensor, b: Tensor, accumulate: Value, fields: list[Value]
) -> None:
    """`fields` is the descriptor's negation bits, then the addresses of any scale factors."""
    negation, *scales = (scalar(each, Uint32) for each in fields or [value_of(0, Int32)])
    bits = negation | record.descriptor
    operands: dict[str, Any] = dict.fromkeys(
        ("a", "a_tmem", "metadata", "scale_a", "scale_b", "zero_columns")
    )
    shifts = {"scale_a": tcgen05.SCALE_A_SHIFT, "scale_b": tcgen05.SCALE_B_SHIFT}
    for (name, shift), address in zip(shifts.items(), scales, strict=False):
        bits |= address >> BYTE_SHIFT << shift
        operands[name] = value_of(address & (1 << BYTE_SHIFT) - 1, Uint32)
    if record.a_in_tmem:
        operands["a_tmem"] = a.iterator.value
    else:
        operands["a"] = descriptor(a.iterator)
    current().emit(
        "isa.tcgen05_mma",
        d=d.iterator.value,
        b=descriptor(b.iterator),
        descriptor=value_of(bits, Uint32),
        accumulate=accumulate,
        disabled_lanes=[],
        kind=record.kind,
        cta_group=record.cta_group,
        scale_block=record.scale_block or 32,
        **operands,
    )


def narrow_mma(record: NarrowWarpMma, a: Value, b: Value, c: Value, fields: list[Value]) -> Value:
    """The operands are in 32-bit registers. So are `fields`, which are any scale factors."""
    scale_a, scale_b = fields or (None, None)
    scale_format = "" if not record.scale else "ue8m0" if record.scale is Float8E8M0FNU else "ue4m3"
    result: Value = current().emit(
        "isa.mma_narrow",
        c.type,
        a=a,
        b=b,
        c=c,
        scale_a=scale_a,
        scale_b=scale_b,
        selectors=[],
        kind=record.kind,
        a_format=record.a.short_name,
        b_format=record.b.short_name,
        scale_format=scale_format,
        scale_block=record.scale_block or 32,
    )
    return result
