"""Which kernels say nothing about their threads, so that one core can run a block as loops."""

from __future__ import annotations

from typing import Any

from cute.dialects.ir.builder import Builder
from cute.dialects.ir.definitions import PURE
from cute.dialects.ir.raw import GPU_ONLY
from cute.dialects.lowering.driver import find_ops
from cute.dialects.lowering.kernels import kernels_of
from cute.tile.ir.definition import DEFINITIONS

WITHOUT_EFFECT = ("isa.barrier_sync", "isa.launch_dependents", "isa.wait_for_prerequisites")
_OF_BLOCKS = ("ctaid.", "nctaid.", "cluster.cta", "clusterid.", "nclusterid.")
_CUTE = "make_layout make_coord leaf make_tensor iterator_of layout_of offset cast_ptr ptr_to_int"
_CUTE_SCALARS = "int_to_ptr load store encode_float decode_float require"
_ALLOWED = {
    *(f"cute.{name}" for name in f"{_CUTE} {_CUTE_SCALARS}".split()),
    *("gpu.func", "gpu.return", "gpu.yield", "isa.approximate"),
    *("llvm.bitcast", "llvm.intr.fma", "llvm.intr.trunc", "llvm.intr.ctpop", "llvm.intr.ctlz"),
    *WITHOUT_EFFECT,
}


def _is_allowed(op: Any) -> bool:
    if op.name in DEFINITIONS:
        return DEFINITIONS[op.name].runs_as_loops
    if op.name == "isa.special_register":
        return bool(op.attributes["register"].value.startswith(_OF_BLOCKS))
    if op.name == "llvm.call_intrinsic":
        return ".sat" in op.attributes["intrin"].value
    if op.name.startswith(("arith.", "math.", "scf.", "ub.")):
        return GPU_ONLY not in op.attributes
    return op.name in _ALLOWED


def _is_pure(kernel: Any) -> bool:
    ops = find_ops(kernel, "")
    names = {op.name for op in ops}
    may_wait_for_other_blocks = {"scf.while", "tile.atomic"} <= names
    has_tiles = any(name.startswith("tile.") for name in names)
    return has_tiles and not may_wait_for_other_blocks and all(map(_is_allowed, ops))


def mark_pure_kernels(builder: Builder) -> None:
    for kernel in filter(_is_pure, kernels_of(builder.module)):
        kernel.attributes[PURE] = builder.attribute("unit")
