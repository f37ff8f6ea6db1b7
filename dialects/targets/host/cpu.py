"""The host function's calls to the executor, which takes the place of the CUDA driver."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cute.core.numeric import Int64
from cute.dialects.ir.builder import current
from cute.dialects.ir.control import unless
from cute.dialects.targets.cpu import abi
from cute.dialects.targets.cpu.kernels import add_kernels
from cute.dialects.targets.host.arguments import Arguments, TensorFields
from cute.dialects.targets.host.device import Device, LaunchOptions, Parameters, TensorMap, table_of
from cute.dialects.targets.native import Native, array
from cute.isa.nvidia.tma import PACKED_BYTES


class Cpu(Device):
    def __init__(self, native: Native, source: Any, kernels: list[Any] | None = None) -> None:
        super().__init__(native)
        self._kernels = add_kernels(native, source, kernels)
        self._tensors: list[TensorFields] = []

    def enter(self, arguments: Arguments, state: Any) -> None:
        self._tensors = arguments.tensors

    def _call(self, name: str, *words: Any) -> None:
        status = self.native.call(abi.PREFIX + name, *map(Int64, words), result="i64")
        with unless(status == 0):
            self.native.leave(status)

    def _encode(self, descriptor: Any, contents: TensorMap) -> None:
        kind, element_bytes = contents.kind, contents.dtype.memory_bits // 8
        sizes = element_bytes, kind.row_bytes, kind.swizzle_atom, PACKED_BYTES[kind.packing]
        # Past the channels and the pixels, an im2col box has a word for each spatial dimension.
        words = (low & 0xFF | (high & 0xFF) << 8 | step << 16 for low, high, step in kind.corners)
        contents = contents._replace(kind=replace(kind, box=(*kind.box, *words)))
        self._call("encode_tensor_map", descriptor, *sizes, *contents.as_c())

    def _start(
        self,
        name: str,
        sizes: list[Any],
        shared_bytes: Any,
        parameters: Parameters,
        options: LaunchOptions,
    ) -> None:
        kernel, string = self._kernels[name], self.native.string
        arrays = [
            field
            for start, count, dtype, site in kernel.arrays
            for field in (start, count, dtype.memory_bits // 8, string(str(dtype)), string(site))
        ]
        self._call(
            "launch_kernel",
            self.native.address_of(kernel.symbol),
            *(kernel.frame_bytes, kernel.allocated_bytes, kernel.min_blocks, kernel.max_registers),
            int(kernel.traits | abi.Traits.COOPERATIVE * options.cooperative),
            array([*sizes, 1, 1, 1][:9], Int64),
            shared_bytes,
            array(abi.gpu_words(current().target), Int64),
            table_of(parameters),
            *(array(arrays, Int64), len(kernel.arrays)),
            *self._described_tensors(),
        )

    def _described_tensors(self) -> tuple[Any, int]:
        fields = [
            field
            for label, address, size, extents, strides in self._tensors
            for field in (
                *(self.native.string(label), address, size, len(extents)),
                *(array(extents, Int64), array(strides, Int64)),
            )
        ]
        return array(fields, Int64), len(self._tensors)
