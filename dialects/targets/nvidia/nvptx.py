"""From the text of a module to PTX."""

from __future__ import annotations

import re
from typing import Any

from mlir import ir
from mlir.dialects import gpu

from cute.dialects.ir.builder import (
    Builder,
    Function,
    Scope,
    Value,
    attribute_of,
    call_attributes,
    current,
)
from cute.dialects.ir.context import SCF_TO_BRANCHES, line_of, run_passes
from cute.dialects.ir.raw import GPU_ONLY
from cute.dialects.ir.settings import Settings
from cute.dialects.ir.stage import compile_stage
from cute.dialects.lowering.driver import (
    ENDS_CHAIN,
    find_built,
    find_ops,
    lowering,
    named_arguments,
    operands_of,
    operations,
)
from cute.dialects.lowering.kernels import lower_kernels
from cute.dialects.lowering.memory import EVICTION
from cute.dialects.targets.assertions import lower_assertions
from cute.dialects.targets.foreign import files_to_link
from cute.dialects.targets.nvidia import codegen, ptx
from cute.dialects.targets.nvidia.accumulators import Accumulators
from cute.dialects.targets.nvidia.ptx import side_effects
from cute.dialects.targets.stages import run_in_subprocess
from cute.errors import ArgumentError, SourceLine, ToolchainError
from cute.isa.nvidia.targets import ptx_header, ptx_version
from cute.isa.target import Feature, Target

_LLVM_FALLBACK_TARGETS = {f"sm_107{suffix}": f"sm_103{suffix}" for suffix in ("", "f", "a")}
"""For each target that LLVM does not know, an earlier one of its family."""
_LLVM_PTX_VERSION = 90
"""The latest that LLVM knows."""
_NEEDS_PTX_9_1 = re.compile(r"\bmma\.\S*scale_vec::4X\S*\.ue8m0")
_TENSOR_MAP = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64, nvvm.grid_constant}"
_TO_NVVM = ("gpu.module(convert-gpu-to-nvvm)", "convert-nvvm-to-llvm", "reconcile-unrealized-casts")
_VECTORS_TO_LLVM = ("gpu.module(convert-vector-to-llvm)",)
_VECTOR_MOVES = re.compile(r"vector\.(from_elements|to_elements|extract|insert|shuffle|broadcast)")
_FLAT_VECTOR = re.compile(r"vector<(?!1x)\d+x[a-z]\w*>")
_LINE_INFO = ("ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}",)
_IN_THE_DRIVER = ("vprintf", "malloc", "free", "__assertfail")
_LINK_FIX = (
    "give cute.ffi a file of LLVM bitcode or text as its `source`; or name a `__nv_` function."
)
_ARITHMETIC = ("arith.", "math.", "llvm.intr.", "llvm.call_intrinsic")
_NOT_ARITHMETIC = ("arith.constant", "arith.bitcast")
_TO_PTX = "gpu-module-to-binary{format=isa}"


@compile_stage
def to_ptx(text: str, target: Target) -> str:
    if '"cute.call"' in text or GPU_ONLY in text:
        return run_in_subprocess(_to_ptx, text, target, True)
    return _to_ptx(text, target, False)


def _to_ptx(text: str, target: Target, has_foreign_code: bool) -> str:
    with lowering(text, target) as (source, builder):
        kernels, settings = lower_kernels(source), Settings.of(source)
        lower_assertions(kernels, settings.assertions)
        formats = {op.attributes["format"].value for op in find_built(kernels, "isa.print")}
        calls = find_built(kernels, "isa.call")
        linked = ", ".join(str(attribute_of(x)) for x in files_to_link(calls, _LINK_FIX))
        places = {op.attributes["symbol"].value: line_of(op.location) for op in calls}
        for op in find_built(kernels, "llvm.inline_asm"):
            side_effects.declare_effects(op)
        for op in list(operations(kernels.regions[0].blocks[0])):
            _declare_entry(op)
            _lower_instructions(op)
            _lower_hinted_accesses(op)
            _lower_square_roots(op)
            _cut_chains(op)
        with builder.entering(builder.inner_scope(kernels.regions[0].blocks[0])):
            ptx.declare_symbols(formats)
            side_effects.declare_marker()
        chip, version = (
            _LLVM_FALLBACK_TARGETS.get(target.name, target.name),
            min(ptx_version(target), _LLVM_PTX_VERSION),
        )
        passes = *_VECTORS_TO_LLVM * _has_other_vector_code(builder), *_TO_NVVM
        run_passes(builder.module, SCF_TO_BRANCHES, *passes, *_LINE_INFO * settings.line_info)
        # Not earlier: some of the NVVM ops that users can build have only now become assembly.
        for op in find_ops(builder.module.operation, "llvm.inline_asm"):
            builder.location = op.location
            side_effects.add_constraints(op)
        if has_foreign_code:
            assembly = _serialized(kernels, chip, version, settings.opt_level, linked)
        else:
            packs = _can_pack(builder)
            assembly = codegen.emit_ptx(kernels, chip, version, settings.opt_level, packs=packs)
    _check_linked(assembly, places)
    if chip != target.name:
        assembly = re.sub(r"\.version \S+\n\.target \w+", ptx_header(target), assembly, count=1)
    if ptx_version(target) < 91 and _NEEDS_PTX_9_1.search(assembly):
        assembly = re.sub(r"\.version \S+", ".version 9.1", assembly, count=1)
    return _with_plain_paths(assembly) if settings.line_info else assembly


def _has_other_vector_code(builder: Builder) -> bool:
    """Whether it does more with vectors than move the lanes of flat ones, as a user's ops may.

    If not, the conversion to NVVM handles them, and saves a pass over the whole module.
    """
    names = (name for name in builder.built if name.startswith("vector."))
    kinds = (kind for _, kind in builder.result_types if kind.startswith("vector<"))
    return not (
        all(map(_VECTOR_MOVES.fullmatch, names)) and all(map(_FLAT_VECTOR.fullmatch, kinds))
    )


def _serialized(kernels: Any, chip: str, version: int, opt_level: int, linked: str) -> str:
    """The PTX from MLIR's serializer, which links any file, and optimizes across functions."""
    builder = current()
    options = f'O = {opt_level:d}, chip = "{chip}", features = "+ptx{version}"'
    options += f", link = [{linked}]" * bool(linked)
    kernels.attributes["targets"] = builder.attribute(f"[#nvvm.target<{options}>]")
    try:
        run_passes(builder.module, _TO_PTX, is_verified=True)
    except ToolchainError as error:
        error.fix = _LINK_FIX if linked else error.fix
        raise
    objects = builder.module.body.operations[0].attributes["objects"]
    return bytes(gpu.ObjectAttr(objects[0]).object).decode()


def _can_pack(builder: Builder) -> bool:
    """Whether there is scalar arithmetic for which the target has instructions on pairs."""
    packed = {"f16", "bf16", "i16", "i8", *["f32"] * (builder.target.generation >= 100)}
    return any(
        kind in packed and name.startswith(_ARITHMETIC) and name not in _NOT_ARITHMETIC
        for name, kind in builder.result_types
    )


def _with_plain_paths(assembly: str) -> str:
    """ptxas reads no escapes in a file's name, so what would need one becomes a question mark."""

    def plain(line: re.Match[str]) -> str:
        return re.sub(r"\\(?:[0-7]{3}|.)", "?", line[0])

    return re.sub(r"^\s*\.file\s.*", plain, assembly, flags=re.MULTILINE)


def _check_linked(assembly: str, places: dict[str, SourceLine | None]) -> None:
    for symbol in re.findall(r"^\.extern \.func\s+(?:\(.*?\) )?(\w+)", assembly, re.MULTILINE):
        if symbol in places and symbol not in _IN_THE_DRIVER:
            raise ArgumentError(
                f"nothing that is linked defines {symbol}", fix=_LINK_FIX, where=places[symbol]
            )


def _declare_entry(kernel: Any) -> None:
    builder, attributes = current(), kernel.attributes
    builder.location = kernel.location
    attributes["nvvm.kernel"] = ir.UnitAttr.get()
    notes = [_TENSOR_MAP if "cute.tensor_map" in each else "{}" for each in attributes["arg_attrs"]]
    attributes["arg_attrs"] = builder.attribute(f"[{', '.join(notes)}]")
    if all(attributes["cute.block"]):
        attributes["nvvm.reqntid"] = attributes["cute.block"]
    # Without a count of blocks ptxas has no register limit to start from, and drops setmaxnreg.
    blocks = attributes["cute.min_blocks"].value or len(find_built(kernel, "isa.set_max")[:1])
    if blocks:
        attributes["nvvm.minctasm"] = builder.attribute(f"{blocks} : i32")
    if "cute.cluster" in attributes:
        builder.target.check("a cluster", Feature.CLUSTERS)
        attributes["nvvm.cluster_dim"] = attributes["cute.cluster"]


def _lower_instructions(kernel: Any) -> None:
    """Replace each `isa` op in place. Accumulators are pinned before a fence and after a wait."""
    builder, ops = current(), find_ops(kernel, "")
    accumulators = Accumulators(kernel, ops)
    function = Function(is_kernel=True, entry=kernel.regions[0].blocks[0])
    for op in [each for each in ops if each.name.startswith("isa.")]:
        name, builder.location = op.name.removeprefix("isa."), op.location
        with builder.entering(Scope(function, op)):
            if name == "wgmma":
                done = accumulators.lower(op)
            else:
                operands, done = operands_of(op), [op]
                if name == "wgmma_fence":
                    accumulators.pin(op)
                types = list(map(builder.type_text, op.results))
                if (result := ptx.lower(name, types, named_arguments(op, operands))) is not None:
                    op.result.replace_all_uses_with(result.ir)
                if name == "wgmma_wait":
                    accumulators.pin(op)
        for each in done:
            each.erase()


def _lower_hinted_accesses(kernel: Any) -> None:
    builder = current()
    for op in find_ops(kernel, ("llvm.load", "llvm.store")) if EVICTION in builder.built else ():
        if EVICTION in op.attributes:
            builder.location, eviction = op.location, op.attributes[EVICTION].value
            with builder.entering(Scope(Function(is_kernel=True), op)):
                operands = operands_of(op)
                if op.name == "llvm.store":
                    ptx.hinted_store(eviction, *operands)
                else:
                    loaded = ptx.hinted_load(eviction, str(op.result.type), *operands)
                    op.result.replace_all_uses_with(loaded.ir)
            op.erase()


def _lower_square_roots(kernel: Any) -> None:
    """LLVM's intrinsic is correctly rounded. libdevice's function would be `sqrt.approx`."""
    builder = current()
    for op in find_built(kernel, "math.sqrt"):
        builder.location, kind = op.location, str(op.result.type)
        given, at = Value(op.operands[0], kind, builder.scope), ir.InsertionPoint(op)
        attributes = call_attributes("llvm.sqrt", [given])
        exact = builder.operation("llvm.call_intrinsic", [kind], [given], attributes, at=at)
        op.result.replace_all_uses_with(exact.result)
        op.erase()


def _cut_chains(kernel: Any) -> None:
    """Hide the end of each long chain behind a move, as scalar evolution is quadratic in one."""
    builder = current()
    for op in find_ops(kernel, "arith.") if ENDS_CHAIN in builder.built else ():
        if ENDS_CHAIN in op.attributes:
            builder.location, kind = op.location, str(op.result.type)
            constraints = '"=r,0"' if kind == "i32" else '"=l,0"'
            attributes = {"asm_string": '""', "constraints": constraints}
            given, at = Value(op.result, kind, builder.scope), ir.InsertionPoint.after(op)
            move = builder.operation("llvm.inline_asm", [kind], [given], attributes, at=at)
            op.result.replace_all_uses_except(move.result, move.operation)
