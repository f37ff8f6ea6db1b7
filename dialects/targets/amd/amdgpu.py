"""From the text of a module to LLVM IR for AMDGPU."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects import llvm

from cute.core.facts import Facts
from cute.core.numeric import BFloat16, Float32, Int32, Uint16, Uint32, operate
from cute.dialects.ir.arithmetic import convert, scalar, value_of
from cute.dialects.ir.builder import Function, Scope, Value, call_attributes, current
from cute.dialects.ir.context import SCF_TO_BRANCHES, line_of, run_passes
from cute.dialects.ir.settings import Settings
from cute.dialects.ir.stage import compile_stage
from cute.dialects.ir.vectors import elements, from_elements
from cute.dialects.lowering.driver import find_ops, lowering, named_arguments, operations
from cute.dialects.lowering.kernels import lower_kernels
from cute.dialects.lowering.memory import EVICTION
from cute.dialects.lowering.views import POINTER
from cute.dialects.targets import foreign
from cute.dialects.targets.amd import library_calls
from cute.dialects.targets.amd.instructions import RULES
from cute.dialects.targets.assertions import lower_assertions
from cute.errors import ArchitectureError, SourceLine
from cute.isa.target import Target

LINK_FIX = (
    "give cute.ffi a file of LLVM bitcode or text for AMDGPU as its `source`; or name an "
    "`__ocml_` function."
)
_TO_LLVM = (
    SCF_TO_BRANCHES,
    "gpu.module(convert-vector-to-llvm,convert-math-to-llvm,convert-to-llvm)",
    "reconcile-unrealized-casts",
)
_LINE_INFO = ("ensure-debug-info-scope-on-llvm-func{emission-kind=LineTablesOnly}",)
_INSPECTED = (
    "isa.",
    "math.",
    "nvvm.",
    "arith.remf",
    "arith.truncf",
    "llvm.alloca",
    "llvm.call_intrinsic",
    "llvm.inline_asm",
)
_QUIET = "llvm.canonicalize"
_STREAMING = ("evict_first", "no_allocate")


class Source(NamedTuple):
    """LLVM IR, the user's files to link it with, and the first line that calls each symbol."""

    text: str
    settings: Settings
    linked: list[str]
    calls: dict[str, SourceLine | None]


@compile_stage
def to_llvm(text: str, target: Target) -> Source:
    with lowering(text, target) as (source, builder):
        kernels, settings = lower_kernels(source), Settings.of(source)
        lower_assertions(kernels, settings.assertions)
        linked = foreign.files_to_link(find_ops(kernels, "isa.call"), LINK_FIX)
        for kernel in list(operations(kernels.regions[0].blocks[0])):
            _declare_entry(kernel)
            _lower_ops(kernel)
        calls = {
            op.attributes["callee"].value: line_of(op.location)
            for op in reversed(find_ops(kernels, "llvm.call"))
            if "callee" in op.attributes
        }
        run_passes(builder.module, *_TO_LLVM, *_LINE_INFO * settings.line_info)
        return Source(str(llvm.translate_module_to_llvmir(kernels)), settings, linked, calls)


def _declare_entry(kernel: Any) -> None:
    builder, attributes = current(), kernel.attributes
    builder.location, target = kernel.location, builder.target
    threads, shared_bytes = prod(attributes["cute.block"]), attributes["cute.shared_bytes"].value
    most = threads or target.max_block_threads
    notes = {
        "amdgpu-flat-work-group-size": f"{threads or 1},{most}",
        "uniform-work-group-size": "true",
        "amdgpu-lds-size": f"{shared_bytes}",
    }
    if blocks := attributes["cute.min_blocks"].value:
        waves = blocks * -(-most // target.warp_size)
        if waves <= target.resident_warps:
            notes["amdgpu-waves-per-eu"] = str(-(-waves // target.registers.partitions))
    pairs = ", ".join(f'["{name}", "{value}"]' for name, value in notes.items())
    attributes["passthrough"] = builder.attribute(f"[{pairs}]")
    attributes["CConv"] = builder.attribute("#llvm.cconv<amdgpu_kernelcc>")


def _operand(value: Any, scope: Scope) -> Value:
    """The rules choose instructions by which operands are constants."""
    made, owner = Value(value, str(value.type), scope), value.owner
    if made.type == "i32" and getattr(owner, "name", None) == "arith.constant":
        made.facts = Facts.exactly(owner.attributes["value"].value)
    return made


def _instruction(op: Any, operands: list[Value]) -> Value | None:
    rule = RULES[op.name.removeprefix("isa.")]
    return rule(*map(str, op.results.types), **named_arguments(op, operands))


def _private_array(op: Any, operands: list[Value]) -> Value:
    """A thread's stack is in an address space of its own."""
    attributes = {name: op.attributes[name] for name in op.attributes}
    array = current().value("llvm.alloca", "!llvm.ptr<5>", *operands, **attributes)
    return current().value("llvm.addrspacecast", POINTER, array)


def _math_function(op: Any, operands: list[Value]) -> Value:
    return library_calls.math_function(op.name, operands)


def _to_bfloat16(op: Any, operands: list[Value]) -> Value:
    """Round to nearest even. gfx942 has no instruction for it.

    LLVM's own expansion compares each element with NaN, and each result holds two scalar registers.
    Here a NaN is made quiet, and its payload is limited so that rounding cannot overflow.
    """

    def rounded(x: Value) -> Value:
        quiet = current().value("llvm.call_intrinsic", "f32", x, **call_attributes(_QUIET, [x]))
        signed = operate("min", scalar(quiet, Float32).bitcast(Int32), 0x7FFF7FFF)
        bits = operate("min", Uint32(signed), Uint32(0xFFFF7FFF))
        return value_of(Uint16(bits + 0x7FFF + (bits >> 16 & 1) >> 16).bitcast(BFloat16), BFloat16)

    (x,) = operands
    return from_elements(list(map(rounded, elements(x)))) if x.lanes else rounded(x)


def _bfloat16_remainder(op: Any, operands: list[Value]) -> Value:
    """LLVM expands it only for the other floats. A remainder is exact, so nothing rounds twice."""
    wide = [convert(each, BFloat16, Float32) for each in operands]
    return _to_bfloat16(op, [current().value(op.name, wide[0].type, *wide)])


def _rule_for(op: Any) -> Callable[[Any, list[Value]], Value | None] | None:
    if op.name.startswith("isa."):
        return _instruction
    if op.name.startswith("math.") and library_calls.needs_library(op):
        return _math_function
    if op.name == "arith.truncf" and "bf16" in str(op.result.type):
        return _to_bfloat16 if "f32" in str(op.operands[0].type) else None
    if op.name == "arith.remf" and "bf16" in str(op.result.type):
        return _bfloat16_remainder
    return _private_array if op.name == "llvm.alloca" else None


def _refuse_nvidia_code(op: Any) -> None:
    """Users can build these ops themselves. LLVM would end the process on any of them."""
    what = op.attributes["intrin"].value if op.name == "llvm.call_intrinsic" else op.name
    if what.startswith(("nvvm.", "llvm.nvvm.", "llvm.inline_asm")):
        raise ArchitectureError(
            f"`{what}` needs an NVIDIA GPU, but the target is {current().target.name}",
            fix="use the functions of cute.arch and cute.math that every target has.",
        )


def _lower_ops(kernel: Any) -> None:
    builder, function = current(), Function(is_kernel=True, entry=kernel.regions[0].blocks[0])
    for op in find_ops(kernel, _INSPECTED):
        builder.location = op.location
        _refuse_nvidia_code(op)
        if rule := _rule_for(op):
            with builder.entering(Scope(function, op)) as scope:
                result = rule(op, [_operand(each, scope) for each in op.operands])
            if result is not None:
                op.result.replace_all_uses_with(result.ir)
            op.erase()
    for op in find_ops(kernel, ("llvm.load", "llvm.store")) if EVICTION in builder.built else ():
        if EVICTION in op.attributes and op.attributes[EVICTION].value in _STREAMING:
            op.attributes["nontemporal"] = ir.UnitAttr.get()
