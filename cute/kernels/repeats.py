"""Recognising a call with torch tensors like those of an earlier one, so that it is not checked.

Reading each tensor's attributes from Python would cost as much as the launch. PyTorch's own guard
compares classes, types, devices, shapes, strides and dispatch keys at once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import call, itemgetter
from typing import Any

from cute.executor import is_checking
from cute.kernels.arrays import VECTOR_BYTES

Repeat = Callable[[Sequence[Any], Sequence[Any]], Any]
"""It takes a call's arguments, and the tensors among those."""

_MOST_CALLS, _MOST_ALIKE = 1024, 32


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `itemgetter`, but it always gives a sequence."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _state_reader(torch: Any, on_cpu: bool, is_written: bool) -> Callable[[Any], Hashable]:
    """For all that a call depends on and a guard does not see.

    Whether a written tensor overlaps another depends on all of their addresses. Otherwise only the
    alignments count, and whether a storage was freed: a slice of that still has an address.
    """
    has_grad, address = torch.is_grad_enabled, torch.Tensor.data_ptr
    if is_written:
        return lambda tensors: (has_grad(), on_cpu and is_checking(), *map(address, tensors))
    return lambda tensors: (
        has_grad(),
        on_cpu and is_checking(),
        *[address(x) % VECTOR_BYTES if x.untyped_storage().data_ptr() else -1 for x in tensors],
    )


class _Kind:
    """Calls that differ only in their `state`, by which `repeats` has them."""

    def __init__(
        self, torch: Any, arguments: Sequence[Any], given: list[int], is_written: bool
    ) -> None:
        self.pick = picker(given)
        self.others = picker([at for at in range(len(arguments)) if at not in given])
        self.values = self.others(arguments)
        self.suits = _guard(torch, self.pick(arguments))
        self.state = _state_reader(torch, arguments[given[0]].is_cpu, is_written)
        self.repeats: dict[Hashable, Repeat] = {}


def _guard(torch: Any, tensors: Sequence[Any]) -> Any:
    """PyTorch's refuses a tensor that comes twice, so each then gets its own."""
    if len(set(map(id, tensors))) < len(tensors):
        guards = [_guard(torch, [each]) for each in tensors]
        return lambda *given: all(map(call, guards, given))
    guard = torch._C._dynamo.guards.TensorGuards
    return guard(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class Repeats:
    """`arrays` are the positions of those among the arguments. The first is a tensor."""

    def __init__(self, arrays: list[int], *, is_written: bool) -> None:
        self._arrays, self._first, self._is_written = arrays, arrays[0], is_written
        self.clear()

    def clear(self) -> None:
        self._kinds: dict[Hashable, list[_Kind]] = {}
        self._count = 0

    def find(self, arguments: Sequence[Any]) -> tuple[Repeat | None, Any, Any]:
        """With the tensors among the arguments, and the kind of call, if that is known."""
        try:
            for kind in self._kinds.get(arguments[self._first].shape, ()):
                tensors = kind.pick(arguments)
                if kind.suits(*tensors) and kind.others(arguments) == kind.values:
                    return kind.repeats.get(kind.state(tensors)), tensors, kind
        except (RuntimeError, TypeError, ValueError):
            pass  # A shape is symbolic, or an array was compared with None.
        return None, (), None

    def add(self, torch: Any, arguments: Sequence[Any], repeat: Repeat) -> None:
        if self._count >= _MOST_CALLS:
            self.clear()
        self._count += 1
        if not (kind := self.find(arguments)[2]):
            given = [at for at in self._arrays if arguments[at] is not None]
            kind = _Kind(torch, arguments, given, self._is_written)
            kinds = self._kinds.setdefault(arguments[self._first].shape, [])
            # Those with more tensors come first: comparing a tensor with None takes 20 µs.
            kinds[:] = sorted([kind, *kinds[: _MOST_ALIKE - 1]], key=lambda x: len(x.values))
        kind.repeats[kind.state(kind.pick(arguments))] = repeat
