"""The tcgen05 primitives. NVVM's ops of the same names take the same operands."""

from __future__ import annotations

from typing import Any

from cute.arch.operands import immediate
from cute.compat.experimental.arrays import TmemPointer
from cute.compat.experimental.descriptors import Tcgen05SmemDesc
from cute.compat.experimental.operands import choice, cta_group, shared_pointer, tensor_address
from cute.compat.vectors import Vector, as_tensor
from cute.core.numeric import Boolean, DType, Int32, Int64, Integer, Uint16
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.raw import Raw
from cute.dialects.ir.vectors import elements
from cute.errors import ArgumentError
from cute.isa.instructions import CHOICES
from cute.isa.nvidia.blackwell import REGISTERS_PER_REPEAT

__all__ = [
    "tcgen05_alloc",
    "tcgen05_commit",
    "tcgen05_cp",
    "tcgen05_dealloc",
    "tcgen05_fence",
    "tcgen05_ld",
    "tcgen05_mma",
    "tcgen05_mma_block_scale",
    "tcgen05_mma_sp",
    "tcgen05_mma_sp_block_scale",
    "tcgen05_mma_ws",
    "tcgen05_mma_ws_sp",
    "tcgen05_relinquish_alloc_permit",
    "tcgen05_shift",
    "tcgen05_st",
    "tcgen05_wait",
]

_COUNTS = tuple(2**power for power in range(8))
_USES = ("fill", "use", "lastuse", "discard")


def _emit(name: str, **arguments: Any) -> None:
    current().emit(f"isa.tcgen05_{name}", **arguments)


def _bits(descriptor: Any, dtype: DType) -> Value:
    is_number = isinstance(descriptor, int | Integer)
    return value_of(descriptor if is_number else descriptor.bits, dtype)


def tcgen05_alloc(addr: Any, n_cols: Any, *, group: Any = None) -> None:
    given = {"dst": shared_pointer(addr).value, "columns": value_of(n_cols, Int32)}
    _emit("alloc", cta_group=cta_group(group), **given)


def tcgen05_dealloc(taddr: Any, n_cols: Any, *, group: Any = None) -> None:
    given = {"address": tensor_address(taddr), "columns": value_of(n_cols, Int32)}
    _emit("dealloc", cta_group=cta_group(group), **given)


def tcgen05_relinquish_alloc_permit(*, group: Any = None) -> None:
    _emit("relinquish", cta_group=cta_group(group))


def tcgen05_commit(addr: Any, *, multicast_mask: Any = None, group: Any = None) -> None:
    blocks = None if multicast_mask is None else value_of(multicast_mask, Uint16)
    _emit("commit", barrier=shared_pointer(addr).value, blocks=blocks, cta_group=cta_group(group))


def tcgen05_wait(kind: Any) -> None:
    _emit("wait", stores=choice(kind, ("load", "store"), "kind of wait") == "store")


def tcgen05_fence(kind: Any) -> None:
    side = choice(kind, ("before_thread_sync", "after_thread_sync"), "kind of fence")
    _emit("fence", after=side.startswith("after"))


def tcgen05_shift(taddr: Any, *, group: Any = None) -> None:
    _emit("shift", address=tensor_address(taddr), cta_group=cta_group(group))


def tcgen05_cp(
    shape: Any,
    taddr: Any,
    smem_desc: Any,
    *,
    group: Any = None,
    multicast: Any = None,
    src_format: Any = None,
) -> None:
    warps = choice(multicast or "none", (*CHOICES["warps"], "none"), "multicast")
    _emit(
        "cp",
        address=tensor_address(taddr),
        source=_bits(smem_desc, Int64),
        cta_group=cta_group(group),
        copy_shape=choice(shape, CHOICES["copy_shape"], "shape of a copy"),
        warps="" if warps == "none" else warps,
        packing="" if src_format is None else choice(src_format, CHOICES["packing"], "format"),
    )


def access_shape(shape: Any) -> str:
    return choice(shape, CHOICES["access_shape"], "shape of a load or a store")


def _access(shape: Any, address: Any, registers: int, packed: Any, offset: Any) -> dict[str, Any]:
    name = access_shape(shape)
    if registers not in _COUNTS or registers < REGISTERS_PER_REPEAT[name]:
        raise ArgumentError(
            f"the shape {name} cannot move {registers} registers to a thread",
            fix=f"move a power of two, from {REGISTERS_PER_REPEAT[name]} to {_COUNTS[-1]}.",
        )
    half_offset = immediate(offset, "`offset`", range(512)) if name == "16x32bx2" else 0
    form = {"access_shape": name, "packed": bool(packed), "half_offset": half_offset}
    return {"address": tensor_address(address), **form}


def load_words(shape: Any, address: Any, registers: int, pack: Any, offset: Any) -> Vector:
    given = _access(shape, address, registers, pack, offset)
    return Vector(Raw.of(current().emit("isa.tcgen05_ld", f"vector<{registers}xi32>", **given)))


def tcgen05_ld(
    shape: Any, tmem_addr: TmemPointer, *, num: int = 1, pack: Any = None, offset: Any = None
) -> Vector:
    """`num` repeats of `shape`, as a vector of the pointer's type."""
    registers = num * REGISTERS_PER_REPEAT[access_shape(shape)]
    return load_words(shape, tmem_addr, registers, pack, offset).bitcast(tmem_addr.dtype)


def tcgen05_st(
    shape: Any, tmem_addr: Any, val: Any, *, unpack: Any = None, offset: Any = None
) -> None:
    is_vector = isinstance(val, Vector | Raw) or hasattr(val, "shape")
    words = (Vector(val) if is_vector else Vector.from_elements([val], type(val))).bitcast(Int32)
    _emit("st", words=words.values.value, **_access(shape, tmem_addr, len(words), unpack, offset))


def _mma(
    kind: Any,
    group: Any,
    matrices: tuple[Any, Any, Any],
    idesc: Any,
    enable_input_d: Any,
    *,
    buffer: str = "a",
    collector_op: Any = None,
    a_shift: Any = None,
    scale_input_d: Any = None,
    write_disable_mask: Any = None,
    disable_output_lane: Any = None,
    **more: Any,
) -> None:
    d, a, b = matrices
    if isinstance(a, Tcgen05SmemDesc | int | Integer):
        more["a"] = _bits(a, Int64)
    else:
        more["a_tmem"] = tensor_address(a)
    if collector_op is not None:
        more["collector"] = f"{buffer}::{choice(collector_op, _USES, 'use of a collector')}"
    for mask in (write_disable_mask, disable_output_lane):
        if mask is not None:
            more["disabled_lanes"] = elements(as_tensor(mask).value)
    if scale_input_d is not None:
        more["input_scale"] = immediate(scale_input_d, "`scale_input_d`", range(16))
    _emit(
        "mma",
        d=tensor_address(d),
        b=_bits(b, Int64),
        descriptor=_bits(idesc, Int32),
        accumulate=value_of(enable_input_d, Boolean),
        kind=choice(kind, CHOICES["kind"], "kind of MMA"),
        cta_group=cta_group(group),
        ashift=bool(a_shift),
        **more,
    )


def tcgen05_mma(
    kind: Any,
    cta_group: Any,
    matrix_d: Any,
    matrix_a: Any,
    matrix_b: Any,
    idesc: Any,
    enable_input_d: Any,
    **options: Any,
) -> None:
    """A is a descriptor, or a pointer into tensor memory."""
    _mma(kind, cta_group, (matrix_d, matrix_a, matrix_b), idesc, enable_input_d, **options)


def tcgen05_mma_block_scale(
    kind: Any,
    cta_group: Any,
    matrix_d: Any,
    matrix_a: Any,
    matrix_b: Any,
    idesc: Any,
    enable_input_d: Any,
    scale_a: Any,
    scale_b: Any,
    *,
    scale_vec_size: Any = None,
    block_scale: Any = None,
    **options: Any,
) -> None:
    size = choice(
        scale_vec_size or block_scale or "default", ("default", "block16", "block32"), "size"
    )
    options |= {"scale_a": tensor_address(scale_a), "scale_b": tensor_address(scale_b)}
    options["scale_block"] = 16 if size == "block16" else 32
    _mma(kind, cta_group, (matrix_d, matrix_a, matrix_b), idesc, enable_input_d, **options)


def tcgen05_mma_ws(
    kind: Any,
    matrix_d: Any,
    matrix_a: Any,
    matrix_b: Any,
    idesc: Any,
    enable_input_d: Any,
    *,
    collector_b_buffer: Any = None,
    zero_col_mask: Any = None,
    **options: Any,
) -> None:
    options["buffer"] = choice(collector_b_buffer or "b0", ("b0", "b1", "b2", "b3"), "buffer")
    options["zero_columns"] = None if zero_col_mask is None else value_of(zero_col_mask, Int64)
    matrices = matrix_d, matrix_a, matrix_b
    _mma(kind, None, matrices, idesc, enable_input_d, weight_stationary=True, **options)


def _sparse(dense: Any, position: int) -> Any:
    """The sparse form of an MMA takes its metadata at `position`."""

    def sparse(*operands: Any, sparse_metadata: Any = None, **options: Any) -> None:
        given = list(operands)
        metadata = given.pop(position) if sparse_metadata is None else sparse_metadata
        dense(*given, metadata=tensor_address(metadata), **options)

    return sparse


tcgen05_mma_sp = _sparse(tcgen05_mma, 7)
tcgen05_mma_sp_block_scale = _sparse(tcgen05_mma_block_scale, 7)
tcgen05_mma_ws_sp = _sparse(tcgen05_mma_ws, 6)
