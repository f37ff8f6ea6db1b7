"""From a module of native code to machine code for this processor."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mlir import ir
from mlir.dialects import llvm
from mlir.execution_engine import ExecutionEngine

from cute.core.numeric import DTYPES, BFloat16, Float64, Uint16
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Builder, Function, Scope, Value, current
from cute.dialects.ir.context import SCF_TO_BRANCHES, new_context, run_passes
from cute.dialects.ir.types import VectorType
from cute.dialects.ir.vectors import TensorSSA, where
from cute.dialects.lowering.driver import find_ops
from cute.dialects.lowering.floats import canonical_nan, extreme, odd_sum, to_odd_float32
from cute.dialects.targets.native import lower_early_returns
from cute.errors import ToolchainError
from cute.isa.nvidia.targets import DEFAULT

_WIDEN_BFLOAT16 = (
    "math-extend-to-supported-types{extra-types=f16 target-type=f32}",
    "arith-emulate-unsupported-floats{source-types=bf16 target-type=f32}",
)
_TO_BRANCHES = ("arith-expand{include-bf16=true}", SCF_TO_BRANCHES)
_TO_LLVM = (
    "convert-vector-to-llvm",
    "convert-math-to-llvm{approximate-log1p=false}",
    "convert-math-to-libm",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
)
_INTEGER_SOURCES = {"arith.sitofp": "i", "arith.uitofp": "u"}
_EXTREMES = {
    f"arith.{function}{ending}": partial(extreme, function, nan_wins=ending == "imumf")
    for function in ("min", "max")
    for ending in ("imumf", "numf")
}
"""MLIR's own expansions of these do not order the two zeros, as a GPU does."""


def _round_once(op: Any) -> None:
    """The processor reaches a 16-bit float by way of f32, and so would round twice."""
    builder = current()
    with builder.entering(Scope(Function(is_kernel=False), op)) as scope:
        given, result = (Value(v, str(v.type), scope) for v in (op.operands[0], op.result))
        target = DTYPES.get(result.element)
        if op.name in _INTEGER_SOURCES and target is BFloat16 and given.element != "i1":
            source = DTYPES[_INTEGER_SOURCES[op.name] + given.element[1:]]
            wide = source if source.width == 64 else Float64
        elif given.element == "f64" and target and target.width == 16:
            source = wide = Float64
        else:
            return
        lanes = given.lanes
        x = TensorSSA(given, VectorType(source, lanes)) if lanes else scalar(given, source)
        op.result.replace_all_uses_with(to_odd_float32(x.to(wide)).to(target).value.ir)
    op.erase()


def _replace(op: Any, function: Callable[..., Any]) -> None:
    """Replace an op on floats with what `function` makes of its operands."""
    with current().entering(Scope(Function(is_kernel=False), op)) as scope:
        given = [Value(each, str(each.type), scope) for each in op.operands]
        dtype, lanes = DTYPES[given[0].element], given[0].lanes
        operands = (
            TensorSSA(x, VectorType(dtype, lanes)) if lanes else scalar(x, dtype) for x in given
        )
        op.result.replace_all_uses_with(function(*operands).value.ir)
    op.erase()


def _fma_of_halves(a: Any, b: Any, c: Any) -> Any:
    """Rounded once. The processor would compute it in f32, and so round twice."""
    exact = odd_sum(a.to(Float64) * b.to(Float64), c.to(Float64))
    return to_odd_float32(exact).to(a.dtype)


def _to_bfloat16(x: Any) -> Any:
    """A NaN becomes the GPU's canonical one. MLIR's own expansion gives 0x7FC0."""
    return where(x != x, canonical_nan(BFloat16), x.to(BFloat16).bitcast(Uint16)).bitcast(BFloat16)


def _keep_bfloat16_as_bits(module: Any) -> None:
    """Retype bfloat16 values, which by now are only moved, as i16.

    LLVM would move some through f32, which can flush subnormals.
    """
    builder = current()
    for op in find_ops(module.operation, ""):
        arguments = [each for region in op.regions for block in region for each in block.arguments]
        for value in (*op.results, *arguments):
            if "bf16" in (text := str(value.type)):
                bits = builder.type(text.replace("bf16", "i16"))
                if op.name == "arith.constant":
                    with ir.InsertionPoint.after(op), op.location:
                        cast = ir.Operation.create("arith.bitcast", [bits], [value])
                    value.replace_all_uses_except(cast.result, cast)
                else:
                    value.set_type(bits)


def _to_llvm_dialect(module: Any) -> None:
    names = ("cute.require", "llvm.intr.fma", "arith.truncf", *_INTEGER_SOURCES, *_EXTREMES)
    for op in find_ops(module.operation, names):
        if op.name == "cute.require":  # The remaining checks duplicate the tracer's.
            op.erase()
        elif op.name in _EXTREMES:
            _replace(op, _EXTREMES[op.name])
        elif op.name == "llvm.intr.fma":
            if "f16" in str(op.result.type):
                _replace(op, _fma_of_halves)
        elif "f32" in str(op.operands[0].type) and "bf16" in str(op.result.type):
            _replace(op, _to_bfloat16)
        else:
            _round_once(op)
    if has_bfloat16 := current().has_type_with("bf16"):
        run_passes(module, *_WIDEN_BFLOAT16)
        for op in find_ops(module.operation, "arith.extf"):
            if "fastmath" in op.attributes:  # It would let MLIR skip the rounding between steps.
                del op.attributes["fastmath"]
    run_passes(module, *_TO_BRANCHES)
    if has_bfloat16:
        _keep_bfloat16_as_bits(module)
    lower_early_returns(module)
    run_passes(module, *_TO_LLVM)


@contextmanager
def new_module() -> Iterator[None]:
    """Build a module that is made from no traced function."""
    with new_context():
        builder = Builder(DEFAULT)
        builder.location = ir.Location.unknown()
        with builder.active():
            yield


def llvm_text() -> str:
    """The current module as target-independent LLVM IR."""
    _to_llvm_dialect(current().module)
    return str(llvm.translate_module_to_llvmir(current().module.operation))


def object_code(entry: str, opt_level: int, imports: Iterable[str] = ()) -> bytes:
    """The current module as an object file. It may call `imports` that this process lacks."""
    _to_llvm_dialect(current().module)
    engine = ExecutionEngine(current().module, opt_level=opt_level, enable_pic=True)
    for name in imports:  # The engine only emits code that it can link.
        engine.raw_register_runtime(name, ctypes.c_void_p(1))
    if not engine.raw_lookup(entry):  # This is what generates the code.
        raise ToolchainError("native code could not be linked", fix="see the symbols on stderr.")
    with tempfile.TemporaryDirectory() as folder:
        engine.dump_to_object_file(str(file := Path(folder, "module.o")))
        return file.read_bytes()
