"""The enumerations that the primitives take. A member's name, as a string, does as well."""

from __future__ import annotations

from enum import Enum
from types import SimpleNamespace

_MEMBERS = {
    "CTAGroup": "CTA_1 CTA_2",
    "MBarrierScope": "CTA CLUSTER",
    "MBarrierWait": "TRY TEST",
    "MMABlockScaleKind": "MXF8F6F4 MXF4 MXF4NVF4",
    "MMALayout": "ROW COL",
    "MemOrder": "RELAXED ACQUIRE RELEASE",
    "MemScope": "CTA CLUSTER GPU SYS",
    "Proxy": "ASYNC ASYNC_GLOBAL ASYNC_SHARED",
    "SetMaxRegisterAction": "INCREASE DECREASE",
    "SharedSpace": "shared_cta shared_cluster",
    "StoreShape": "M8N8 M16N8",
    "Tcgen05CpSrcFormat": "B6X16_P32 B4X16_P64",
    "Tcgen05Fence": "BEFORE_THREAD_SYNC AFTER_THREAD_SYNC",
    "Tcgen05LdStShape": "SHAPE_32X32B SHAPE_16X64B SHAPE_16X128B SHAPE_16X256B SHAPE_16X32BX2",
    "Tcgen05MMABlockScale": "DEFAULT BLOCK16 BLOCK32",
    "Tcgen05MMACollectorOp": "DISCARD LASTUSE FILL USE",
    "Tcgen05MMAKind": "F16 TF32 F8F6F4 I8",
    "Tcgen05Wait": "LOAD STORE",
}
globals().update({name: Enum(name, members, module=__name__) for name, members in _MEMBERS.items()})

S2TCopyMode = SimpleNamespace(
    S2T_128x256b=("128x256b", None),
    S2T_128x128b=("128x128b", None),
    S2T_4x256b=("4x256b", None),
    S2T_32x128b_WARPX4=("32x128b", "warpx4"),
    S2T_64x128b_WARPX2_01_23=("64x128b", "warpx2_01_23"),
    S2T_64x128b_WARPX2_02_13=("64x128b", "warpx2_02_13"),
)
"""The `shape` and the `multicast` of each form of `tcgen05_cp`."""

__all__ = ["S2TCopyMode"]
__all__ += _MEMBERS
