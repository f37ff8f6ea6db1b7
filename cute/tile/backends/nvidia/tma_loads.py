"""Lowering TMA descriptors and loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import Any, NamedTuple

from cute import arch
from cute.core import leaves
from cute.core.layout import Layout, concatenate, unchecked_layout
from cute.core.numeric import Int32, Uint16, select
from cute.core.tensor import Tensor
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.control import unless
from cute.dialects.ir.definitions import UNLISTED
from cute.dialects.ir.packing import pack
from cute.dialects.ir.types import text_of
from cute.isa.nvidia import tma
from cute.tile.analysis import views
from cute.tile.analysis.vectorization import WORD
from cute.tile.backend import Rules, TileBackend
from cute.tile.backends.nvidia import im2col, partial_loads
from cute.tile.backends.nvidia.tma import (
    WINDOW_END,
    WRAP_BYTES,
    Tma,
    box_operands,
    corner_of,
    starts_of,
)
from cute.tile.ir.graph import Kernel, Node
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import for_range, when
from cute.tile.lowering.launch import Host, is_empty


class Descriptor(NamedTuple):
    """TMA faults at the null address of an empty tensor, even for a box that is all outside it.

    If the host chooses the height of its box, that is `rows`.
    """

    map: Value
    is_present: Value
    rows: Value | None = None

    @property
    def has_elements(self) -> Any:
        return scalar(self.is_present, Int32) != 0


def _tensor_map(node: Node, gpu: Emitter) -> Descriptor:
    form = tma.TensorMapType(node["box"], node["row_bytes"], corners=node.get("corners", ()))
    var, kind = node["tensor"], text_of(form)

    def height(host: Host) -> Value:
        needed, blocks = scalar(host.value(node["rows"]), Int32), node["blocks"]
        return value_of(partial_loads.box_rows(needed, node["box"][1] * blocks, blocks), Int32)

    def encode(host: Host) -> Any:
        # TMA cannot describe an extent of 0, and even an unused descriptor is prefetched.
        tensor = host.tensor(var)
        pairs = [(leaves.at_least_one(extent), step) for extent, step in tensor.domain.leaves()]
        for mode, limit in enumerate(node.get("limits", ())):
            extent, step = pairs[mode]
            pairs[mode] = leaves.minimum(extent, limit) if limit else extent, step
        for mode in node.get("bounded", ()):
            (extent, step), wrap = pairs[mode], WRAP_BYTES // tensor.iterator.type.element_bytes
            step = leaves.natural(leaves.as_leaf(select(extent == 1, 0, step)))
            pairs[mode] = WINDOW_END, step
            back = leaves.add(wrap, leaves.mul(step, -1))
            pairs += [(leaves.add(extent, 1), step), (WINDOW_END + 1, back)]
        view = Tensor(
            tensor.iterator, concatenate(unchecked_layout(*pairs[mode]) for mode in node["order"])
        )
        rows = height(host) if node["rows"] else None
        return current().emit("cute.make_tensor_map", kind, tensor=pack(view), rows=rows)

    def is_present(host: Host) -> Value:
        return value_of(Int32(~is_empty(host.tensor(var))), Int32)

    add = gpu.parameters.get
    found = Descriptor(add(node, kind, encode), add((Descriptor, var), "i32", is_present))
    return found._replace(rows=add((node,), "i32", height)) if node["rows"] else found


def _sharers(copy: Node) -> int:
    return prod(copy.kernel.cluster[axis] for axis in copy.get("multicast", ()))


def _share_of_rows(copy: Node, gpu: Emitter) -> Any:
    """How many of a tile's rows each block loads."""
    rows = gpu[copy["descriptor"]].rows
    return copy["dst"].layout.rows // _sharers(copy) if rows is None else scalar(rows, Int32)


def loaded_bytes(copy: Node, gpu: Emitter) -> Any:
    """What a load brings into each block, from all those that share it."""
    shared, descriptor = copy["dst"].layout, gpu[copy["descriptor"]]
    rows = _share_of_rows(copy, gpu) * _sharers(copy)
    return select(descriptor.has_elements, rows * shared.shape[shared.axis] * shared.item, 0)


def _clear_if_empty(node: Node, gpu: Emitter) -> None:
    words, threads = replace(gpu[node["dst"]], dtype=Int32), node.kernel.launched_threads
    with unless(gpu[node["descriptor"]].has_elements):
        with for_range(gpu.thread, node["dst"].kind.bytes // WORD, threads) as word:
            current().scope.block.owner.attributes[UNLISTED] = current().attribute("unit")
            Tensor(words.pointer(word * WORD, WORD), Layout(1))[0] = 0
        arch.fence_view_async_shared()
        arch.sync_threads()


def _multicast(cluster: tuple[int, ...], axes: tuple[int, ...]) -> tuple[Any, Value | None]:
    """This block's number among those that differ only along `axes`, and the mask of them."""
    if not axes:
        return 0, None
    position, steps = arch.block_in_cluster_idx(), list(accumulate(cluster, mul, initial=1))
    number: Int32 | int = 0
    first, ranks = Int32(0), [0]
    for axis, extent in enumerate(cluster):
        if axis in axes:
            number = number * extent + position[axis]
            ranks = [rank + each * steps[axis] for rank in ranks for each in range(extent)]
        else:
            first += position[axis] * steps[axis]
    return number, value_of(sum(1 << rank for rank in ranks) << first, Uint16)


def _boxes(node: Node, gpu: Emitter, share: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    """For each box of this block's `share` of a load, its corner in the tile and in the tensor."""
    shared, starts = node["dst"].layout, starts_of(node, gpu)
    columns, rows = (*node["descriptor"].node["box"], 1)[:2]
    height = shared.rows // _sharers(node)
    first = share * _share_of_rows(node, gpu)
    if (axis := node.get("halved_axis")) is not None:
        starts[node["axes"].index(axis)] += arch.block_idx_in_cluster() * shared.shape[axis]
    for column, row in product(
        range(0, shared.shape[shared.axis], columns), range(0, height, rows)
    ):
        at = [column if x == shared.axis else first + row for x in range(len(shared.shape))]
        if node["window"]:
            yield at, im2col.coordinates(node, gpu, starts[-1] + column, at[0])
        else:
            yield at, corner_of(node, starts, at)


def _load(node: Node, gpu: Emitter) -> None:
    """Blocks that share a tile each load some rows of it, for all of them."""
    array, state = gpu[node["dst"]], gpu[node["state"]]
    share, receivers = _multicast(node.kernel.cluster, node.get("multicast", ()))
    name, given = "isa.tma_load", dict[str, Any](im2col=bool(node["window"]))
    if state.barriers.cta_group > 1:
        name, given = "isa.tma_load_pair", {"block": value_of(0, Int32)}
    with when(gpu[node["descriptor"]].has_elements), arch.elect_one():
        for at, corner in _boxes(node, gpu, share):
            current().emit(
                name,
                **given,
                dst=array.pointer(array.layout.unswizzled(at), tma.SHARED_ALIGNMENT).value,
                barrier=state.barriers.full(state.stage).value,
                blocks=receivers,
                **box_operands(node, gpu, corner),
            )


def prefetch(node: Node, gpu: Emitter) -> None:
    """Start to bring the tile of a load into L2."""
    share, _ = _multicast(node.kernel.cluster, node.get("multicast", ()))
    with when(gpu[node["descriptor"]].has_elements), arch.elect_one():
        for _, corner in _boxes(node, gpu, share):
            operands = box_operands(node, gpu, corner)
            current().emit("isa.tma_prefetch", map=operands["map"], coord=operands["coord"])


def prefetch_loads(kernel: Kernel, backend: TileBackend) -> None:
    """Let a load with one stage bring its tile into L2 while it waits for that stage.

    With two stages, prefetching costs a memory-bound loop a tenth of its bandwidth.
    """
    for copy in kernel.ops("tile.async_copy"):
        if copy["engine"] != Tma.name or not copy.is_in_loop or copy["window"]:
            continue
        stages, acquire = (
            views.allocation_of(copy["dst"]).kind.stages,
            copy["dst"].node["index"].node,
        )
        places = filter(None, (copy["at"], copy["end"]))
        if stages == 1 and all(each.node.position < acquire.position for each in places):
            copy.named["prefetch"] = True


RULES: Rules = {
    "tile.tensor_map": _tensor_map,
    "tile.clear_if_empty": _clear_if_empty,
    ("tile.async_copy", Tma.name): _load,
}
