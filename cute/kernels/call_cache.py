"""A cache of calls with torch tensors, so that a call like an earlier one skips the checks.

Reading each tensor's attributes from Python would cost as much as the launch. PyTorch's own guard
compares classes, types, devices, shapes, strides and dispatch keys at once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from math import gcd
from operator import call, itemgetter
from typing import Any, NamedTuple

from cute.executor import is_checking
from cute.kernels.arrays import VECTOR_BYTES
from cute.runtime.optional_torch import torch

CachedCall = Callable[[Sequence[Any], Sequence[Any]], Any]
"""It takes a call's arguments, and the tensors among those."""

_MAX_CALLS, _MAX_ENTRIES_PER_SHAPE = 1024, 32
ANY_ROWS = range(2, 1 << 30)
"""The row counts that one plan may serve. With fewer, it would not have looked at their stride."""


class Growth(NamedTuple):
    """A plan also holds when two arrays, such as a KV cache, get another extent along `mode`.

    They must have the same one, of at most `longest`, and their rows must stay aligned.
    """

    positions: tuple[int, int]
    mode: int
    longest: int


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `itemgetter`, but it always gives a sequence."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def allocator(new: Any, like: Any, takes_any_rows: bool = False) -> Callable[[Any], Any]:
    """A function that allocates another tensor like `new`, given the first tensor of a call."""
    shape, strides, dtype = tuple(new.shape), new.stride(), new.dtype
    options = {} if dtype == like.dtype else {"dtype": dtype}  # PyTorch is slow to parse a keyword.
    # This is how `torch.compile` allocates. It takes half as long, but no mode would see it.
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{new.device.type}", None)
    count_modes, index = torch._C._len_torch_function_stack, new.device.index
    current = torch._C._cuda_getDevice if new.is_cuda else lambda: None

    def allocate(first: Any) -> Any:
        extents = (first.shape[0], shape[1]) if takes_any_rows else shape
        if direct and not count_modes() and current() == index:
            return direct(extents, strides, dtype)
        return first.new_empty_strided(extents, strides, **options)

    return allocate


def _state_reader(on_cpu: bool, is_written: bool) -> Callable[[Any], Hashable]:
    """A function that reads what a call depends on and the guard does not check.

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


class _Entry:
    """Calls that pass the same guard. `calls` has the cached function for each `state`.

    The arguments at `rows` may have any number of rows, if they all have the same.
    """

    def __init__(
        self,
        arguments: Sequence[Any],
        given: list[int],
        is_written: bool,
        rows: Sequence[int],
        growth: Growth | None,
    ) -> None:
        self.pick, self.rows = picker(given), [i for i, at in enumerate(given) if at in rows]
        self.others = picker([at for at in range(len(arguments)) if at not in given])
        self.values, self.growth = self.others(arguments), growth
        modes = dict.fromkeys(rows, 0) | (
            dict.fromkeys(growth.positions, growth.mode) if growth else {}
        )
        self.guard = _guard(self.pick(arguments), list(map(modes.get, given)))
        if growth:
            self.guard = _with_growth(self.guard, growth, *map(given.index, growth.positions))
        self.state = _state_reader(arguments[given[0]].is_cpu, is_written)
        self.calls: dict[Hashable, CachedCall] = {}


def _guard(tensors: Sequence[Any], modes: Sequence[int | None]) -> Any:
    """For a tensor that has one of `modes`, that extent and the strides before it are not checked.

    PyTorch's guard refuses a tensor that is passed twice, so each then gets its own.
    """
    pairs = list(zip(tensors, modes, strict=True))
    if len(set(map(id, tensors))) < len(tensors):
        guards = [_guard([each], [mode]) for each, mode in pairs]
        return lambda *given: all(map(call, guards, given))
    sizes = [[None if at == mode else n for at, n in enumerate(x.shape)] for x, mode in pairs]
    strides = [[None] * (mode or 0) + [*x.stride()[mode:]] for x, mode in pairs]
    guard = torch._C._dynamo.guards.TensorGuards
    return guard(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _with_growth(guard: Any, growth: Growth, first: int, second: int) -> Any:
    _, mode, longest = growth

    def check(*tensors: Any) -> bool:
        if not guard(*tensors):
            return False
        a, b = tensors[first], tensors[second]
        is_aligned = gcd(*a.stride()[:-1], *b.stride()[:-1]) * a.itemsize % VECTOR_BYTES == 0
        return bool(is_aligned and a.shape[mode] == b.shape[mode] <= longest)

    return check


class CallCache:
    """`arrays` are the positions of the array arguments. The first of them is a torch tensor."""

    def __init__(self, arrays: list[int], *, is_written: bool) -> None:
        self._arrays, self._first, self._is_written = arrays, arrays[0], is_written
        self.clear()

    def clear(self) -> None:
        self._entries: dict[Hashable, list[_Entry]] = {}
        self._any_rows: dict[Hashable, list[_Entry]] = {}
        self._count = 0

    def find(self, arguments: Sequence[Any]) -> tuple[CachedCall | None, Any, Any]:
        """The cached call, the tensors among the arguments, and the entry whose guard they pass."""
        try:
            shape = arguments[self._first].shape
            entries: Sequence[_Entry] = self._entries.get(shape, ())
            if self._any_rows and shape and type(shape[0]) is int and shape[0] in ANY_ROWS:
                entries = (*entries, *self._any_rows.get(shape[-1], ()))
            for entry in entries:
                tensors = entry.pick(arguments)
                if entry.guard(*tensors) and entry.others(arguments) == entry.values:
                    if len(entry.rows) > 1 and any(len(tensors[i]) != shape[0] for i in entry.rows):
                        continue
                    return entry.calls.get(entry.state(tensors)), tensors, entry
        except (RuntimeError, TypeError, ValueError):
            pass  # A shape is symbolic, or an array was compared with None.
        return None, (), None

    def add(
        self,
        arguments: Sequence[Any],
        cached: CachedCall,
        rows: Sequence[int] = (),
        growth: Growth | None = None,
    ) -> None:
        """With `rows`, the first array is among them, and `cached` serves all of `ANY_ROWS`."""
        if self._count >= _MAX_CALLS:
            self.clear()
        self._count += 1
        entry, shape = self.find(arguments)[2], arguments[self._first].shape
        if not entry or (entry.rows and not rows):
            given = [at for at in self._arrays if arguments[at] is not None]
            entry = _Entry(arguments, given, self._is_written, rows, growth)
            table, key = (self._any_rows, shape[-1]) if rows else (self._entries, shape)
            entries = table.setdefault(key, [])
            # Those with more tensors come first: comparing a tensor with None takes 20 µs.
            entries[:] = sorted(
                [entry, *entries[: _MAX_ENTRIES_PER_SHAPE - 1]], key=lambda x: len(x.values)
            )
        if entry.growth in (None, growth):
            entry.calls[entry.state(entry.pick(arguments))] = cached
