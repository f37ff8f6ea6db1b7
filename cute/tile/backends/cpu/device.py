"""The host side: pure kernels go to the thread pool, and the others to the executor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cute.core.numeric import Int64, select
from cute.dialects.ir.control import only_if
from cute.dialects.ir.definitions import PURE
from cute.dialects.lowering.kernels import kernels_of
from cute.dialects.targets.host.cpu import Cpu
from cute.dialects.targets.host.device import LaunchOptions, Parameters, table_of
from cute.dialects.targets.native import Native, array, load, store
from cute.tile.backends.cpu import kernel
from cute.tile.backends.cpu.processor import Processor, has_better_vectors


class Cores(Cpu):
    """With two `processors`, each kernel is compiled for both, and a call picks one."""

    def __init__(self, processors: Sequence[Processor], native: Native, source: Any) -> None:
        kernels = kernels_of(source)
        self._pure = {
            op.attributes["sym_name"].value: [kernel.lower(native, op, x) for x in processors]
            for op in kernels
            if PURE in op.attributes
        }
        super().__init__(native, source, [each for each in kernels if PURE not in each.attributes])

    def _is_better(self) -> Any:
        answer = self.native.variable(8)()  # 0 until it is known.
        with only_if(load(answer, Int64) == 0):
            store(answer, Int64(has_better_vectors()) + 1)
        return load(answer, Int64) == 2

    def _start(
        self,
        name: str,
        sizes: list[Any],
        shared_bytes: Any,
        parameters: Parameters,
        options: LaunchOptions,
    ) -> None:
        if name not in self._pure:
            return super()._start(name, sizes, shared_bytes, parameters, options)
        first, *better = versions = self._pure[name]
        address = self.native.address_of(first.symbol)
        for each in better:
            address = select(self._is_better(), self.native.address_of(each.symbol), address)
        return self._call(
            "run_blocks",
            *(address, max(each.workspace_bytes for each in versions), first.work),
            *(array(sizes[:3], Int64), table_of(parameters)),
            *self._described_tensors(),
        )
