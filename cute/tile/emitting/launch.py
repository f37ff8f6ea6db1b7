"""The host's side of a kernel: its descriptors, its checks, and the grid that is launched."""

from __future__ import annotations

from functools import reduce
from itertools import combinations
from math import prod
from operator import or_
from typing import Any

from cute.core import leaves, numeric
from cute.core.layout import concatenate, trusted
from cute.core.numeric import Int32, Int64, operate
from cute.core.tensor import Tensor
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current, segment_sizes
from cute.dialects.ir.packing import pack, unpack
from cute.dialects.ir.types import text_of
from cute.dialects.lowering.driver import segments
from cute.dialects.lowering.memory import offset_range
from cute.errors import ArgumentError, LaunchError
from cute.tile.emitting.boxes import Aliasing, Description, Presence
from cute.tile.emitting.kernel import Kernel
from cute.tile.emitting.schedule import MOST_CLUSTERS
from cute.tile.planning.graph import Var
from cute.tile.planning.memory import effects_of

_USUAL_REGISTERS = 128
_SHARED_BYTES_OF_THE_DRIVER = 1024


def _constant(value: Value) -> int | None:
    op = value.ir.owner
    return op.attributes["value"].value if getattr(op, "name", None) == "arith.constant" else None


class _Host:
    """Computes the kernel's values that depend on its arguments alone."""

    def __init__(self, kernel: Kernel, arguments: list[Value]) -> None:
        self._root = kernel.plan.root
        self._known = dict(zip(self._root.blocks[0].arguments, arguments, strict=True))

    def _value(self, var: Var) -> Value:
        if var not in self._known:
            builder, node = current(), var.node
            types, attributes = [x.type for x in node.results], node.op.attributes
            operands = list(map(self._value, node.listed))
            made = builder.operation(
                node.name, types, operands, {x: attributes[x] for x in attributes}
            )
            self._known.update(zip(node.results, builder.results_of(made, types), strict=True))
        return self._known[var]

    def tensor(self, var: Var) -> Tensor:
        found: Tensor = unpack(self._value(var), var.kind)
        return found

    def describe(self, what: Description | Presence | Aliasing) -> Value:
        if isinstance(what, Aliasing):
            effects = (each for node in self._root.inner() for each in effects_of(node))
            written = dict.fromkeys(x.argument for x in effects if x.writes and x.argument)
            pairs = combinations(map(self.tensor, filter(None, written)), 2)
            return value_of(Int32(reduce(or_, (~_are_apart(*each) for each in pairs))), Int32)
        tensor = self.tensor(what.tensor)
        if isinstance(what, Presence):
            return value_of(Int32(~_is_empty(tensor)), Int32)
        # TMA cannot describe an extent of 0, and even an unused descriptor is prefetched.
        pairs = [(leaves.at_least_one(extent), step) for extent, step in tensor.domain.leaves()]
        view = Tensor(tensor.iterator, concatenate(trusted(*pairs[mode]) for mode in what.order))
        made: Value = current().emit("cute.make_tensor_map", text_of(what.kind), tensor=pack(view))
        return made


def _bytes_of(tensor: Tensor) -> tuple[Any, Any]:
    low, end = offset_range(tensor.domain.leaves())
    start, item = tensor.iterator.toint(), tensor.iterator.type.element_bytes
    return start + low * item, start + end * item


def _is_empty(tensor: Tensor) -> Any:
    return reduce(or_, (Int64(extent) == 0 for extent, _ in tensor.domain.leaves()))


def _are_apart(first: Tensor, second: Tensor) -> Any:
    (a, a_end), (b, b_end) = _bytes_of(first), _bytes_of(second)
    return (a_end <= b) | (b_end <= a) | _is_empty(first) | _is_empty(second)


def _check_apart(read: Tensor, written: Tensor) -> None:
    numeric.require(
        _are_apart(read, written),
        ArgumentError,
        "a pipelined loop loads ahead from a tensor that overlaps one which the kernel writes",
        fix="pass separate arrays; or use stages=1, or one argument for both.",
    )


def _blocks_per_multiprocessor(kernel: Kernel) -> int:
    room = current().target.shared.capacity + _SHARED_BYTES_OF_THE_DRIVER
    by_shared = room // (kernel.room.peak + _SHARED_BYTES_OF_THE_DRIVER)
    by_registers = (
        1
        if kernel.registers
        else current().target.registers.per_multiprocessor // _USUAL_REGISTERS // kernel.threads
    )
    return min(by_shared, kernel.plan.root.attribute("cute.min_blocks") or max(by_registers, 1))


def _in_a_row(kernel: Kernel, grid: list[Any]) -> tuple[list[Any], list[Any]]:
    """The grid to launch, and the extents in clusters of the one that it stands for."""
    cluster = kernel.plan.cluster
    counts = [extent // size for extent, size in zip(grid, cluster, strict=True)]
    total, fits = Int64(1), numeric.Boolean(True)
    for extent, count, size in zip(grid, counts, cluster, strict=True):
        total *= count
        fits &= (
            (extent % size == 0)
            & (count >= 0)
            & (operate("max", total, count) <= MOST_CLUSTERS // size)
        )
    message = f"cannot launch the grid ({{}}, {{}}, {{}}) in clusters of {cluster}"
    fix = "make each extent a multiple of the cluster's, with at most 2^30 blocks in all."
    numeric.require(fits, LaunchError, message, *grid, fix=fix)
    if multiprocessors := kernel.schedule.multiprocessors:
        resident = multiprocessors * _blocks_per_multiprocessor(kernel)
        total = operate("min", total, max(resident // prod(cluster), 1))
    return [total * cluster[0], *cluster[1:]], counts


def relaunch(launch: Any, kernel: Kernel) -> None:
    """Emit the op that takes the place of `launch`."""
    builder = current()
    operands = [Value(each, str(each.type), builder.scope) for each in launch.operands]
    waits, *sizes, (shared_bytes,), arguments, stream = segments(launch, operands)
    if _constant(shared_bytes) != kernel.room.reserved.end:
        raise LaunchError(
            "a kernel that has tiles cannot be given `smem`",
            fix="leave it out, and allocate with tile.shared or SmemAllocator.",
        )
    host = _Host(kernel, arguments)
    for (read, written), load in kernel.plan.ahead.apart.items():
        load.blame()
        _check_apart(host.tensor(read), host.tensor(written))
    builder.location = launch.location
    grid = [scalar(x, Int64) if _constant(x) is None else Int64(_constant(x)) for (x,) in sizes[:3]]
    grid, counts = (grid, []) if kernel.schedule.is_plain else _in_a_row(kernel, grid)
    added = [
        value_of(counts[what], Int32) if isinstance(what, int) else host.describe(what)
        for what in kernel.parameters.added
    ]
    extents = [[value_of(each, Int64)] for each in (*grid, kernel.threads, 1, 1)]
    groups = [
        waits,
        *extents,
        *sizes[6:],
        [value_of(kernel.room.peak, Int32)],
        arguments + added,
        stream,
    ]
    attributes = {name: launch.attributes[name] for name in launch.attributes}
    attributes["operandSegmentSizes"] = segment_sizes(groups)
    builder.operation(launch.name, (), [value for group in groups for value in group], attributes)
