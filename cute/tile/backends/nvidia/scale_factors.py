"""How scale factors reach a block-scaled MMA that runs in the MMA warp.

That warp reaches only a quarter of tensor memory's lanes, so it cannot store the factors there as
the user's threads do. It copies them with `tcgen05.cp`, which reads chunks of 128 rows by four
factors in an order that no load of a plain array gives. So one more warp stands between the loads
and the MMA warp, and rewrites each iteration's factors in that order.
"""

from __future__ import annotations

from itertools import product

from cute import arch
from cute.core.layout import Layout
from cute.core.numeric import Int32, Uint8
from cute.core.tensor import Tensor
from cute.core.tuples import ceil_div
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import regrouped
from cute.isa.nvidia.shared_tiles import UNIT, Tcgen05Format
from cute.isa.nvidia.targets import WARP_SIZE
from cute.tile.analysis import views
from cute.tile.analysis.conversions import within_warps
from cute.tile.analysis.mma_tiling import SCALED_MODES, tiling_of
from cute.tile.analysis.roles import LOAD
from cute.tile.backend import Rules, TileBackend
from cute.tile.backends.nvidia.tcgen05 import ENGINE, matrix_descriptors
from cute.tile.backends.nvidia.tensor_memory import LANES
from cute.tile.ir.editing import InsertionPoint, update
from cute.tile.ir.graph import Kernel, Node, Var
from cute.tile.ir.register_layout import RegisterLayout
from cute.tile.ir.shared_layout import SharedLayout
from cute.tile.ir.types import STATE, FragmentType, buffer
from cute.tile.lowering.emitter import Emitter
from cute.tile.lowering.helpers import picker
from cute.tile.passes.specialize_warps import make_pipeline

_STAGES, _WORD = 2, 4
_CHUNK_BYTES = LANES * _WORD
_CHUNK = Tcgen05Format(Uint8, "K", WARP_SIZE, UNIT, UNIT, 8 * UNIT)
"""`tcgen05.cp` reads a chunk as 32 rows of 16 bytes, with no swizzle."""


def _layout(mma: Node, name: str) -> RegisterLayout:
    return tiling_of(mma).scales(name, mma[name].shape[1])


def source_of(mma: Node, name: str) -> tuple[Var, Node]:
    """The tile that some factors are read from, and the op that reads it: a bitcast, or the MMA."""
    root = views.root_of(mma[name])
    is_bitcast = root.node.name == "tile.pointwise" and root.node["function"] == "bitcast"
    is_own = is_bitcast and root.layout and all(each is mma for each in views.readers(root))
    at = views.map_to_root(mma[name])
    if is_own and within_warps(root.layout, _layout(mma, name), at, WARP_SIZE):
        return views.root_of(root.node["a"]), root.node
    return root, mma


def separate_scales(kernel: Kernel, backend: TileBackend) -> None:
    """Take the loads of scale factors out of the operands' pipelines, for another warp to read."""
    copies = [each for each in kernel.ops("tile.async_copy") if each.get("role") == LOAD]
    mmas = kernel.ops("tile.mma")
    scales = {source_of(mma, name)[0] for mma in mmas for name in filter(mma.get, SCALED_MODES)}
    for copy in (each for each in copies if each["dst"] in scales):
        copy.named["pipeline"] += len(copies)


def pass_scales(mma: Node, role: Node, mma_role: Node) -> tuple[list[Node], list[Node]]:
    """Send the factors of `mma` through a pipeline from `role` to `mma_role`, into fragments.

    Returns:
        The ops for each of the two roles.
    """
    kernel, here = mma.kernel, InsertionPoint.before(mma)
    (init,), (roles,) = kernel.ops("tile.init_pipelines"), kernel.ops("tile.warp_specialize")
    setup, outside = InsertionPoint.before(init, mma), InsertionPoint.before(roles, mma)
    pipeline = make_pipeline(setup, _STAGES, 1, 1)
    pipeline.node.named["commits"] = 1
    update(init, pipelines=[*init["pipelines"], pipeline])
    producer, consumer = (
        InsertionPoint.at_end(each.blocks[0], mma)
        .add("tile.pipeline_state", STATE, pipeline=pipeline, is_producer=each is role)
        .result
        for each in (role, mma_role)
    )

    def stage(whole: Var, index: Node) -> Var:
        kind = buffer(whole.dtype, whole.layout)
        return here.add("tile.subview", kind, buffer=whole, index=index.result).result

    acquire, stores, buffers = here.add("tile.pipeline_acquire", "i32", state=producer), [], {}
    for name in SCALED_MODES:
        rows, factors = mma[name].shape
        chunks = SharedLayout.row_major((ceil_div(rows, LANES) * factors // _WORD, _CHUNK_BYTES), 1)
        buffers[name] = setup.add("tile.alloc", buffer(Uint8, chunks, _STAGES), use="scales").result
        given = {"x": mma[name], "dst": stage(buffers[name], acquire), "layout": _layout(mma, name)}
        stores.append(here.add("tile.store_scales", **given))
    stores += [here.add("tile.proxy_fence"), here.add("tile.pipeline_commit", state=producer)]

    wait, copies, fragments = here.add("tile.pipeline_wait", "i32", state=consumer), [], {}
    for name, whole in buffers.items():
        kind = FragmentType(mma[name].dtype, mma[name].shape, _layout(mma, name))
        fragments[name] = outside.add("tile.alloc_fragment", kind, holds_scales=True).result
        copies.append(here.add("tile.copy_scales", x=stage(whole, wait), fragment=fragments[name]))
    here.add("tile.pipeline_release", state=consumer, index=wait.result, engine=ENGINE)
    here.add("tile.pipeline_advance", state=consumer)
    update(mma, **fragments)
    return [acquire, *stores], [*copies, *consumer.users]


def _chunks(scales: Var) -> list[tuple[int, int]]:
    """For each chunk in a buffer: which word of a row it holds, and its first row."""
    rows, factors = scales.shape
    return list(product(range(factors // _WORD), range(0, rows, LANES)))


def _store(node: Node, gpu: Emitter) -> None:
    """A lane writes a word of four rows that are 32 apart. The last row fills up a chunk."""
    pick = picker(regrouped(gpu.read(node["x"], node["layout"]), Int32))
    count = node["x"].shape[0] // WARP_SIZE
    for number, (word, top) in enumerate(_chunks(node["x"])):
        rows = (min(row // WARP_SIZE, count - 1) for row in range(top, top + LANES, WARP_SIZE))
        pointer = gpu[node["dst"]].pointer(number * _CHUNK_BYTES + gpu.thread * UNIT, UNIT)
        words = pick(word * count + row for row in rows)
        Tensor(pointer, Layout(UNIT)).store(regrouped(words, Uint8))


def _copy(node: Node, gpu: Emitter) -> None:
    descriptor = matrix_descriptors(gpu[node["x"]], _CHUNK)
    with arch.elect_one():
        for number, (word, top) in enumerate(_chunks(node["fragment"])):
            current().emit(
                "isa.tcgen05_cp",
                address=gpu[node["fragment"]].address(top, word),
                source=descriptor(number * _CHUNK_BYTES),
                cta_group=node.get("cta_group", 1),
                copy_shape="32x128b",
                warps="warpx4",
            )


RULES: Rules = {"tile.store_scales": _store, "tile.copy_scales": _copy}
