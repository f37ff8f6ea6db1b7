"""Blackwell's instructions: tcgen05, cluster launch control, and narrow and packed floats."""

from __future__ import annotations

from typing import Any

from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.vectors import elements
from cute.dialects.lowering.memory import bitcast
from cute.dialects.targets.nvidia.ptx.assembly import assembly, lowers, vector_assembly
from cute.isa.nvidia.blackwell import REGISTERS_PER_REPEAT
from cute.isa.target import Feature


def _suffixes(*parts: str | bool) -> str:
    return "".join(f".{part}" for part in parts if part)


def _length(vector_type: str) -> int:
    return int(vector_type.removeprefix("vector<").partition("x")[0])


@lowers
def tcgen05_alloc(cta_group: int, **operands: Any) -> None:
    text = f"tcgen05.alloc.cta_group::{cta_group:d}.sync.aligned.shared::cta.b32 [%dst], %columns;"
    assembly(text, **operands)


@lowers
def tcgen05_dealloc(cta_group: int, **operands: Any) -> None:
    text = f"tcgen05.dealloc.cta_group::{cta_group:d}.sync.aligned.b32 %address, %columns;"
    assembly(text, **operands)


@lowers
def tcgen05_relinquish(cta_group: int) -> None:
    assembly(f"tcgen05.relinquish_alloc_permit.cta_group::{cta_group:d}.sync.aligned;")


@lowers
def tcgen05_mma(
    kind: str,
    cta_group: int,
    scale_block: int,
    input_scale: int,
    weight_stationary: bool,
    collector: str,
    ashift: bool,
    **operands: Any,
) -> None:
    is_sparse, is_scaled = operands["metadata"] is not None, kind.startswith("mx")
    if kind == "i8":
        current().target.check("a tcgen05 MMA of 8-bit integers", Feature.TCGEN05_INT8)
    if is_sparse and kind.startswith("mxf4"):
        current().target.check(f"a sparse tcgen05 MMA of kind {kind}", Feature.TCGEN05_SHIFT)
    suffixes = _suffixes(
        weight_stationary and "ws",
        is_sparse and "sp",
        f"cta_group::{cta_group:d}.kind::{kind}",
        is_scaled and f"block_scale.block{scale_block:d}",
        ashift and "ashift",
        collector and f"collector::{collector}",
    )
    places = [
        "[%d]",
        "[%a_tmem]" if operands["a"] is None else "%a",
        "%b",
        *["[%metadata]"] * is_sparse,
        "%descriptor",
        *["{%disabled_lanes}"] * bool(operands["disabled_lanes"]),
        *["[%scale_a], [%scale_b]"] * is_scaled,
        "%accumulate",
        *[f"{input_scale:d}"] * bool(input_scale),
        *["%zero_columns"] * (operands["zero_columns"] is not None),
    ]
    assembly(f"tcgen05.mma{suffixes} {', '.join(places)};", **operands)


def _shape(access_shape: str, registers: int) -> str:
    return f"sync.aligned.{access_shape}.x{registers // REGISTERS_PER_REPEAT[access_shape]}"


def _address(access_shape: str, half_offset: int) -> str:
    return f"[%address], {half_offset:d}" if access_shape == "16x32bx2" else "[%address]"


@lowers
def tcgen05_ld(
    result: str, address: Value, access_shape: str, packed: bool, half_offset: int
) -> Value:
    text = f"tcgen05.ld.{_shape(access_shape, _length(result))}{'.pack::16b' * packed}.b32"
    text += f" {{%out}}, {_address(access_shape, half_offset)};"
    return vector_assembly(text, result, address=address)


@lowers
def tcgen05_ld_reduce(
    result: str,
    address: Value,
    access_shape: str,
    half_offset: int,
    operation: str,
    element: str,
    absolute: bool,
    propagate_nan: bool,
) -> Value:
    count = _length(result) - 1
    suffixes = _suffixes(
        operation, absolute and "abs", propagate_nan and "NaN", element.replace("i", "s")
    )
    registers = ", ".join(f"${index}" for index in range(count))
    text = f"tcgen05.ld.red.{_shape(access_shape, count)}{suffixes} {{{registers}}}, ${count}"
    text += f", {_address(access_shape, half_offset)};"
    return vector_assembly(text, result, address=address)


@lowers
def tcgen05_st(
    address: Value, words: Value, access_shape: str, packed: bool, half_offset: int
) -> None:
    registers = elements(words)
    text = f"tcgen05.st.{_shape(access_shape, len(registers))}{'.unpack::16b' * packed}.b32"
    text += f" {_address(access_shape, half_offset)}, {{%words}};"
    assembly(text, address=address, words=registers)


@lowers
def tcgen05_cp(cta_group: int, copy_shape: str, warps: str, packing: str, **operands: Any) -> None:
    suffixes = _suffixes(copy_shape, warps, packing and f"b8x16.{packing}")
    assembly(f"tcgen05.cp.cta_group::{cta_group:d}{suffixes} [%address], %source;", **operands)


@lowers
def tcgen05_shift(address: Value, cta_group: int) -> None:
    assembly(f"tcgen05.shift.cta_group::{cta_group:d}.down [%address];", address=address)


@lowers
def tcgen05_commit(barrier: Value, blocks: Value | None, cta_group: int) -> None:
    text = f"tcgen05.commit.cta_group::{cta_group:d}.mbarrier::arrive::one.shared::cluster"
    text += ".b64 [%barrier];" if blocks is None else ".multicast::cluster.b64 [%barrier], %blocks;"
    assembly(text, barrier=barrier, blocks=blocks)


@lowers
def tcgen05_wait(stores: bool) -> None:
    assembly(f"tcgen05.wait::{'st' if stores else 'ld'}.sync.aligned;")


@lowers
def tcgen05_fence(after: bool) -> None:
    assembly(f"tcgen05.fence::{'after' if after else 'before'}_thread_sync;")


@lowers
def try_cancel(multicast: bool, **operands: Any) -> None:
    text = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
    assembly(f"{text}{'.multicast::cluster::all' * multicast}.b128 [%dst], [%barrier];", **operands)


@lowers
def query_cancel(result: str, response: Value, query: str) -> Value:
    question = "is_canceled.pred" if query == "is_canceled" else f"get_first_ctaid::{query}.b32"
    text = (
        "{ .reg .b128 response; mov.b128 response, {%halves}; "
        f"clusterlaunchcontrol.query_cancel.{question}.b128 %out, response; }}"
    )
    return assembly(text, [result], pure=True, halves=elements(bitcast(response, "vector<2xi64>")))


@lowers
def packed_f32(result: str, arithmetic: str, rounding: str, ftz: bool, **operands: Any) -> Value:
    pairs = [bitcast(operands[name], "i64") for name in "abc" if operands[name] is not None]
    text = f"{arithmetic}.{rounding}{'.ftz' * ftz}.f32x2 %out, %pairs;"
    return bitcast(assembly(text, ["i64"], pure=True, pairs=pairs), result)


@lowers
def min_max3(
    result: str, operation: str, ftz: bool, absolute: bool, propagate_nan: bool, **operands: Any
) -> Value:
    suffixes = _suffixes(ftz and "ftz", propagate_nan and "NaN", absolute and "abs")
    return assembly(f"{operation}{suffixes}.f32 %out, %a, %b, %c;", [result], pure=True, **operands)


@lowers
def pack_narrow(result: str, narrow_format: str, **operands: Any) -> Value:
    convert = f"cvt.rn.satfinite.{narrow_format}x2.f32"
    text = f"{convert} %out, %high, %low;"
    if narrow_format == "e2m1":
        text = f"{{ .reg .b8 pair; {convert} pair, %high, %low; cvt.u16.u8 %out, pair; }}"
    return assembly(text, [result], pure=True, **operands)


@lowers
def unpack_narrow(result: str, pair: Value, narrow_format: str) -> Value:
    convert = f"cvt.rn.f16x2.{narrow_format}x2"
    text = f"{convert} %out, %pair;"
    if narrow_format == "e2m1":
        text = f"{{ .reg .b8 low, high; mov.b16 {{low, high}}, %pair; {convert} %out, low; }}"
    return assembly(text, [result], pure=True, pair=pair)


@lowers
def pack_ue8m0(result: str, rounding: str, saturate: bool, **operands: Any) -> Value:
    text = f"cvt.{rounding}{'.satfinite' * saturate}.ue8m0x2.f32 %out, %high, %low;"
    return assembly(text, [result], pure=True, **operands)


@lowers
def unpack_ue8m0(result: str, pair: Value) -> Value:
    return assembly("cvt.rn.bf16x2.ue8m0x2 %out, %pair;", [result], pure=True, pair=pair)


@lowers
def ldmatrix_bytes(result: str, src: Value, matrix_shape: str, packing: str) -> Value:
    is_square = matrix_shape == "m16n16"
    text = f"ldmatrix.sync.aligned.{matrix_shape}.x{_length(result) // (1 + is_square)}"
    text += f"{'.trans' * is_square}.shared.{f'b8x16.{packing}' if packing else 'b8'}"
    return vector_assembly(f"{text} {{%out}}, [%src];", result, src=src)


@lowers
def stmatrix_bytes(dst: Value, words: Value) -> None:
    text = f"stmatrix.sync.aligned.m16n8.x{words.lanes}.trans.shared.b8 [%dst], {{%words}};"
    assembly(text, dst=dst, words=elements(words))


@lowers
def mma_narrow(
    result: str,
    kind: str,
    a_format: str,
    b_format: str,
    scale_format: str,
    scale_block: int,
    selectors: list[Value],
    **operands: Any,
) -> Value:
    depth = 64 if kind.startswith("mxf4") else 32
    accumulator = "f32" if _length(result) == 4 else "f16"
    suffixes = _suffixes(
        scale_format and f"block_scale.scale_vec::{depth // scale_block}X",
        *(accumulator, a_format, b_format, accumulator, scale_format),
    )
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.kind::{kind}{suffixes}"
    text += " {%out}, {%a}, {%b}, {%c}"
    operands |= {name: elements(operands[name]) for name in "abc"}
    if scale_format:
        operands |= {"select_a": selectors[:2], "select_b": selectors[2:]}
        for name in "ab":
            text += f", %scale_{name}, {{{f'%select_{name}' if selectors else '0, 0'}}}"
    return vector_assembly(f"{text};", result, pure=True, **operands)
