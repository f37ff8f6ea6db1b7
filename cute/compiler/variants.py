"""The variants of a program with tiles, which a plain call chooses by its arguments' alignment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from operator import attrgetter, le, methodcaller
from typing import Any

from cute.compiler.compiled import CompiledFunction
from cute.core.leaves import SymInt
from cute.core.numeric import Integer
from cute.dialects.ir.context import has_tiles
from cute.dialects.ir.definitions import OVERLAP_REFUSAL, STAGES
from cute.frontend.parameters import Passed
from cute.runtime import dlpack
from cute.runtime.arguments import TensorArgument

ALIGNMENT = 16
"""Addresses, strides and rows are tested for a multiple of this many bytes, and integers for a
multiple of this number."""
MAX_VARIANTS = 8
"""Beyond this many for one trace, a call takes the best variant that is already compiled."""
_LONGEST_STRIDE, _LONGEST_EXTENT = 1 << 36, 1 << 31
"""TMA cannot describe larger ones."""

_ADDRESS_OF: dict[str, Callable[[Any], int]] = {
    "torch": methodcaller("data_ptr"),
    "numpy": attrgetter("ctypes.data"),
    "cupy": attrgetter("data.ptr"),
}

_Divisors = tuple[tuple[int, ...], ...]
"""For each native argument, as `cute.tile.alignment.Divisors` describes."""


def _array_of(each: Passed) -> dlpack.Array | None:
    return each.example.description if isinstance(each.example, TensorArgument) else None


def _divisors_of(each: Passed) -> tuple[int, ...]:
    """An array has three cases: unaligned; its rows start aligned; they also end aligned."""
    if isinstance(each.example, Integer):
        return (1 if int(each.example) % ALIGNMENT else ALIGNMENT,)
    if not (array := _array_of(each)):
        return ()
    layout, unit = each.example.layout, ALIGNMENT * 8 // array.dtype.memory_bits
    strides = [x for x, s in zip(array.strides, layout.stride, strict=True) if type(s) is SymInt]
    is_aligned = (
        array.address % ALIGNMENT == 0
        and all(0 < extent < _LONGEST_EXTENT for extent in array.shape)
        and all(0 <= stride < _LONGEST_STRIDE and stride % unit == 0 for stride in strides)
    )
    extents = [
        unit if is_aligned and type(stride) is int and stride == 1 and extent % unit == 0 else 1
        for extent, pattern, stride in zip(array.shape, layout.shape, layout.stride, strict=True)
        if type(pattern) is SymInt
    ]
    return ALIGNMENT if is_aligned else 1, *extents, *[unit if is_aligned else 1] * len(strides)


def _implies(given: _Divisors, needed: _Divisors) -> bool:
    return all(all(map(le, a, b)) for a, b in zip(needed, given, strict=True))


def _byte_span(array: dlpack.Array) -> tuple[int, int]:
    """The offsets of its first byte and of the one after its last, from its address."""
    item = max(array.dtype.memory_bits // 8, 1)
    reaches = [(e - 1) * s * item for e, s in zip(array.shape, array.strides, strict=True)]
    return sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + item


class Variant:
    """The code for one call: `generic`, or the same trace specialized for the call's alignment.

    CPU loops make no use of alignment, so only a GPU and the executor get specialized code.
    """

    def __init__(self, generic: CompiledFunction, passed: Sequence[Passed]) -> None:
        self._generic, self._passed, program = generic, passed, generic._program
        self._arrays = {at: x for at, each in enumerate(passed) if (x := _array_of(each))}
        device_type = next((x.device[0] for x in self._arrays.values()), None)
        self.depends_on_checker = device_type == dlpack.CPU and program.has_pure_kernels
        self.depends_on_alignment = (
            device_type is not None
            and has_tiles(program.trace.mlir)
            and not program.runner_for(device_type).as_loops
        )
        self.compiled = self.specialized() if self.depends_on_alignment else generic
        if self._is_specialized_pipeline and self._has_overlap() and self._refuses_overlap():
            self.compiled = generic

    def specialized(self) -> CompiledFunction:
        from cute.tile.alignment import specialize  # It imports NumPy.

        generic, divisors = self._generic, tuple(map(_divisors_of, self._passed))
        program, known = generic._program, generic.variants
        if divisors not in known:
            by_text = {each._program.specialized: each for each in known.values() if each}
            if len(by_text) >= MAX_VARIANTS:
                usable = (each for each in known if _implies(divisors, each))
                divisors = max(usable, key=lambda x: sum(map(sum, x)), default=())
            elif text := specialize(program.trace.mlir, program.target, divisors):
                known[divisors] = by_text.get(text) or generic.specialized_as(text)
            else:
                known[divisors] = None
        found = known.get(divisors) or generic
        return found if found._program.trace is program.trace else found.with_trace(program.trace)

    @property
    def _is_specialized_pipeline(self) -> bool:
        return STAGES in (self.compiled._program.specialized or "")

    def _refuses_overlap(self) -> bool:
        """A producer warp runs further ahead than the generic code's loads, so it checks more."""
        return OVERLAP_REFUSAL in self.compiled.mlir

    def _overlapping_distances(self) -> list[tuple[int, int, int, int]]:
        """A written array and another, with the bounds between which the first's address minus the
        second's means that they overlap."""
        spans = {at: _byte_span(array) for at, array in self._arrays.items()}
        written = spans.keys() & self._generic._program.written
        return [
            (a, b, spans[b][0] - spans[a][1], spans[b][1] - spans[a][0])
            for a, b in product(written, spans)
            if a != b
        ]

    def _has_overlap(self) -> bool:
        return any(
            low < self._arrays[a].address - self._arrays[b].address < high
            for a, b, low, high in self._overlapping_distances()
        )

    def runner_for(self, arguments: Sequence[Any]) -> Callable[..., Any]:
        """The function for later calls with the same layouts and alignment, at any addresses."""
        run, run_generic = self.compiled.runner_for(arguments), self._generic.run
        if not (self._is_specialized_pipeline and self._refuses_overlap()):
            return run
        address_of = {at: _ADDRESS_OF[dlpack.framework_of(arguments[at])] for at in self._arrays}
        distances = self._overlapping_distances()

        def run_unless_overlapping(*given: Any) -> Any:
            for a, b, low, high in distances:
                if low < address_of[a](given[a]) - address_of[b](given[b]) < high:
                    return run_generic(*given)
            return run(*given)

        return run_unless_overlapping
