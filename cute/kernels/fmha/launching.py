"""Selecting the binary for some described arrays, and calling it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import cute
from cute.kernels.array_specs import Argument, ArraySpec, direct_operand
from cute.kernels.arrays import Result
from cute.kernels.call_cache import Growth, allocator, picker
from cute.kernels.variants import Access, Machine, compile_for, library_cache
from cute.runtime.dlpack import Array

Axes = tuple[int | None, ...]
"""For each mode of a view, the array's mode, or None for a new mode of extent 1."""


def elementwise_operand(array: Array) -> Argument:
    return Argument(ArraySpec.of(array, Access(None, 1)))


def viewed(shape: Sequence[Any], strides: Sequence[Any], axes: Axes) -> tuple[Any, Any]:
    """The shape and the strides of a view."""
    modes = [(1, 0) if at is None else (shape[at], strides[at]) for at in axes]
    return tuple(x for x, _ in modes), tuple(x for _, x in modes)


@dataclass(frozen=True)
class Passed:
    """Stands for the array at `position` among an operator's arguments, or for a view of it."""

    position: int
    argument: Argument
    axes: Axes | None = None


@dataclass(frozen=True)
class _Slot:
    number: int
    axes: Axes | None = None

    def filled(self, values: Sequence[Any]) -> Any:
        x = values[self.number]
        if self.axes is None:
            return x
        shape, strides = viewed(x.shape, x.stride, self.axes)
        return cute.make_tensor(x.iterator, cute.make_layout(shape, stride=strides))


def _map_leaves(replace: Callable[[Any], Any], x: Any) -> Any:
    if not isinstance(x, tuple) or isinstance(x, Result):
        return replace(x)
    return getattr(x, "_make", tuple)(_map_leaves(replace, each) for each in x)


@cute.jit
def call(function: cute.Constexpr[Any], template: cute.Constexpr[Any], given: Any) -> None:
    function(*_map_leaves(lambda x: x.filled(given) if isinstance(x, _Slot) else x, template))


@library_cache
def _compiled(
    function: Any, arch: str, template: tuple[Any, ...], kinds: tuple[Any, ...], _: str
) -> cute.CompiledFunction:
    """The last argument is the template as text, in which 1, 1.0 and True differ."""
    given = tuple(x.fake() if isinstance(x, ArraySpec) else x(0) for x in kinds)
    variant = function.__module__, function.__name__, template, kinds
    return compile_for(arch, variant, call, function, template, given)


class Call:
    """Calls the host function ``function(*arguments)``, given an operator's arguments.

    In `arguments`, at any depth of tuples, a `Passed` stands for one of those, a `Result` for a
    scratch array, and a `cute.Numeric` for a run-time number. All else is compiled in.
    """

    def __init__(self, function: Any, machine: Machine, *arguments: Any) -> None:
        found: list[Any] = []
        _map_leaves(found.append, arguments)
        passed = {x.position: x.argument for x in found if isinstance(x, Passed)}
        self._scratch = [x for x in found if isinstance(x, Result)]
        numbers = [x for x in found if isinstance(x, cute.Numeric)]
        scratch_slots = iter(range(len(passed), len(passed) + len(self._scratch)))
        number_slots = iter(range(len(passed) + len(self._scratch), len(found)))

        def slot(x: Any) -> Any:
            if isinstance(x, Passed):
                return _Slot(list(passed).index(x.position), x.axes)
            if isinstance(x, Result | cute.Numeric):
                return _Slot(next(scratch_slots if isinstance(x, Result) else number_slots))
            return x

        arrays = [*passed.values(), *(direct_operand(x.described((0, 0))) for x in self._scratch)]
        kinds = (*(x.spec for x in arrays), *map(type, numbers))
        template = _map_leaves(slot, arguments)
        self.compiled = _compiled(function, machine.arch, template, kinds, repr(template))
        self.growth: Growth | None = None
        self._positions, self._numbers = list(passed), [x.value for x in numbers]
        self._realignments = {at: x.realign for at, x in passed.items() if x.realign}
        self._runners: dict[Hashable, Callable[..., Any]] = {}

    @property
    def copies_operands(self) -> bool:
        return bool(self._realignments)

    def _arrays(self, given: Sequence[Any]) -> list[Any]:
        copies = {at: realign(given[at]) for at, realign in self._realignments.items()}
        arrays = [copies.get(at, given[at]) for at in self._positions]
        return arrays + [each.scratch(given[0]) for each in self._scratch]

    def __call__(self, *given: Any) -> None:
        arrays = self._arrays(given)
        if not (run := self._runners.get(classes := tuple(map(type, arrays)))):
            run = self._runners[classes] = self.compiled.runner_for(arrays)
        run(*arrays, *self._numbers)

    def on_tensors(self, given: Sequence[Any]) -> Callable[..., Any] | None:
        """The same call as a function of only the torch tensors among the arguments."""
        if self._realignments:
            return None
        arrays, numbers = self._arrays(given), self._numbers
        positions = [at for at, x in enumerate(given) if hasattr(x, "__dlpack__")]
        pick = picker([positions.index(at) for at in self._positions])
        scratch = [allocator(x, given[0]) for x in arrays[len(self._positions) :]]
        run = self.compiled.runner_for(arrays)

        def launch(*tensors: Any) -> None:
            run(*pick(tensors), *[allocate(tensors[0]) for allocate in scratch], *numbers)

        return launch
