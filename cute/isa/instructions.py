"""Every instruction that a kernel can execute. Each is one op of the `isa` dialect.

An operand's kind may end in ``?`` (optional) or ``*`` (any number). Registers that an instruction
takes as a group are one vector. Modifiers are compile-time attributes.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from cute.core.numeric import DTYPES
from cute.isa.target import Feature


@dataclass(frozen=True)
class Instruction:
    """`summary` is for the manual. A `pure` one's result depends only on its own thread."""

    summary: str
    operands: dict[str, str] = field(default_factory=dict)
    result: str | None = None
    modifiers: tuple[str, ...] = ()
    needs: Feature | None = None
    pure: bool = False


_BARRIER = {"barrier": "smem"}
_POLICY = {"policy": "i64?"}
_LOAD = {**_BARRIER, "blocks": "i16?", **_POLICY}
_BOX = {"map": "map", "coord": "i32*"}
_RUN = {"bytes": "i32"}
_STORE = ("operation", "element")
"""A store whose operation is not "exch" combines each element with what is in memory."""
_ORDERED = ("element", "order", "scope")
_EDIT = ("map_field", "ordinal")
_BY_WIDTH = {f"bits{width}": f"i{width}*" for width in (1, 16, 32, 64)}

WORD_TYPES = ("i32", "u32", "i64", "u64")
ATOMIC_TYPES = (*WORD_TYPES, "f16", "bf16", "f32", "f64")

CHOICES = {
    "register": (
        *(f"{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
        *(
            f"{name}.{axis}"
            for name in ("cluster.ctaid", "clusterid", "nclusterid")
            for axis in "xyz"
        ),
        "cluster.ctarank",
        "laneid",
        "dynamic_smem_size",
    ),
    "mode": ("idx", "up", "down", "bfly"),
    "question": ("ballot", "any", "all", "uni"),
    "function": ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos", "tanh"),
    "operation": ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"),
    "order": ("relaxed", "acquire", "release", "acq_rel"),
    "scope": ("cta", "cluster", "gpu", "sys"),
    "space": ("", "global", "shared::cta", "shared::cluster"),
    "element": tuple(DTYPES),
    "map_field": ("global_address", "global_dim", "global_stride"),
}
"""What the modifiers of these names can be."""

INSTRUCTIONS = {
    "special_register": Instruction(
        "Read a register such as `%tid.x`.", result="i32", modifiers=("register",), pure=True
    ),
    "shared_array": Instruction(
        "The address of an array in shared memory.",
        result="i32",
        modifiers=("start", "count", "element"),
    ),
    "trap": Instruction(
        "End the kernel with an error.", {"values": "i64*"}, None, ("error", "message")
    ),
    "print": Instruction("Print a line.", {"values": "i64*"}, None, ("format",)),
    "inline_ptx": Instruction(
        "The user's own PTX.", _BY_WIDTH, "any", ("text",), needs=Feature.PTX
    ),
    "call": Instruction(
        "Call a C function.", {"words": "i64*"}, "any", ("symbol", "source", "types")
    ),
    # Numbers
    "approximate": Instruction(
        "`ex2.approx` and its like.", {"x": "f32"}, "f32", ("function",), pure=True
    ),
    "permute_bytes": Instruction(
        "`prmt`", dict.fromkeys(("low", "high", "selector"), "i32"), "i32", pure=True
    ),
    "logic": Instruction("`lop3`", dict.fromkeys("abc", "i32"), "i32", ("table",), pure=True),
    "hidden_zero": Instruction("A 0 that ptxas cannot fold.", result="i32"),
    "pack_fp8": Instruction(
        "`cvt` of two floats to fp8.",
        {"low": "f32", "high": "f32"},
        "i16",
        ("element",),
        Feature.FP8,
        pure=True,
    ),
    "unpack_fp8": Instruction(
        "`cvt` of two fp8 to f16.", {"pair": "i16"}, "i32", ("element",), Feature.FP8, pure=True
    ),
    # Memory that other threads use at the same time
    "atomic": Instruction(
        "`atom`",
        {"address": "memory", "value": "any", "expected": "any?"},
        "any",
        ("operation", *_ORDERED),
    ),
    "atomic_load": Instruction(
        "`ld` with an order and a scope.", {"address": "memory"}, "any", _ORDERED
    ),
    "atomic_store": Instruction(
        "`st` with an order and a scope.", {"address": "memory", "value": "any"}, None, _ORDERED
    ),
    "fence": Instruction("`fence.acq_rel`", modifiers=("scope",)),
    "map_shared": Instruction(
        "`mapa`", {"address": "smem", "block": "i32"}, "rmem", needs=Feature.CLUSTERS, pure=True
    ),
    # Threads of a warp, a block and a cluster
    "sync_warp": Instruction("`bar.warp.sync`", {"mask": "i32"}),
    "shuffle": Instruction(
        "`shfl.sync`",
        {"value": "i32", "lane": "i32", "clamp": "i32", "mask": "i32"},
        "i32",
        ("mode",),
    ),
    "vote": Instruction(
        "`vote.sync`", {"predicate": "i1", "mask": "i32"}, "integer", ("question",)
    ),
    "reduce_warp": Instruction(
        "`redux.sync`",
        {"value": "i32", "mask": "i32"},
        "i32",
        ("operation", "element"),
        needs=Feature.WARP_REDUCE,
    ),
    "sleep": Instruction("`nanosleep`", {"nanoseconds": "i32"}),
    "elect": Instruction("`elect.sync`", result="i1", needs=Feature.ELECT),
    "barrier_sync": Instruction("`bar.sync`", {"name": "i32", "threads": "i32?"}),
    "barrier_arrive": Instruction(
        "`bar.arrive`", {"name": "i32", "threads": "i32"}, needs=Feature.NAMED_BARRIERS
    ),
    "cluster_arrive": Instruction(
        "`barrier.cluster.arrive`", modifiers=("relaxed",), needs=Feature.CLUSTERS
    ),
    "cluster_wait": Instruction("`barrier.cluster.wait`", needs=Feature.CLUSTERS),
    "set_max_registers": Instruction(
        "`setmaxnreg`", modifiers=("count", "increase"), needs=Feature.SETMAXNREG
    ),
    "launch_dependents": Instruction("`griddepcontrol.launch_dependents`", needs=Feature.PDL),
    "wait_for_prerequisites": Instruction("`griddepcontrol.wait`", needs=Feature.PDL),
    # Barriers in shared memory
    "mbarrier_init": Instruction(
        "`mbarrier.init`", {**_BARRIER, "count": "i32"}, needs=Feature.MBARRIER
    ),
    "mbarrier_init_fence": Instruction("`fence.mbarrier_init`", needs=Feature.CLUSTERS),
    "mbarrier_arrive": Instruction("`mbarrier.arrive`", _BARRIER, needs=Feature.MBARRIER),
    "mbarrier_arrive_at": Instruction(
        "`mbarrier.arrive` in another block.", {**_BARRIER, "block": "i32"}, needs=Feature.CLUSTERS
    ),
    "mbarrier_expect": Instruction(
        "`mbarrier.expect_tx`", {**_BARRIER, "bytes": "i32"}, None, ("arrive",), Feature.TMA
    ),
    "mbarrier_expect_at": Instruction(
        "`mbarrier.expect_tx` in another block.",
        {**_BARRIER, "bytes": "i32", "block": "i32"},
        None,
        ("arrive",),
        Feature.CLUSTERS,
    ),
    "mbarrier_test": Instruction(
        "Whether a phase has ended.", {**_BARRIER, "phase": "i32"}, "i1", needs=Feature.MBARRIER
    ),
    "mbarrier_wait": Instruction(
        "Wait until a phase has ended.", {**_BARRIER, "phase": "i32"}, needs=Feature.MBARRIER
    ),
    # Copies
    "cp_async": Instruction(
        "`cp.async`",
        {"dst": "smem", "src": "gmem", "read": "i1?"},
        None,
        ("bytes", "l1"),
        needs=Feature.CP_ASYNC,
    ),
    "cp_async_commit": Instruction("`cp.async.commit_group`", needs=Feature.CP_ASYNC),
    "cp_async_wait": Instruction(
        "`cp.async.wait_group`", modifiers=("pending",), needs=Feature.CP_ASYNC
    ),
    "cp_async_arrive": Instruction(
        "`cp.async.mbarrier.arrive.noinc`", _BARRIER, needs=Feature.CP_ASYNC
    ),
    "store_async": Instruction(
        "`st.async`",
        {"dst": "smem", "value": "i32", **_BARRIER, "block": "i32"},
        needs=Feature.CLUSTERS,
    ),
    "ldmatrix": Instruction(
        "`ldmatrix`", {"src": "smem"}, "vector", ("transpose",), needs=Feature.LDMATRIX
    ),
    "stmatrix": Instruction(
        "`stmatrix`", {"dst": "smem", "words": "vector"}, None, ("transpose",), Feature.STMATRIX
    ),
    "bulk_load": Instruction(
        "`cp.async.bulk` to shared memory.",
        {"dst": "smem", "src": "gmem", **_LOAD, **_RUN},
        needs=Feature.TMA,
    ),
    "bulk_store": Instruction(
        "`cp.async.bulk` to global memory.",
        {"dst": "gmem", "src": "smem", **_POLICY, **_RUN},
        None,
        _STORE,
        Feature.TMA,
    ),
    "tma_load": Instruction(
        "`cp.async.bulk.tensor` to shared memory.",
        {"dst": "smem", **_LOAD, **_BOX},
        needs=Feature.TMA,
    ),
    "tma_store": Instruction(
        "`cp.async.bulk.tensor` to global memory.",
        {"src": "smem", **_POLICY, **_BOX},
        None,
        _STORE,
        Feature.TMA,
    ),
    "tma_prefetch": Instruction("`cp.async.bulk.prefetch.tensor`", _BOX, needs=Feature.TMA),
    "tma_prefetch_map": Instruction("`prefetch.tensormap`", {"map": "map"}, needs=Feature.TMA),
    "bulk_commit": Instruction("`cp.async.bulk.commit_group`", needs=Feature.TMA),
    "bulk_wait": Instruction(
        "`cp.async.bulk.wait_group`", modifiers=("pending", "read"), needs=Feature.TMA
    ),
    "async_proxy_fence": Instruction(
        "`fence.proxy.async`", modifiers=("space",), needs=Feature.TMA
    ),
    # TMA descriptors in memory
    "read_map": Instruction(
        "16 bytes of a descriptor that is a parameter.",
        {"map": "map"},
        "vector",
        ("offset",),
        Feature.TMA,
    ),
    "map_in_memory": Instruction(
        "The descriptor at an address.", {"address": "gmem"}, "map", needs=Feature.TMA
    ),
    "edit_shared_map": Instruction(
        "`tensormap.replace` in shared memory.",
        {"address": "smem", "value": "i64"},
        None,
        _EDIT,
        Feature.TENSOR_MAP_REPLACE,
    ),
    "edit_global_map": Instruction(
        "`tensormap.replace` in global memory.",
        {"address": "gmem", "value": "i64"},
        None,
        _EDIT,
        Feature.TENSOR_MAP_REPLACE,
    ),
    "publish_map": Instruction(
        "`tensormap.cp_fenceproxy`", {"dst": "gmem", "src": "smem"}, needs=Feature.TMA
    ),
    "release_maps": Instruction("`fence.proxy.tensormap` that releases.", needs=Feature.TMA),
    "acquire_map": Instruction(
        "`fence.proxy.tensormap` that acquires.", {"address": "gmem"}, needs=Feature.TMA
    ),
    # Tensor cores. A wgmma's accumulator stays in memory, as it changes after the instruction.
    "mma": Instruction(
        "`mma.sync`",
        {"a": "vector", "b": "vector", "c": "vector"},
        "vector",
        ("atom",),
        needs=Feature.MMA_SYNC,
    ),
    "wgmma": Instruction(
        "`wgmma.mma_async`",
        {"accumulator": "rmem", "a": "any", "b": "i64", "accumulate": "i1"},
        modifiers=("atom",),
        needs=Feature.WGMMA,
    ),
    "wgmma_fence": Instruction("`wgmma.fence`", needs=Feature.WGMMA),
    "wgmma_commit": Instruction("`wgmma.commit_group`", needs=Feature.WGMMA),
    "wgmma_wait": Instruction("`wgmma.wait_group`", modifiers=("pending",), needs=Feature.WGMMA),
}
