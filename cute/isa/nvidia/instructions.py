"""NVIDIA's own instructions, by the feature that they need."""

from __future__ import annotations

from cute.isa.instructions import CHOICES, Instruction, register
from cute.isa.target import Feature

_BARRIER = {"barrier": "smem"}
_POLICY = {"policy": "i64?"}
_LOAD = {**_BARRIER, "blocks": "i16?", **_POLICY}
_BOX = {"map": "map", "coord": "i32*"}
_SIZE = {"bytes": "i32"}
_STORE = ("operation", "element")
"""A store whose operation is not "exch" combines each element with what is in memory."""
_EDIT = ("map_field", "ordinal")
_BY_WIDTH = {f"bits{width}": f"i{width}*" for width in (1, 16, 32, 64)}

CHOICES.update(
    space=("", "global", "shared::cta", "shared::cluster"),
    map_field=("global_address", "global_dim", "global_stride"),
)

register(Feature.PTX, exit_thread=Instruction("`exit`"))
register(Feature.PTX, inline_ptx=Instruction("The user's own PTX.", _BY_WIDTH, "any", ("text",)))
register(
    Feature.FP8,
    pack_fp8=Instruction(
        "`cvt` of two floats to fp8.", {"low": "f32", "high": "f32"}, "i16", ("element",), pure=True
    ),
    unpack_fp8=Instruction(
        "`cvt` of two fp8 to f16.", {"pair": "i16"}, "i32", ("element",), pure=True
    ),
)
register(
    Feature.WARP_REDUCE,
    reduce_warp=Instruction(
        "`redux.sync`", {"value": "i32", "mask": "i32"}, "i32", ("operation", "element")
    ),
)
register(Feature.ELECT, elect=Instruction("`elect.sync`", result="i1"))
register(
    Feature.NAMED_BARRIERS,
    barrier_arrive=Instruction("`bar.arrive`", {"name": "i32", "threads": "i32"}),
)
register(
    Feature.SETMAXNREG,
    set_max_registers=Instruction("`setmaxnreg`", modifiers=("count", "increase")),
)
register(
    Feature.PDL,
    launch_dependents=Instruction("`griddepcontrol.launch_dependents`"),
    wait_for_prerequisites=Instruction("`griddepcontrol.wait`"),
)
register(
    Feature.MBARRIER,
    mbarrier_init=Instruction("`mbarrier.init`", {**_BARRIER, "count": "i32"}),
    mbarrier_arrive=Instruction("`mbarrier.arrive`", _BARRIER),
    mbarrier_test=Instruction("Whether a phase has ended.", {**_BARRIER, "phase": "i32"}, "i1"),
    mbarrier_wait=Instruction("Wait until a phase has ended.", {**_BARRIER, "phase": "i32"}),
)
register(
    Feature.CLUSTERS,
    map_shared=Instruction("`mapa`", {"address": "smem", "block": "i32"}, "rmem", pure=True),
    cluster_arrive=Instruction("`barrier.cluster.arrive`", modifiers=("relaxed",)),
    cluster_wait=Instruction("`barrier.cluster.wait`"),
    mbarrier_init_fence=Instruction("`fence.mbarrier_init`"),
    mbarrier_arrive_at=Instruction(
        "`mbarrier.arrive` in another block.", {**_BARRIER, "block": "i32"}
    ),
    mbarrier_expect_at=Instruction(
        "`mbarrier.expect_tx` in another block.",
        {**_BARRIER, "bytes": "i32", "block": "i32"},
        None,
        ("arrive",),
    ),
    store_async=Instruction(
        "`st.async`", {"dst": "smem", "value": "i32", **_BARRIER, "block": "i32"}
    ),
)
register(
    Feature.CP_ASYNC,
    cp_async=Instruction(
        "`cp.async`", {"dst": "smem", "src": "gmem", "read": "i1?"}, None, ("bytes", "l1")
    ),
    cp_async_commit=Instruction("`cp.async.commit_group`"),
    cp_async_wait=Instruction("`cp.async.wait_group`", modifiers=("pending",)),
    cp_async_arrive=Instruction("`cp.async.mbarrier.arrive.noinc`", _BARRIER),
)
register(
    Feature.LDMATRIX, ldmatrix=Instruction("`ldmatrix`", {"src": "smem"}, "vector", ("transpose",))
)
register(
    Feature.STMATRIX,
    stmatrix=Instruction("`stmatrix`", {"dst": "smem", "words": "vector"}, None, ("transpose",)),
)
register(
    Feature.TMA,
    mbarrier_expect=Instruction(
        "`mbarrier.expect_tx`", {**_BARRIER, "bytes": "i32"}, None, ("arrive",)
    ),
    bulk_load=Instruction(
        "`cp.async.bulk` to shared memory.", {"dst": "smem", "src": "gmem", **_LOAD, **_SIZE}
    ),
    bulk_store=Instruction(
        "`cp.async.bulk` to global memory.",
        {"dst": "gmem", "src": "smem", **_POLICY, **_SIZE},
        None,
        _STORE,
    ),
    tma_load=Instruction(
        "`cp.async.bulk.tensor` to shared memory. With `im2col`, `coord` ends in a tap's offsets.",
        {"dst": "smem", **_LOAD, **_BOX},
        None,
        ("im2col",),
        defaults={"im2col": False},
    ),
    tma_store=Instruction(
        "`cp.async.bulk.tensor` to global memory.", {"src": "smem", **_POLICY, **_BOX}, None, _STORE
    ),
    tma_prefetch=Instruction("`cp.async.bulk.prefetch.tensor`", _BOX),
    tma_prefetch_map=Instruction("`prefetch.tensormap`", {"map": "map"}),
    bulk_commit=Instruction("`cp.async.bulk.commit_group`"),
    bulk_wait=Instruction("`cp.async.bulk.wait_group`", modifiers=("pending", "read")),
    async_proxy_fence=Instruction("`fence.proxy.async`", modifiers=("space",)),
    read_map=Instruction(
        "16 bytes of a descriptor that is a parameter.", {"map": "map"}, "vector", ("offset",)
    ),
    map_in_memory=Instruction("The descriptor at an address.", {"address": "gmem"}, "map"),
    publish_map=Instruction("`tensormap.cp_fenceproxy`", {"dst": "gmem", "src": "smem"}),
    release_maps=Instruction("`fence.proxy.tensormap` that releases."),
    acquire_map=Instruction("`fence.proxy.tensormap` that acquires.", {"address": "gmem"}),
)
register(
    Feature.TENSOR_MAP_REPLACE,
    edit_shared_map=Instruction(
        "`tensormap.replace` in shared memory.", {"address": "smem", "value": "i64"}, None, _EDIT
    ),
    edit_global_map=Instruction(
        "`tensormap.replace` in global memory.", {"address": "gmem", "value": "i64"}, None, _EDIT
    ),
)
register(
    Feature.MMA_SYNC,
    mma=Instruction(
        "`mma.sync`, or `mma.sp`.",
        {"a": "vector", "b": "vector", "c": "vector", "metadata": "i32?"},
        "vector",
        ("atom",),
    ),
)
# A wgmma's accumulator stays in memory, as it changes after the instruction.
register(
    Feature.WGMMA,
    wgmma=Instruction(
        "`wgmma.mma_async`, also `.sp`.",
        {"accumulator": "rmem", "a": "any", "b": "i64", "accumulate": "i1", "metadata": "i32?"},
        modifiers=("atom",),
    ),
    wgmma_fence=Instruction("`wgmma.fence`"),
    wgmma_commit=Instruction("`wgmma.commit_group`"),
    wgmma_wait=Instruction("`wgmma.wait_group`", modifiers=("pending",)),
)
