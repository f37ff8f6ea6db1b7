"""The stages of compiling a module's text that do not depend on the back end."""

from __future__ import annotations

import faulthandler
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from multiprocessing import get_context
from typing import TypeVar, TypeVarTuple

from cute.dialects.ir.context import print_module
from cute.dialects.lowering.driver import lowering
from cute.dialects.lowering.kernels import lower_kernels
from cute.errors import ToolchainError
from cute.isa.target import Target

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


def to_lowered(text: str, target: Target) -> str:
    """The text of the lowered kernels, which is the input of every back end."""
    with lowering(text, target) as (source, builder):
        lower_kernels(source)
        return print_module(builder.module)


def run_in_subprocess(stage: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Run a stage in a child process, as MLIR and LLVM abort on some of what users give them."""
    with ProcessPoolExecutor(1, get_context("fork"), faulthandler.disable) as child:
        try:
            return child.submit(stage, *arguments).result()
        except BrokenProcessPool:
            raise ToolchainError(
                "MLIR gave up on this module",
                fix="if its text was edited, make its types agree; if it links a file, check that.",
            ) from None
