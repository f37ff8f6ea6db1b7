"""Selecting the binary for some described arrays, allocating its workspace, and calling it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import cute
from cute.kernels import variants
from cute.kernels.array_specs import Argument, ArraySpec, direct_operand
from cute.kernels.arrays import Result
from cute.kernels.matmul import heuristics
from cute.kernels.matmul.config import Config, Tiling
from cute.kernels.variants import Access, Machine, library_cache
from cute.runtime.dlpack import Array

MAX_EXTENT = 2**31 - 1024
"""A cluster's tiles may reach past the end, and their coordinates have 32 bits."""


def broadcast(array: Array | None) -> Argument | None:
    """An operand of the epilogue. Where it has one row or one column, that is compiled in."""
    if array is None:
        return None
    spec, rank = direct_operand(array, widest=0).spec, len(array.shape)
    pairs = enumerate(zip(spec.shape, array.shape, strict=True))
    shape = (1 if extent == 1 and mode >= rank - 2 else x for mode, (x, extent) in pairs)
    return Argument(spec._replace(shape=tuple(shape)))


def is_column_major(out: Argument) -> bool:
    return out.spec.access.leading == len(out.spec.shape) - 2


@library_cache
def compile_gemm(
    function: Any,
    arch: str,
    specs: tuple[ArraySpec | None, ...],
    config: Config,
    constants: tuple[Hashable, ...],
) -> cute.CompiledFunction:
    is_ours = all(getattr(each, "is_built_in", True) for each in constants)
    fakes = (spec and spec.fake() for spec in specs)
    variant = (specs, config, constants) if is_ours else None
    rows = [cute.Int32(0)] * config.takes_rows
    return variants.compile_for(arch, variant, function, *fakes, config, *constants, *rows)


def specs_for(arguments: Sequence[Argument | None], tiling: Tiling) -> tuple[ArraySpec | None, ...]:
    partials = ArraySpec(cute.Float32, (-1, -1, *tiling.config.tile[:2]), Access(3, 4))
    return *(each and each.spec for each in arguments), tiling.split and partials


class Launch:
    """Calls ``function(*arrays, partials, config, *constants)``. Arrays may be None.

    If the `config` takes rows, their count is one more argument.

    It is called as an operator's plan is: the last array comes last, after any options.
    """

    def __init__(
        self,
        function: Any,
        problem: heuristics.Problem,
        machine: Machine,
        arguments: Sequence[Argument | None],
        *constants: Hashable,
        tiling: Tiling | None = None,
    ) -> None:
        config, split, rows = tiling = tiling or heuristics.choose(problem, machine)
        self.config, self._rows = config, [rows] * config.takes_rows
        self._partials = split and Result(
            cute.Float32, (split.parts, split.tiles, *config.tile[:2])
        )
        specs = specs_for(arguments, tiling)
        self._compiled = compile_gemm(function, machine.arch, specs, config, constants)
        self._arrays = itemgetter(*(at for at, each in enumerate(arguments[:-1]) if each), -1)
        given = enumerate(filter(None, arguments))
        self._realigned = [(at, each.realign) for at, each in given if each.realign]
        self._runners: dict[Hashable, Callable[..., Any]] = {}

    def on_tensors(self, given: Sequence[Any]) -> Callable[..., Any] | None:
        if self._realigned or self._partials:
            return None
        run, rows = self._compiled.runner_for([*self._arrays(given), *self._rows]), self._rows
        return (lambda *tensors: run(*tensors, *rows)) if rows else run

    def __call__(self, *given: Any) -> None:
        # Whatever is allocated here is freed in the order of the stream that the kernels run on.
        passed = [*self._arrays(given)]
        for at, realign in self._realigned:
            passed[at] = realign(passed[at])
        if self._partials:
            passed.append(self._partials.scratch(given[0]))
        passed += self._rows
        if not (run := self._runners.get(classes := tuple(map(type, passed)))):
            run = self._runners[classes] = self._compiled.runner_for(passed)
        run(*passed)
