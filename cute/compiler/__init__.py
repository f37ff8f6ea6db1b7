"""Turning Python functions into callables: `jit`, `kernel` and `compile`."""

from cute.compiler.ahead_of_time import compile
from cute.compiler.compiled import CompiledFunction
from cute.compiler.decorators import jit, kernel
from cute.compiler.launcher import KernelLauncher
from cute.compiler.options import (
    ContractFMA,
    DumpDir,
    EnableAssertions,
    EnableTVMFFI,
    GenerateLineInfo,
    GPUArch,
    KeepCUBIN,
    KeepPTX,
    OptLevel,
    PtxasOptions,
)
from cute.frontend.control.loops import Range as range
from cute.frontend.parameters import register_jit_arg_adapter
from cute.frontend.rewriting.constructs import const_expr, range_constexpr

__all__ = [
    "CompiledFunction",
    "ContractFMA",
    "DumpDir",
    "EnableAssertions",
    "EnableTVMFFI",
    "GPUArch",
    "GenerateLineInfo",
    "KeepCUBIN",
    "KeepPTX",
    "KernelLauncher",
    "OptLevel",
    "PtxasOptions",
    "compile",
    "const_expr",
    "jit",
    "kernel",
    "range",
    "range_constexpr",
    "register_jit_arg_adapter",
]
