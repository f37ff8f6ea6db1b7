"""Adding timers to the kernels of a module in the `cute` dialect.

The first lane of each warp of one block reads the cycle counter before and after each timed run of
ops, and appends a record to a buffer of its own. A module that is not profiled has none of this.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from cute import arch
from cute.core.layout import Layout
from cute.core.numeric import Int32, Int64
from cute.core.tensor import AddressSpace, PointerType, Tensor
from cute.dialects.ir.arithmetic import scalar
from cute.dialects.ir.builder import Function, Scope, call_attributes, current
from cute.dialects.ir.context import line_of, print_module
from cute.dialects.ir.control import only_if
from cute.dialects.ir.definitions import ROLES
from cute.dialects.ir.handles import from_address
from cute.dialects.ir.stage import compile_stage
from cute.dialects.lowering.driver import find_ops, lowering, operations
from cute.dialects.lowering.kernels import kernels_of
from cute.errors import SourceLine
from cute.isa.target import Target
from cute.tensor import make_rmem_tensor
from cute.tile.lowering.helpers import for_range, hidden_zero

RECORD_WORDS = 4
"""A record is 32-bit words: its site's number from 1, the start and end cycles, and padding."""

_NAMES = {
    "wait for an mbarrier": ("isa.mbarrier_wait",),
    "wait at a barrier": ("isa.barrier_sync", "isa.cluster_wait"),
    "wait for MMAs": ("isa.wgmma_wait",),
    "wait for copies": ("isa.cp_async_wait", "isa.bulk_wait", "isa.tcgen05_wait"),
    "wait for the kernel before": ("isa.wait_for_prerequisites",),
    "copy": ("isa.cp_async", "isa.tma_load", "isa.tma_load_pair", "isa.tma_store", "isa.bulk_load"),
    "MMA": ("cute.gemm", "isa.mma", "isa.wgmma", "isa.tcgen05_mma", "isa.mfma"),
}
_NAME_OF = {op: name for name, ops in _NAMES.items() for op in ops}
_GLOBAL = ('"gmem"', "tensor_map", '"tma_')


class Site(NamedTuple):
    """Neighbouring ops of one kind, from one line."""

    name: str
    line: SourceLine | None


class TimedKernel(NamedTuple):
    """`roles` has each warp's role, or "". Its warps' buffers are the `first` and those after."""

    name: str
    roles: list[str]
    first: int


class Instrumented(NamedTuple):
    text: str
    kernels: list[TimedKernel]
    sites: list[Site]


def _name_of(op: Any) -> str | None:
    if op.name == "cute.copy":
        types = (str(each.type) for each in op.operands)
        return "copy" if any(part in each for each in types for part in _GLOBAL) else None
    return _NAME_OF.get(op.name)


def _runs(block: Any) -> Iterator[tuple[Site, Any, Any]]:
    """Each site in a block and its regions, with its first op and the op that follows its last."""
    ops, runs, is_open = list(operations(block)), list[Any](), False
    for op, following in pairwise(ops):
        if name := _name_of(op):
            site = Site(name, line_of(op.location))
            if not (is_open and runs[-1][0] == site):
                runs.append([site, op, None])
            runs[-1][2], is_open = following, True
        elif op.name == "isa.wgmma_commit" and is_open:
            runs[-1][2], is_open = following, False
        elif len(op.regions):
            is_open = False
            yield from (run for region in op.regions for inner in region for run in _runs(inner))
    yield from map(tuple, runs)


def _roles_of(function: Any, target: Target) -> list[str]:
    attributes = function.attributes
    extents = list(attributes["cute.block"])  # An extent that is 0 is known only at run time.
    threads = prod(extents) or target.max_block_threads
    named = attributes[ROLES].value.split() if ROLES in attributes else []
    return named + [""] * (-(-threads // target.warp_size) - len(named))


def _cycles() -> Int32:
    attributes = call_attributes("llvm.readcyclecounter", [])
    return Int32(scalar(current().value("llvm.call_intrinsic", "i64", **attributes), Int64))


class _Recorder:
    """Emits one kernel's timers. `address` is that of its first warp's buffer."""

    def __init__(self, function: Any, address: int, capacity: int, block: tuple[int, ...]) -> None:
        self._function, self._capacity = Function(is_kernel=True), capacity
        self._entry, builder = None, current()
        with self._before(next(operations(function.regions[0].blocks[0]))) as self._entry:
            (x, y, z), (width, height, _) = arch.thread_idx(), arch.block_dim()
            warp, lane = divmod(x + width * (y + height * z), builder.target.warp_size)
            is_recording = lane == 0
            for own, wanted in zip(arch.block_idx(), block, strict=True):
                is_recording &= own == wanted
            self._start = Int64(address) + Int64(warp) * (capacity * 4 * RECORD_WORDS)
            self._count = make_rmem_tensor(1, Int32)
            self._count[0] = Int32(~is_recording) * capacity  # The others' buffers are full.
        self._entry.is_open = True  # Its values are used all through the kernel.

    def _before(self, op: Any) -> Any:
        current().location = op.location
        return current().entering(Scope(self._function, op, self._entry))

    def time(self, number: int, first: Any, following: Any) -> None:
        with self._before(first) as scope:
            start = _cycles()
            if first.name == "isa.wgmma_wait":  # ptxas moves it to the top of its basic block.
                with for_range(0, hidden_zero()):
                    arch.sync_warp()
        scope.is_open = True
        with self._before(following):
            end, count = _cycles(), self._count[0]
            with only_if(count < self._capacity):
                kind = PointerType(Int32, AddressSpace.gmem, size := 4 * RECORD_WORDS)
                target = Tensor(
                    from_address(self._start + count * size, kind), Layout(RECORD_WORDS)
                )
                record = make_rmem_tensor(RECORD_WORDS, Int32)
                for at, word in enumerate((number, start, end, 0)):
                    record[at] = word
                target.store(record.load())
                self._count[0] = count + 1


@compile_stage
def count_warps(text: str, target: Target) -> int:
    """How many buffers `instrument` needs."""
    with lowering(text, target) as (module, _):
        return sum(len(_roles_of(each, target)) for each in kernels_of(module))


@compile_stage
def instrument(
    text: str, target: Target, address: int, capacity: int, block: tuple[int, ...]
) -> Instrumented:
    """The buffers lie one after another from `address`, and each holds `capacity` records."""
    kernels, sites, first = list[TimedKernel](), dict[Site, int](), 0
    with lowering(text, target) as (module, _):
        by_name = {each.attributes["sym_name"].value: each for each in kernels_of(module)}
        launches = find_ops(module.operation, "gpu.launch_func")
        for name in dict.fromkeys(each.attributes["kernel"].value[-1] for each in launches):
            runs = list(_runs(by_name[name].regions[0].blocks[0]))
            start = address + first * capacity * 4 * RECORD_WORDS
            recorder = _Recorder(by_name[name], start, capacity, block)
            for site, *ops in runs:
                recorder.time(sites.setdefault(site, len(sites) + 1), *ops)
            kernels.append(TimedKernel(name, _roles_of(by_name[name], target), first))
            first += len(kernels[-1].roles)
        return Instrumented(print_module(module), kernels, list(sites))
