"""MLIR contexts that know this project's dialects, and modules as text."""

from __future__ import annotations

import gc
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from mlir import ir

# The bindings import a dialect's module when they first wrap one of its ops: not in a compile.
from mlir.dialects import arith, builtin, func, gpu, irdl, llvm, nvvm, scf, vector  # noqa: F401
from mlir.passmanager import PassManager

from cute.dialects.ir.definitions import OPS, SWIZZLE, irdl_text
from cute.errors import SourceLine, ToolchainError

# Without these stubs they would retry a failed import for each of our ops, at 20 times the cost.
for _name in ("mlir.dialects.cute", "mlir.dialects.isa", "mlir.dialects.tile"):
    sys.modules.setdefault(_name, ModuleType(_name))

_UPSTREAM = ["arith", "func", "gpu", "llvm", "math", "nvvm", "scf", "ub", "vector"]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A compile's many short-lived objects would set off full collections, of 0.1 s with torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_MAX_USES = 8
"""A context never frees a type, an attribute or a location, so it is dropped after a few uses."""
_idle: defaultdict[int, list[tuple[ir.Context, int]]] = defaultdict(list)
"""Contexts that nothing is using, each with its count of uses. Making one takes 3 ms.

They are listed by how many ops were defined, because a loaded dialect cannot gain one.
"""


@contextmanager
def new_context() -> Iterator[None]:
    """Enter an MLIR context of this thread's own. It has no threads, for the sake of a fork."""
    idle = _idle[len(OPS)]
    try:
        context, uses = idle.pop()
    except IndexError:
        context, uses = ir.Context(load_on_create_dialects=[]), 0
        context.enable_multithreading(False)
        for name in _UPSTREAM:  # This loads it without importing its Python module.
            context.get_dialect_descriptor(name)
    with _collector_paused(), context, ir.Location.unknown():
        if not uses:
            _load("cute", "isa")
        yield
    if uses + 1 < _MAX_USES:
        idle.append((context, uses + 1))


def _load(*dialects: str) -> None:
    irdl.load_dialects(ir.Module.parse("".join(irdl_text(each, len(OPS)) for each in dialects)))


def load_tile_dialect() -> None:
    """It is loaded on first use, so that a program without tiles does not wait for it."""
    if not ir.Context.current.is_registered_operation("tile.load"):
        import_module("cute.tile.ops")
        _load("tile")


@contextmanager
def diagnosing(what: str, fix: str) -> Iterator[None]:
    """Turn MLIR's diagnostics into a `ToolchainError` at the line that they name."""
    try:
        yield
    except ir.MLIRError as error:
        first = error.error_diagnostics[0] if error.error_diagnostics else None
        detail, where = (first.message, line_of(first.location)) if first else (error, None)
        raise ToolchainError(f"{what}: {detail!s:.2000}", fix=fix, where=where) from None


def line_of(location: ir.Location) -> SourceLine | None:
    if not location.is_a_file():
        return None
    start, end = location.start_col - 1, location.end_col - 1
    return SourceLine(location.filename, location.start_line, start, end if end > start else None)


def location_of(line: SourceLine) -> ir.Location:
    end = line.column if line.end_column is None else line.end_column
    file = line.file.encode(errors="replace").decode()
    return ir.Location.file(file, line.line, line.column + 1, line.line, end + 1)


def has_tiles(text: str) -> bool:
    return "!tile." in text or f"{SWIZZLE} = " in text


def count_kernels(text: str, attribute: str = "") -> int:
    """Count the kernels in a printed module that have `attribute`. Strings hold no line break."""
    return len(re.findall(rf"^ *gpu\.func .*{re.escape(attribute)}", text, re.MULTILINE))


def parse_module(text: str) -> ir.Module:
    if has_tiles(text):
        load_tile_dialect()
    with diagnosing("this is no valid module", "pass the text of `compiled.mlir`."):
        return ir.Module.parse(text)


def print_module(module: ir.Module) -> str:
    """The whole program, with the source line of each op."""
    with diagnosing("the compiler built an invalid module", "please report this as a bug."):
        module.operation.verify()
    return str(module.operation.get_asm(enable_debug_info=True, assume_verified=True))


SCF_TO_BRANCHES = "convert-scf-to-cf{allow-pattern-rollback=0}"
"""To be able to roll back, MLIR would record every op that each split of a block moves."""


def run_passes(module: ir.Module, *passes: str, is_verified: bool = False) -> None:
    with diagnosing("MLIR could not lower the module", "please report this as a bug."):
        if not is_verified:
            module.operation.verify()
        manager = PassManager.parse(f"builtin.module({','.join(passes)})")
        manager.enable_verifier(False)
        manager.run(module.operation)
