"""Copies of the arrays that candidates write, so that they never touch the caller's."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cute.autotune.devices import Cpu
from cute.errors import ArgumentError
from cute.frontend.parameters import Passed
from cute.runtime import dlpack
from cute.runtime.arguments import TensorArgument

_GUARD_BYTES = 1 << 16
"""Padding around each copy, to catch stray writes. Addresses are also kept modulo this."""
_GUARD = 0xA5


class StridedArray(NamedTuple):
    """An array as NumPy would describe it. Packed pairs are bytes, and `strides` count bytes."""

    view: Any
    dtype: Any
    strides: tuple[int, ...]
    low: int
    high: int

    def within(self, contents: Any, start: int) -> Any:
        """Its elements among `contents`, which are the bytes from the address `start` on."""
        shape = tuple(self.view.shape)
        if self.low == self.high:
            return np.empty(shape, self.dtype)
        offset = dlpack.address_of(self.view) - start
        return np.ndarray(shape, self.dtype, contents, offset, self.strides)

    def read(self, device: Cpu) -> Any:
        return self.within(device.read(self.low, self.high - self.low), self.low)

    def write(self, device: Cpu, values: Any) -> None:
        contents = device.read(self.low, self.high - self.low)
        self.within(contents, self.low)[...] = values
        device.write(self.low, contents)


def as_strided_array(array: Any, name: str) -> StridedArray:
    array = array.detach() if dlpack.framework_of(array) == "torch" else array
    element, view = dlpack.describe(array, name).dtype, dlpack.view_of(array, name)
    dtype = dlpack.numpy_dtype(element) if element.memory_bits >= 8 else np.dtype(np.uint8)
    strides = tuple(stride * dtype.itemsize for stride in view.strides)
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, view.shape, strict=True)]
    low = dlpack.address_of(view) + sum(min(each, 0) for each in reaches)
    size = 0 if 0 in view.shape else sum(map(abs, reaches)) + dtype.itemsize
    return StridedArray(view, dtype, strides, low, low + size)


def _overlapping(arrays: Mapping[int, StridedArray]) -> Iterator[dict[int, StridedArray]]:
    group: dict[int, StridedArray] = {}
    for position, array in sorted(arrays.items(), key=lambda item: item[1].low):
        if group and array.low >= max(each.high for each in group.values()):
            yield group
            group = {}
        group[position] = array
    yield group


class _Region:
    """A copy of the memory under some arrays, which overlap in it as they do in the caller's."""

    def __init__(self, device: Cpu, arrays: dict[int, StridedArray]) -> None:
        low, high = min(x.low for x in arrays.values()), max(x.high for x in arrays.values())
        self.arrays, self.start = arrays, low - _GUARD_BYTES
        self.initial = np.pad(device.read(low, high - low), _GUARD_BYTES, constant_values=_GUARD)
        block = device.allocate(self.initial.size + _GUARD_BYTES)
        self.address = block + (self.start - block) % _GUARD_BYTES
        self.spare = device.allocate(self.initial.size)
        device.write(self.spare, self.initial)

    def views(self, contents: Any, wanted: Collection[int]) -> dict[int, Any]:
        return {p: x.within(contents, self.start) for p, x in self.arrays.items() if p in wanted}


class Scratch:
    """Scratch copies for one call. Arrays are identified by their position in `arguments`."""

    def __init__(self, device: Cpu, passed: Sequence[Passed], written: Collection[int]) -> None:
        self.device, self.names, self.written = device, [each.name for each in passed], written
        self.arguments = [each.example for each in passed]
        arrays = {
            position: as_strided_array(each.example.array, f"argument `{each.name}`")
            for position, each in enumerate(passed)
            if isinstance(each.example, TensorArgument)
        }
        for position in set(written) - arrays.keys():
            raise ArgumentError(
                f"argument `{self.names[position]}` is a raw pointer that may be written, so "
                "tuning can neither check nor protect what it points to",
                fix="pass the array, and take its `.iterator` inside the function.",
            )
        groups = [group for group in _overlapping(arrays) if not group.keys().isdisjoint(written)]
        self._regions = [_Region(device, group) for group in groups]
        self.aliased = {position for group in groups if len(group) > 1 for position in group}
        self.initial = {
            position: view
            for region in self._regions
            for position, view in region.views(region.initial, written).items()
        }
        shifts = {p: each.address - each.start for each in self._regions for p in each.arrays}
        for position, array in arrays.items():
            self.arguments[position] = dlpack.moved(array.view, shifts.get(position, 0))

    def reset(self, changes: Mapping[int, Any] | None = None) -> None:
        """Restore the caller's values, except in the arrays that `changes` gives other values."""
        for region in self._regions:
            if not changes or changes.keys().isdisjoint(region.arrays):
                self.device.copy(region.address, region.spare, region.initial.size)
                continue
            contents = region.initial.copy()
            for position, view in region.views(contents, changes).items():
                view[...] = changes[position]
            self.device.write(region.address, contents)

    def results(self) -> tuple[dict[int, Any], str | None]:
        """The written arrays, and the name of one that was written out of bounds, if any."""
        results, overrun = dict[int, Any](), None
        for region in self._regions:
            contents = self.device.read(region.address, region.initial.size)
            views = region.views(contents, self.written)
            results |= {position: view.copy() for position, view in views.items()}
            for position, view in views.items():
                view[...] = self.initial[position]
            if not np.array_equal(contents, region.initial):
                overrun = self.names[min(views)]
        return results, overrun
