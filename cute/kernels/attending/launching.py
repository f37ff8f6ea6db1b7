"""From described arrays to a call of the binary that suits them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cute
from cute.kernels.arrays import Result
from cute.kernels.forms import Argument, Form, direct
from cute.kernels.variants import Access, Machine, compile_for, remembered
from cute.runtime.dlpack import Array

_NUMBERS = {int: cute.Int32, float: cute.Float32}


def by_element(array: Array | None) -> Argument | None:
    return array and Argument(Form.of(array, Access(None, 1)))


@remembered
def _compiled(
    function: Any,
    arch: str,
    forms: tuple[Form | None, ...],
    kinds: tuple[type[cute.Numeric], ...],
    constants: tuple[Hashable, ...],
) -> cute.CompiledFunction:
    given = (*(form and form.fake() for form in forms), *(kind(0) for kind in kinds), *constants)
    return compile_for(arch, (forms, kinds, constants), function, *given)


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
        own = (direct(each.described((0, 0))) for each in scratch)
        forms = tuple(each and each.form for each in (*arguments.values(), *own))
        kinds = tuple(_NUMBERS[type(each)] for each in numbers)
        self.compiled = _compiled(function, machine.arch, forms, kinds, tuple(constants))
        self._arrays = [(at, each.realign) for at, each in arguments.items() if each]
        self._scratch, self._numbers = scratch, numbers
        self._runners: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *given: Any) -> None:
        passed = [realign(given[at]) if realign else given[at] for at, realign in self._arrays]
        passed += [each.scratch(given[0]) for each in self._scratch]
        if not (run := self._runners.get(classes := tuple(map(type, passed)))):
            run = self._runners[classes] = self.compiled.runner_for(passed)
        run(*passed, *self._numbers)
