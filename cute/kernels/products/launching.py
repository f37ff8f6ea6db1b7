"""From described arrays to a call: the binary that suits them, and the memory that it needs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import cute
from cute.kernels import variants
from cute.kernels.arrays import Result
from cute.kernels.forms import Argument, Form, direct
from cute.kernels.products import choice
from cute.kernels.products.config import Config
from cute.kernels.variants import Access, Machine, remembered
from cute.runtime import outputs
from cute.runtime.dlpack import Array

MAX_EXTENT = 2**31 - 1024
"""A cluster's tiles may reach past the end, and their coordinates have 32 bits."""


def broadcast(array: Array | None) -> Argument | None:
    """An operand of the epilogue. Where it has one row or one column, that is compiled in."""
    if array is None:
        return None
    form, rank = direct(array, widest=0).form, len(array.shape)
    pairs = enumerate(zip(form.shape, array.shape, strict=True))
    shape = (1 if extent == 1 and mode >= rank - 2 else x for mode, (x, extent) in pairs)
    return Argument(form._replace(shape=tuple(shape)))


def is_by_columns(out: Argument) -> bool:
    return out.form.access.leading == len(out.form.shape) - 2


@remembered
def compile_product(
    function: Any,
    arch: str,
    forms: tuple[Form | None, ...],
    config: Config,
    constants: tuple[Hashable, ...],
) -> cute.CompiledFunction:
    is_ours = all(getattr(each, "is_built_in", True) for each in constants)
    fakes = (form and form.fake() for form in forms)
    variant = (forms, config, constants) if is_ours else None
    return variants.compile_for(arch, variant, function, *fakes, config, *constants)


class Launch:
    """Calls ``function(*arrays, partials, config, *constants)``. Arrays may be None.

    It is called as an operator's plan is: the last array comes last, after any options.
    """

    def __init__(
        self,
        function: Any,
        problem: choice.Problem,
        machine: Machine,
        arguments: Sequence[Argument | None],
        *constants: Hashable,
    ) -> None:
        config, split = choice.choose(problem, machine)
        self.config = config
        forms = [each and each.form for each in arguments]
        self._partials, (m, n, _) = None, config.tile
        if split:
            self._partials = Result(cute.Float32, (split.parts, split.tiles, m, n))
        forms.append(split and Form(cute.Float32, (-1, -1, m, n), Access(3, 4)))
        self._compiled = compile_product(function, machine.arch, tuple(forms), config, constants)
        self._arrays = itemgetter(*(at for at, each in enumerate(arguments[:-1]) if each), -1)
        given = enumerate(filter(None, arguments))
        self._realigned = [(at, each.realign) for at, each in given if each.realign]
        self._runners: dict[Hashable, Callable[..., Any]] = {}

    def on_tensors(self, given: Sequence[Any]) -> Callable[..., Any] | None:
        is_direct = not (self._realigned or self._partials)
        return self._compiled.runner_for(self._arrays(given)) if is_direct else None

    def __call__(self, *given: Any) -> None:
        # Whatever is allocated here is freed in the order of the stream that the kernels run on.
        passed = [*self._arrays(given)]
        for at, realign in self._realigned:
            passed[at] = realign(passed[at])
        if self._partials:
            passed.append(outputs.writable(self._partials.allocate(given[0])))
        if not (run := self._runners.get(classes := tuple(map(type, passed)))):
            run = self._runners[classes] = self._compiled.runner_for(passed)
        run(*passed)
