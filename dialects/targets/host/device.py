"""What the host function does for a launch on any device: its checks, and its operands."""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

from cute.core.numeric import Boolean, DType, Int32, Int64, Uint8, Uint32, select
from cute.core.tensor import Tensor
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import only_if
from cute.dialects.targets.host.arguments import Arguments
from cute.dialects.targets.native import Native, array, as_address, as_pointer, stack, store
from cute.errors import AlignmentError, ArgumentError, LaunchError
from cute.isa.nvidia import tma
from cute.isa.nvidia.shared_tiles import UNIT

GET_STREAM = "TVMFFIEnvGetStream"
_MAX_TMA_STRIDE = 1 << 40


class LaunchOptions(NamedTuple):
    """The stream and launch attributes of a kernel launch."""

    stream: Value | None
    use_pdl: bool
    cooperative: bool


class TensorMap(NamedTuple):
    """The fields of a TMA descriptor. `strides` are in bytes, from the second dimension on."""

    kind: tma.TensorMapType
    dtype: DType
    address: Any
    extents: list[Any]
    strides: list[Any]

    def as_c(self) -> list[Any]:
        """The rank, the address, and C arrays of the extents, strides and box."""
        lists = array(self.extents, Int64), array(self.strides, Int64)
        return [len(self.extents), self.address, *lists, array(list(self.kind.box), Uint32)]


Parameters = list[tuple[Value, bool]]
"""A kernel's parameters, each with whether it is passed by address."""


class Device:
    """Emits one host function's use of the device that runs its kernels."""

    def __init__(self, native: Native) -> None:
        self.native = native

    def allow_unloading(self) -> None:
        """Have the function record what `runtime/unloading` needs. Call this before `enter`."""

    def enter(self, arguments: Arguments, state: Any) -> None:
        """Prepare, once the arguments are read. `state` is the address of an `Int32` that is -1."""

    def leave(self, state: Any) -> None:
        """Clean up, whether or not the call has failed."""

    def _encode(self, descriptor: Any, contents: TensorMap) -> None:
        raise NotImplementedError

    def _start(
        self,
        name: str,
        sizes: list[Any],
        shared_bytes: Any,
        parameters: Parameters,
        options: LaunchOptions,
    ) -> None:
        raise NotImplementedError

    def encode_tensor_map(self, kind: tma.TensorMapType, tensor: Tensor) -> Value:
        pointer, pairs = tensor.iterator.type, tensor.domain.leaves()
        tma.check_addressable(pointer, tensor.domain)
        extents = [Int64(extent) for extent, _ in pairs]
        strides = [
            select(Int64(e) == 1, 0, Int64(s)) * Int64(pointer.element_bytes) for e, s in pairs[1:]
        ]
        fits = [extent <= Int32.limits.high for extent in extents]
        fits += [(stride >= 0) & (stride < _MAX_TMA_STRIDE) for stride in strides]
        self.native.check(
            reduce(lambda a, b: a & b, fits),
            ArgumentError,
            f"TMA cannot address extents ({', '.join(['{}'] * len(extents))}) with byte strides "
            f"({', '.join(['{}'] * len(strides))})\n"
            "Fix: keep extents under 2^31, and strides from 0 up to 2^40 bytes.",
            *extents,
            *strides,
        )
        self.native.check(
            reduce(lambda a, b: a & b, (each % UNIT == 0 for each in strides), Boolean(True)),
            AlignmentError,
            f"TMA needs each row to start on a {UNIT}-byte boundary, but the byte strides are "
            f"({', '.join(['{}'] * len(strides))})\nFix: pad the rows.",
            *strides,
        )
        descriptor = stack(tma.MAP_BYTES, alignment=tma.MAP_BYTES)
        # An empty tensor has no descriptor, and no tile to copy with one.
        with only_if(reduce(lambda a, b: a & b, (extent > 0 for extent in extents))):
            address = as_address(tensor.iterator.value)
            self._encode(descriptor, TensorMap(kind, pointer.dtype, address, extents, strides))
        return as_pointer(descriptor)

    def _check_sizes(
        self, name: str, grid: list[Any], block: list[Any], cluster: list[Any]
    ) -> None:
        def check(condition: Any, what: str, sizes: list[Any], rule: str) -> None:
            message = f"cannot launch {name} with the {what} ({{}}, {{}}, {{}})\nFix: {rule}"
            self.native.check(condition, LaunchError, message, *sizes)

        def within(sizes: list[Any], least: int, limits: tuple[int, ...]) -> Any:
            tests = (
                (size >= least) & (size <= most) for size, most in zip(sizes, limits, strict=True)
            )
            return reduce(lambda a, b: a & b, tests)

        target = current().target
        rule = f"keep its extents from 0 up to {target.max_grid}."
        check(within(grid, 0, target.max_grid), "grid", grid, rule)
        fits = within(block, 1, target.max_block) & (
            block[0] * block[1] * block[2] <= target.max_block_threads
        )
        rule = f"use 1 to {target.max_block_threads} threads, within {target.max_block}."
        check(fits, "block", block, rule)
        for extent, members in zip(grid, cluster, strict=False):
            rule = (
                f"make each extent a multiple of the cluster's, ({', '.join(map(str, cluster))})."
            )
            check(extent % members == 0, "grid", grid, rule)

    def launch(
        self,
        name: str,
        sizes: list[Value],
        shared_bytes: Value,
        needed_bytes: int,
        parameters: Parameters,
        options: LaunchOptions,
    ) -> None:
        """`sizes` are the grid, the block and any cluster."""
        extents = [
            Int64(s.facts.low) if s.facts.low == s.facts.high else scalar(s, Int64) for s in sizes
        ]
        grid, block, cluster = extents[:3], extents[3:6], extents[6:]
        self._check_sizes(name, grid, block, cluster)
        shared, most = scalar(shared_bytes, Int32), current().target.shared.capacity
        self.native.check(
            (shared >= needed_bytes) & (shared <= most),
            LaunchError,
            f"cannot launch {name} with smem={{}}\nFix: pass from {needed_bytes}, which it "
            f"allocates, up to {most}, which a block can have.",
            shared,
        )
        with only_if((grid[0] != 0) & (grid[1] != 0) & (grid[2] != 0)):
            self._start(name, extents, shared, parameters, options)


def table_of(parameters: Parameters) -> Any:
    """A C array of the parameters' addresses."""
    places = [as_address(each) if is_address else _spilled(each) for each, is_address in parameters]
    return array(places, Int64)


def _spilled(value: Value) -> Any:
    place = stack(8 * (value.lanes or 1), alignment=64 if value.lanes else 8)
    store(place, Uint8(scalar(value, Boolean)) if value.type == "i1" else value)
    return place
