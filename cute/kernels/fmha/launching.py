"""Selecting the binary for some described arrays, and calling it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cute
from cute.kernels.array_specs import Argument, ArraySpec, direct_operand
from cute.kernels.arrays import Result
from cute.kernels.variants import Access, Machine, compile_for, library_cache
from cute.runtime.dlpack import Array

_NUMBERS = {int: cute.Int32, float: cute.Float32}


def elementwise_operand(array: Array | None) -> Argument | None:
    return array and Argument(ArraySpec.of(array, Access(None, 1)))


@library_cache
def _compiled(
    function: Any,
    arch: str,
    specs: tuple[ArraySpec | None, ...],
    kinds: tuple[type[cute.Numeric], ...],
    constants: tuple[Hashable, ...],
) -> cute.CompiledFunction:
    given = (*(spec and spec.fake() for spec in specs), *(kind(0) for kind in kinds), *constants)
    return compile_for(arch, (specs, kinds, constants), function, *given)


class Call:
    """Calls ``function(*arrays, *scratch, *numbers, *constants)``, given an operator's arguments.

    `arguments` describes the arrays by their positions among those, with None for an absent one.
    """

    def __init__(
        self,
        function: Any,
        machine: Machine,
        arguments: dict[int, Argument | None],
        *,
        scratch: Sequence[Result] = (),
        numbers: Sequence[float] = (),
        constants: Sequence[Hashable] = (),
    ) -> None:
        scratch_specs = (direct_operand(each.described((0, 0))) for each in scratch)
        specs = tuple(each and each.spec for each in (*arguments.values(), *scratch_specs))
        kinds = tuple(_NUMBERS[type(each)] for each in numbers)
        self.compiled = _compiled(function, machine.arch, specs, kinds, tuple(constants))
        self._arrays = [(at, each.realign) for at, each in arguments.items() if each]
        self._scratch, self._numbers = scratch, numbers
        self._runners: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *given: Any) -> None:
        passed = [realign(given[at]) if realign else given[at] for at, realign in self._arrays]
        passed += [each.scratch(given[0]) for each in self._scratch]
        if not (run := self._runners.get(classes := tuple(map(type, passed)))):
            run = self._runners[classes] = self.compiled.runner_for(passed)
        run(*passed, *self._numbers)
