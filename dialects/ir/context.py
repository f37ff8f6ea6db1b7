"""MLIR contexts that know this project's dialects, and modules as text."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType

from mlir import ir

# The bindings import a dialect's module when they first wrap one of its ops: not in a compile.
from mlir.dialects import arith, builtin, func, gpu, irdl, llvm, nvvm, scf, vector  # noqa: F401
from mlir.passmanager import PassManager

from cute.dialects.ir.definitions import OPS, SWIZZLE, irdl_text
from cute.dialects.ir.stage import collector_paused
from cute.errors import SourceLine, ToolchainError

# Without these stubs they would retry a failed import for each of our ops, at 20 times the cost.
for _name in ("mlir.dialects.cute", "mlir.dialects.isa", "mlir.dialects.tile"):
    sys.modules.setdefault(_name, ModuleType(_name))

_UPSTREAM = ["arith", "func", "gpu", "llvm", "math", "nvvm", "scf", "ub", "vector"]


_MAX_USES = 8
"""A context never frees a type, an attribute or a location, so it is dropped after a few uses."""
_idle: list[tuple[ir.Context, int]] = []
"""Contexts that nothing is using, each with its count of uses. Making one takes 5 ms."""
_ops_with_tiles: dict[ir.Context, int] = {}
"""How many ops were defined when a context loaded the `tile` dialect, which cannot gain one."""


def _take_idle_context() -> tuple[ir.Context, int] | None:
    with suppress(IndexError):
        while _ops_with_tiles.get((found := _idle.pop())[0], len(OPS)) != len(OPS):
            del _ops_with_tiles[found[0]]
        return found
    return None


def _make_context() -> ir.Context:
    context = ir.Context(load_on_create_dialects=[])
    context.enable_multithreading(False)
    for name in _UPSTREAM:  # This loads it without importing its Python module.
        context.get_dialect_descriptor(name)
    with context, ir.Location.unknown():
        _load("cute", "isa")
    return context


@contextmanager
def new_context() -> Iterator[None]:
    """Enter an MLIR context of this thread's own. It has no threads, for the sake of a fork."""
    context, uses = _take_idle_context() or (_make_context(), 0)
    is_kept = False
    try:
        with collector_paused(), context, ir.Location.unknown():
            yield
        is_kept = uses + 1 < _MAX_USES
    finally:
        if is_kept:
            _idle.append((context, uses + 1))
        else:
            _ops_with_tiles.pop(context, None)


def _load(*dialects: str) -> None:
    irdl.load_dialects(ir.Module.parse("".join(irdl_text(each, len(OPS)) for each in dialects)))


def load_tile_dialect() -> None:
    """It is loaded on first use, so that a program without tiles does not wait for it."""
    if (context := ir.Context.current) not in _ops_with_tiles:
        import_module("cute.tile.ops")
        _load("tile")
        _ops_with_tiles[context] = len(OPS)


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
    with diagnosing("this is not a valid module", "pass the text of `compiled.mlir`."):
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
