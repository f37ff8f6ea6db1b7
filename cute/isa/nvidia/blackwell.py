"""The instructions that Blackwell adds, with their operands as the PTX ISA has them.

An address in tensor memory is an `i32`, ``lane << 16 | column``. A matrix descriptor is an `i64`,
and an instruction descriptor an `i32`. Registers are vectors of `i32`.
"""

from __future__ import annotations

from cute.isa.instructions import CHOICES, Instruction, register
from cute.isa.target import Feature

_USES = ("fill", "use", "lastuse", "discard")

CHOICES.update(
    kind=("f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4"),
    collector=("", *(f"{name}::{use}" for name in ("a", "b0", "b1", "b2", "b3") for use in _USES)),
    access_shape=("32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"),
    copy_shape=("128x256b", "4x256b", "128x128b", "64x128b", "32x128b"),
    warps=("", "warpx2::02_13", "warpx2::01_23", "warpx4"),
    packing=("", "b6x16_p32", "b4x16_p64"),
    matrix_shape=("m16n16", "m8n16"),
    query=("is_canceled", "x", "y", "z"),
    arithmetic=("add", "sub", "mul", "fma"),
    rounding=("rn", "rz", "rm", "rp"),
    scale_format=("", "ue8m0", "ue4m3"),
    **dict.fromkeys(
        ("narrow_format", "a_format", "b_format"), ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")
    ),
)

REGISTERS_PER_REPEAT = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}
"""What `.x1` of each shape moves for a thread. An op's `.num` follows from its vector's length."""

_GROUP = ("cta_group",)
_ACCESS = ("access_shape", "packed", "half_offset")
"""`packed` is `.pack::16b` or `.unpack::16b`. `half_offset` is the immediate of 16x32bx2."""
_ACCESS_DEFAULTS: dict[str, bool | int | str] = {"packed": False, "half_offset": 0}

register(
    Feature.TCGEN05,
    tcgen05_alloc=Instruction("`tcgen05.alloc`", {"dst": "smem", "columns": "i32"}, None, _GROUP),
    tcgen05_dealloc=Instruction(
        "`tcgen05.dealloc`", {"address": "tmem", "columns": "i32"}, None, _GROUP
    ),
    tcgen05_relinquish=Instruction("`tcgen05.relinquish_alloc_permit`", modifiers=_GROUP),
    # A is `a`, a descriptor, or `a_tmem`. `metadata` makes it `.sp`. `scale_block` is the number
    # of elements that share a scale factor: 16 or 32. `input_scale` is `scale-input-d`.
    tcgen05_mma=Instruction(
        "`tcgen05.mma`, also `.sp` and `.ws`.",
        {
            "d": "tmem",
            "a": "i64?",
            "a_tmem": "tmem?",
            "b": "i64",
            "descriptor": "i32",
            "accumulate": "i1",
            "metadata": "tmem?",
            "scale_a": "tmem?",
            "scale_b": "tmem?",
            "disabled_lanes": "i32*",
            "zero_columns": "i64?",
        },
        None,
        ("kind", *_GROUP, "scale_block", "input_scale", "weight_stationary", "collector", "ashift"),
        defaults={
            "scale_block": 32,
            "input_scale": 0,
            "weight_stationary": False,
            "collector": "",
            "ashift": False,
        },
    ),
    tcgen05_ld=Instruction(
        "`tcgen05.ld`", {"address": "tmem"}, "vector", _ACCESS, defaults=_ACCESS_DEFAULTS
    ),
    tcgen05_st=Instruction(
        "`tcgen05.st`",
        {"address": "tmem", "words": "vector"},
        None,
        _ACCESS,
        defaults=_ACCESS_DEFAULTS,
    ),
    tcgen05_cp=Instruction(
        "`tcgen05.cp`",
        {"address": "tmem", "source": "i64"},
        None,
        (*_GROUP, "copy_shape", "warps", "packing"),
        defaults={"warps": "", "packing": ""},
    ),
    tcgen05_commit=Instruction(
        "`tcgen05.commit`", {"barrier": "smem", "blocks": "i16?"}, None, _GROUP
    ),
    tcgen05_wait=Instruction("`tcgen05.wait::ld` or `::st`.", modifiers=("stores",)),
    tcgen05_fence=Instruction(
        "`tcgen05.fence::before_thread_sync` or `::after_thread_sync`.", modifiers=("after",)
    ),
    # The mbarrier is that of the block of rank `block`, which is either one of the pair; by
    # default, the thread's own. A multicast signals that half of each receiver's pair.
    tma_load_pair=Instruction(
        "`cp.async.bulk.tensor.cta_group::2` to shared memory.",
        {
            "dst": "smem",
            "barrier": "smem",
            "block": "i32?",
            "blocks": "i16?",
            "policy": "i64?",
            "map": "map",
            "coord": "i32*",
        },
    ),
)
register(
    Feature.TCGEN05_SHIFT,
    tcgen05_shift=Instruction("`tcgen05.shift.down`", {"address": "tmem"}, None, _GROUP),
)
register(
    Feature.TCGEN05_LOAD_REDUCE,
    tcgen05_ld_reduce=Instruction(
        "`tcgen05.ld.red`. The reduction is the result's last element.",
        {"address": "tmem"},
        "vector",
        ("access_shape", "half_offset", "operation", "element", "absolute", "propagate_nan"),
        defaults={"half_offset": 0, "absolute": False, "propagate_nan": False},
    ),
)
register(
    Feature.CLUSTER_LAUNCH_CONTROL,
    try_cancel=Instruction(
        "`clusterlaunchcontrol.try_cancel`",
        {"dst": "smem", "barrier": "smem"},
        None,
        ("multicast",),
    ),
    query_cancel=Instruction(
        "`clusterlaunchcontrol.query_cancel` of 16 bytes. Only `is_canceled` gives an `i1`.",
        {"response": "vector"},
        "integer",
        ("query",),
    ),
)
register(
    Feature.PACKED_F32,
    packed_f32=Instruction(
        "`add`, `sub`, `mul` or `fma` of `f32x2`, on vectors of two `f32`.",
        {"a": "vector", "b": "vector", "c": "vector?"},
        "vector",
        ("arithmetic", "rounding", "ftz"),
        pure=True,
        defaults={"rounding": "rn", "ftz": False},
    ),
    min_max3=Instruction(
        "`min` or `max` of three floats.",
        dict.fromkeys("abc", "f32"),
        "f32",
        ("operation", "ftz", "absolute", "propagate_nan"),
        pure=True,
        defaults={"ftz": False, "absolute": False, "propagate_nan": False},
    ),
)
# A pair of E2M1 is the low byte of its `i16`. Any other pair has a byte for each element.
register(
    Feature.NARROW_FLOATS,
    pack_narrow=Instruction(
        "`cvt` of two floats to E2M1, E2M3 or E3M2.",
        {"low": "f32", "high": "f32"},
        "i16",
        ("narrow_format",),
        pure=True,
    ),
    unpack_narrow=Instruction(
        "`cvt` of two E2M1, E2M3 or E3M2 to f16.",
        {"pair": "i16"},
        "i32",
        ("narrow_format",),
        pure=True,
    ),
    pack_ue8m0=Instruction(
        "`cvt.rz` or `cvt.rp` of two floats to UE8M0.",
        {"low": "f32", "high": "f32"},
        "i16",
        ("rounding", "saturate"),
        pure=True,
    ),
    unpack_ue8m0=Instruction("`cvt` of two UE8M0 to bf16.", {"pair": "i16"}, "i32", pure=True),
)
register(
    Feature.BYTE_MATRICES,
    ldmatrix_bytes=Instruction(
        "`ldmatrix.m16n16.trans` or `.m8n16`, of bytes or unpacking to them.",
        {"src": "smem"},
        "vector",
        ("matrix_shape", "packing"),
        defaults={"packing": ""},
    ),
    stmatrix_bytes=Instruction("`stmatrix.m16n8.trans.b8`", {"dst": "smem", "words": "vector"}),
)
# C is four `f32`, or two `i32` that hold f16. `selectors` is byte-id-a, thread-id-a, byte-id-b and
# thread-id-b, which are all 0 if it is empty.
register(
    Feature.MMA_SYNC_F8F6F4,
    mma_narrow=Instruction(
        "`mma.sync` of the kinds f8f6f4, mxf8f6f4, mxf4 and mxf4nvf4.",
        {
            **dict.fromkeys("abc", "vector"),
            "scale_a": "i32?",
            "scale_b": "i32?",
            "selectors": "i16*",
        },
        "vector",
        ("kind", "a_format", "b_format", "scale_format", "scale_block"),
        defaults={"scale_format": "", "scale_block": 32},
    ),
)
