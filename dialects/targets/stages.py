"""The stages of compiling a module's text that do not depend on the back end."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NoReturn, TypeVar, TypeVarTuple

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


def _answer(pipe: BinaryIO, stage: Callable[[], object]) -> NoReturn:
    """In the child: send the result or the exception, and exit without any cleanup."""
    outcome: tuple[object, Exception | None]
    try:
        faulthandler.disable()
        try:
            outcome = stage(), None
        except Exception as error:
            outcome = None, error
        pipe.write(pickle.dumps(outcome))
        pipe.flush()
    finally:
        os._exit(0)


def run_in_subprocess(stage: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Run a stage in a child process, as MLIR and LLVM abort on some of what users give them.

    It forks by itself, because `multiprocessing` lets no worker of a pool have children.
    """
    reading, writing = os.pipe()
    with open(reading, "rb") as ours, open(writing, "wb") as theirs:
        if not (child := os.fork()):
            ours.close()  # Else, if the parent is killed, the child waits forever to write.
            _answer(theirs, lambda: stage(*arguments))
        theirs.close()
        try:
            result: _Result
            result, error = pickle.load(ours)
        except (EOFError, pickle.UnpicklingError):
            raise ToolchainError(
                "MLIR or LLVM gave up on this module",
                fix="if its text was edited, make its types agree; if it links a file, check that.",
            ) from None
        finally:
            with suppress(ChildProcessError, ProcessLookupError):  # SIGCHLD may be ignored.
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if error:
        raise error
    return result
