"""Viewing arrays of any rank as the matrices that a kernel sees, and selecting its binary."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import cute
from cute.kernels.arrays import VECTOR_BYTES, check_type
from cute.kernels.operators import Launch
from cute.kernels.rows.config import choose_config
from cute.kernels.variants import (
    Access,
    Machine,
    access_of,
    compile_for,
    fake_tensor,
    library_cache,
    machine_of,
)
from cute.runtime import dlpack
from cute.runtime.dlpack import Array

MAX_COLUMNS = 1 << 30
_REGISTER_BYTES = 4
_TIGHT_REGISTERS, _TIGHT_STAGED_REGISTERS = 64, 56
_MIN_PEELED_COLUMNS = 4096
"""With this many, a block has only one row."""
FLOATS = (cute.Float32, cute.Float16, cute.BFloat16, cute.Float64)
INTEGERS = (cute.Int64, cute.Int32, cute.Int16, cute.Int8, cute.Uint8)


class ArraySpec(NamedTuple):
    """The properties of an array that select a binary.

    Its last `kept` modes stay as they are. The others number its rows, and are merged into one mode
    between each two `bounds`. A matrix with one row or one column stands for a vector.
    """

    dtype: type[cute.Numeric]
    bounds: tuple[int, ...]
    kept: int
    access: Access

    def fake(self) -> cute.Tensor:
        extents = [cute.sym_int64() for _ in range(self.bounds[-1])]
        extents += [cute.sym_int() for _ in range(self.kept)]
        if self.access.leading is not None:
            extents[-1] = cute.sym_int(divisibility=self.access.width)
        return fake_tensor(self.dtype, extents, self.access)

    def merged(self, x: cute.Tensor) -> cute.Tensor:
        modes = list(zip(x.shape, x.stride, strict=True))
        rows = [_as_one(modes[start:stop]) for start, stop in pairwise(self.bounds)]
        shape, stride = zip(*rows, *(modes[self.bounds[-1] :] or [(1, 0)]), strict=True)
        return cute.make_tensor(x.iterator, cute.make_layout(shape, stride=stride))


def _as_one(modes: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    extent, stride = modes[0] if modes else (1, 0)
    for inner, step in modes[1:]:
        extent, stride = extent * inner, cute.where(inner == 1, stride, step)
    return extent, stride


def spec_of(array: Array | None, kept: int = 1) -> ArraySpec | None:
    if array is None:
        return None
    count = len(array.shape) - kept
    stepping = [mode for mode in range(count) if array.shape[mode] > 1 and 0 not in array.shape]
    gaps = [
        inner
        for outer, inner in pairwise(stepping)
        if array.strides[outer] != array.strides[inner] * array.shape[inner]
    ]
    access = access_of(array, whole_vectors=True)
    if not kept or access.leading != len(array.shape) - 1:
        access = Access(None, 1)
    return ArraySpec(array.dtype, (0, *gaps, count), kept, access)


Parameter = ArraySpec | type[cute.Numeric] | int | str | None
"""An array, the type of a number, or a compile-time constant."""


@cute.jit
def _launch(
    kernel: cute.Constexpr[Any],
    config: cute.Constexpr[Any],
    parameters: cute.Constexpr[Any],
    *given: Any,
) -> None:
    remaining, arguments = list(given), []
    for each in parameters:
        argument = remaining.pop(0) if _is_passed(each) else each
        arguments.append(each.merged(argument) if isinstance(each, ArraySpec) else argument)
    config.launch(kernel, *arguments)


def _is_passed(parameter: Parameter) -> bool:
    return isinstance(parameter, ArraySpec | type)


@library_cache
def binary(arch: str, kernel: Any, config: Any, *parameters: Parameter) -> cute.CompiledFunction:
    """A function of the arrays and numbers among `parameters`, which calls ``config.launch``."""
    passed: list[Any] = list(filter(_is_passed, parameters))
    examples = [each.fake() if isinstance(each, ArraySpec) else each(0) for each in passed]
    variant = kernel.__module__, kernel.__name__, config, parameters
    return compile_for(arch, variant, _launch, kernel, config, parameters, *examples)


class _Launcher:
    """Calls `compiled` with those of its arguments that are at `positions`."""

    def __init__(
        self, compiled: cute.CompiledFunction, positions: list[int], *, runs_loops: bool
    ) -> None:
        self._compiled, self._positions, self._runs_loops = compiled, positions, runs_loops
        self._pick = itemgetter(*positions)
        self._runners: dict[tuple[type, ...], Callable[..., Any]] = {}

    def _runner_for(self, passed: Sequence[Any]) -> Callable[..., Any]:
        if not (run := self._runners.get(kinds := tuple(map(type, passed)))):
            run = self._runners[kinds] = self._compiled.runner_for(passed, as_now=self._runs_loops)
        return run

    def __call__(self, *arguments: Any) -> None:
        self._runner_for(passed := self._pick(arguments))(*passed)

    def on_tensors(self, given: Sequence[Any]) -> Callable[..., Any]:
        run = self._runner_for(self._pick(given))
        arrays = [at for at, each in enumerate(given) if dlpack.is_array(each)]
        if arrays == self._positions:
            return run
        others = [at for at in self._positions if at not in arrays]
        numbers = tuple(given[at] for at in others)
        arrange = itemgetter(*map([*arrays, *others].index, self._positions))
        return lambda *tensors: run(*arrange(tensors + numbers))


def launcher(machine: Machine, kernel: Any, config: Any, *parameters: Parameter) -> Launch:
    """A function with an argument for each of `parameters`."""
    compiled = binary(machine.arch, kernel, config, *parameters)
    positions = [at for at, each in enumerate(parameters) if _is_passed(each)]
    return _Launcher(compiled, positions, runs_loops=machine.runs_loops)


def has_narrow_vectors(array: Array | None) -> bool:
    """Whether its elements have 16 bits, and load in whole vectors."""
    if array is None or array.dtype.memory_bits != 16:
        return False
    return 2 * access_of(array, whole_vectors=True).width == VECTOR_BYTES


def is_peeled(x: Array, arrays: Sequence[Array]) -> bool:
    """Whether the rows of `x` are long and misaligned, and alike so in all the arrays."""
    if not arrays or x.shape[-1] < _MIN_PEELED_COLUMNS or machine_of(x.device).runs_loops:
        return False
    if access_of(x, whole_vectors=True).width * x.dtype.memory_bits == 8 * VECTOR_BYTES:
        return False
    starts = {(x.dtype, x.address, x.strides) for x in arrays}
    is_matrix = (spec := spec_of(arrays[0])) is not None and len(spec.bounds) == 2
    return len(starts) == 1 and is_matrix and arrays[0].strides[-1] == 1


def row_launcher(
    x: Array,
    kernel: Any,
    *parameters: Parameter,
    keeps: int = 1,
    registers: int = 0,
    may_stage: bool = False,
    may_peel: Sequence[Array] = (),
    may_tighten: bool = False,
) -> Launch | None:
    """The launcher of a kernel over the rows of `x`.

    The kernel holds `keeps` wide floats for each element, or 0 if it only reads. `registers` limits
    a thread that loads vectors of 16-bit elements. With that limit, `may_stage` allows the rows to
    be staged in shared memory. They may be peeled if `may_peel` lists all the kernel's arrays that
    have the shape of `x`. If it `may_tighten`, or is staged, a thread has room for a quarter more
    elements of 16 bits.
    """
    if 0 in x.shape:
        return None
    item, machine = x.dtype.memory_bits // 8, machine_of(x.device)
    width = access_of(x, whole_vectors=True).width
    peels = is_peeled(x, may_peel)
    is_packed = peels or width * item >= _REGISTER_BYTES
    kept_bytes = max(item, _REGISTER_BYTES) * (keeps or 1) if keeps or not is_packed else item
    config = choose_config(machine, x.shape[-1], kept_bytes)._replace(is_peeled=peels)
    is_narrow = has_narrow_vectors(x) or (peels and item == 2)
    if registers and is_narrow:
        config = config.within(machine, registers)
        config = config.staged(machine) if may_stage else config
    if is_narrow and (may_tighten or config.is_staged):
        limit = _TIGHT_STAGED_REGISTERS if config.is_staged else _TIGHT_REGISTERS
        config = config.tightened(machine, x.shape[-1], limit if keeps else 0)
    return launcher(machine, kernel, config, *parameters)


def check_rows(name: str, x: Array, types: tuple[type[cute.Numeric], ...] = FLOATS) -> None:
    check_type(name, x, types)
    if not x.shape or x.shape[-1] > MAX_COLUMNS:
        raise cute.ArgumentError(
            f"`{name}` has the shape {x.shape}",
            fix=f"pass one or more dimensions, with at most {MAX_COLUMNS:,} elements in the last.",
        )
