"""Instructions with no side effects."""

from __future__ import annotations

from typing import Any

from cute.dialects.ir.builder import Value, call_attributes, current
from cute.dialects.targets.nvidia.ptx.assembly import (
    assembly,
    llvm_assembly,
    lowers,
)


@lowers
def special_register(result: str, register: str) -> Value:
    if register == "dynamic_smem_size":  # NVVM has no op for it.
        return llvm_assembly(f"mov.u32 $0, %{register};", [result], [], [], pure=True)
    return current().value(f"nvvm.read.ptx.sreg.{register}", result)


@lowers
def approximate(result: str, x: Value, function: str) -> Value:
    text = f"{function}.approx{'.ftz' * (function != 'tanh')}.f32 %out, %x;"
    return assembly(text, [result], pure=True, x=x)


@lowers
def permute_bytes(result: str, low: Value, high: Value, selector: Value) -> Value:
    operands = [low, high, selector]
    attributes = call_attributes("llvm.nvvm.prmt", operands)
    return current().value("llvm.call_intrinsic", result, *operands, **attributes)


@lowers
def logic(result: str, table: int, **operands: Any) -> Value:
    return assembly(f"lop3.b32 %out, %a, %b, %c, {table:d};", [result], pure=True, **operands)


@lowers
def pack_fp8(result: str, low: Value, high: Value, element: str) -> Value:
    text = f"cvt.rn.satfinite.{element}x2.f32 %out, %high, %low;"
    return assembly(text, [result], pure=True, low=low, high=high)


@lowers
def unpack_fp8(result: str, pair: Value, element: str) -> Value:
    return assembly(f"cvt.rn.f16x2.{element}x2 %out, %pair;", [result], pure=True, pair=pair)


@lowers
def hidden_zero(result: str) -> Value:
    """A 0 that ptxas cannot constant-fold: the top bit of the volatile `%smid`."""
    return llvm_assembly("mov.u32 $0, %smid; shr.u32 $0, $0, 31;", [result], [], [])
