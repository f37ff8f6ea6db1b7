"""The host's side of a tile kernel: its added parameters, its checks, and the grid to launch."""

from __future__ import annotations

from functools import reduce
from itertools import combinations
from math import prod
from operator import or_
from typing import Any

from cute.core import numeric
from cute.core.numeric import Int32, Int64, operate
from cute.core.tensor import Tensor
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current, segment_sizes
from cute.dialects.ir.definitions import OVERLAP_REFUSAL
from cute.dialects.ir.packing import unpack
from cute.dialects.lowering.driver import segments
from cute.dialects.lowering.memory import offset_range
from cute.errors import ArgumentError, LaunchError
from cute.tile.analysis.effects import global_writes
from cute.tile.ir.graph import Kernel, Var
from cute.tile.ir.text import foreign_attributes
from cute.tile.lowering.emitter import Emitter, Parameters

MAX_CLUSTERS = 1 << 30
_USUAL_REGISTERS = 128


class Host:
    """Computes, in host code, those of a kernel's values that depend on its arguments alone.

    If the grid is scheduled, `clusters` has its extents in clusters.
    """

    def __init__(self, kernel: Kernel, arguments: list[Value], clusters: list[Any]) -> None:
        self.kernel, self.clusters = kernel, clusters
        self._known = dict(zip(kernel.body.arguments, arguments, strict=True))

    def value(self, var: Var) -> Value:
        if var not in self._known:
            builder, node = current(), var.node
            types, operands = [x.type for x in node.results], list(map(self.value, node.operands))
            made = builder.operation(node.name, types, operands, foreign_attributes(node))
            self._known.update(zip(node.results, builder.results_of(made, types), strict=True))
        return self._known[var]

    def tensor(self, var: Var) -> Tensor:
        found: Tensor = unpack(self.value(var), var.kind)
        return found


def is_empty(tensor: Tensor) -> Any:
    return reduce(or_, (Int64(extent) == 0 for extent, _ in tensor.domain.leaves()))


def _byte_range(tensor: Tensor) -> tuple[Any, Any]:
    low, end = offset_range(tensor.domain.leaves())
    start, item = tensor.iterator.toint(), tensor.iterator.type.element_bytes
    return start + low * item, start + end * item


def _are_disjoint(first: Tensor, second: Tensor) -> Any:
    (a, a_end), (b, b_end) = _byte_range(first), _byte_range(second)
    return (a_end <= b) | (b_end <= a) | is_empty(first) | is_empty(second)


def outputs_alias(gpu: Emitter) -> Any:
    """In a kernel: whether two of the arguments that it writes overlap in this call."""

    def compute(host: Host) -> Value:
        written = (x.argument for node in host.kernel.ops() for x in global_writes(node))
        pairs = combinations(map(host.tensor, dict.fromkeys(filter(None, written))), 2)
        return value_of(Int32(reduce(or_, (~_are_disjoint(*each) for each in pairs))), Int32)

    return scalar(gpu.parameters.get(outputs_alias, "i32", compute), Int32) != 0


def blocks_per_multiprocessor(kernel: Kernel, shared_bytes: int) -> int:
    shared, registers = current().target.shared, current().target.registers.per_multiprocessor
    by_shared = shared.per_multiprocessor // max(shared_bytes + shared.reserved, 1)
    takes_all = any(role.get("registers") for role in kernel.ops("tile.role"))
    by_registers = 1 if takes_all else registers // _USUAL_REGISTERS // kernel.launched_threads
    by_memory = min(by_shared, kernel.get("resident_blocks", by_shared))
    return int(min(by_memory, kernel.attribute("cute.min_blocks") or max(by_registers, 1)))


def _linearized(kernel: Kernel, grid: list[Any]) -> tuple[list[Any], list[Any]]:
    """The grid to launch, with its clusters along x; and the user's grid's extents in clusters."""
    cluster = kernel.cluster
    counts = [extent // size for extent, size in zip(grid, cluster, strict=True)]
    total, fits = Int64(1), numeric.Boolean(True)
    for extent, count, size in zip(grid, counts, cluster, strict=True):
        total *= count
        is_small = operate("max", total, count) <= MAX_CLUSTERS // size
        fits &= (extent % size == 0) & (count >= 0) & is_small
    message = f"cannot launch the grid ({{}}, {{}}, {{}}) in clusters of {cluster}"
    fix = "make each extent a multiple of the cluster's, with at most 2^30 blocks in all."
    numeric.require(fits, LaunchError, message, *grid, fix=fix)
    if multiprocessors := kernel.get("multiprocessors"):
        resident = multiprocessors * blocks_per_multiprocessor(kernel, kernel["shared_bytes"])
        total = operate("min", total, max(resident // prod(cluster), 1))
    return [total * cluster[0], *cluster[1:]], counts


def _constant(value: Value) -> int | None:
    op = value.ir.owner
    return op.attributes["value"].value if getattr(op, "name", None) == "arith.constant" else None


def rewrite_launch(launch: Any, kernel: Kernel, parameters: Parameters) -> None:
    """Emit the op that takes the place of `launch`."""
    builder = current()
    builder.location = launch.location
    operands = [Value(each, str(each.type), builder.scope) for each in launch.operands]
    waits, *sizes, (shared_bytes,), arguments, stream = segments(launch, operands)
    if _constant(shared_bytes) != kernel.attribute("cute.shared_bytes"):
        raise LaunchError(
            "a kernel that has tiles cannot be given `smem`",
            fix="leave it out, and allocate with tile.shared or SmemAllocator.",
        )
    grid = [scalar(x, Int64) if _constant(x) is None else Int64(_constant(x)) for (x,) in sizes[:3]]
    grid, clusters = _linearized(kernel, grid) if kernel.has_scheduled_grid else (grid, [])
    host = Host(kernel, arguments, clusters)
    for check in kernel.ops("tile.require_disjoint"):
        check.set_location()
        numeric.require(
            _are_disjoint(host.tensor(check["read"]), host.tensor(check["written"])),
            ArgumentError,
            OVERLAP_REFUSAL,
            fix="pass separate arrays; or use stages=1, or one argument for both.",
        )
    builder.location = launch.location
    added = [compute(host) for compute in parameters.on_host]
    extents = [[value_of(each, Int64)] for each in (*grid, kernel.launched_threads, 1, 1)]
    shared = [value_of(kernel["shared_bytes"], Int32)]
    groups = [waits, *extents, *sizes[6:], shared, arguments + added, stream]
    attributes = {name: launch.attributes[name] for name in launch.attributes}
    attributes["operandSegmentSizes"] = segment_sizes(groups)
    builder.operation(launch.name, (), [value for group in groups for value in group], attributes)
