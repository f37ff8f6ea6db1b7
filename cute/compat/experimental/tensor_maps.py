"""`cutlass.experimental.cuda`: TMA descriptors that a program spells out itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from math import prod
from typing import Any

from cute.compat.experimental.descriptors import Tcgen05SmemSwizzle
from cute.core.layout import Layout, as_layout
from cute.core.numeric import DType, Int32, Int64, Uint8
from cute.core.tensor import AddressSpace, Tensor
from cute.dialects.ir import handles
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.packing import pack
from cute.dialects.ir.types import text_of
from cute.errors import ArgumentError, LayoutError
from cute.isa.nvidia import tma
from cute.isa.nvidia.shared_tiles import UNIT
from cute.isa.target import Feature
from cute.tensor import make_ptr

__all__ = [
    "TensorMap",
    "TensorMapDataFormat",
    "TensorMapSwizzle",
    "create_tensor_map_tiled",
    "create_tensor_map_tiled_from_view",
]


class TensorMapSwizzle(Enum):
    """Each is the bytes of a row and of an atom."""

    none = UNIT, UNIT
    s32b = 32, UNIT
    s64b = 64, UNIT
    s128b = 128, UNIT
    s128b_atom_32b = 128, 32

    def to(self, kind: type[Tcgen05SmemSwizzle]) -> Tcgen05SmemSwizzle:
        return kind["NONE" if self.name == "none" else f"SWIZZLE_{self.name[1:].upper()}"]


class TensorMapDataFormat(Enum):
    """How elements of under 8 bits lie in shared memory: packed, or padded to 16 bytes."""

    B4X16 = ""
    B4X16_P64 = "b4x16_p64"
    B6X16_P32 = "b6x16_p32"


@dataclass(frozen=True)
class TensorMap:
    """Packed 4-bit elements are described to TMA as bytes: `per_byte` is 2 for those, else 1."""

    handle: handles.TensorMap
    dtype: DType
    swizzle: TensorMapSwizzle
    per_byte: int

    def get_ptr(self) -> TensorMap:
        return self

    def global_tx_bytes(self) -> int:
        """What one load adds to its mbarrier's count."""
        return prod(self.handle.type.box) * self.per_byte * self.dtype.width // 8

    def box_at(self, coordinates: Sequence[Any]) -> dict[str, Any]:
        """The operands `map` and `coord` of a copy."""
        if len(coordinates) != (rank := len(self.handle.type.box)):
            raise ArgumentError(
                f"a TMA descriptor of {rank} dimensions is given {len(coordinates)} coordinates",
                fix="give one for each, the contiguous one first.",
            )
        first, *rest = map(Int32, coordinates)
        scaled = first // self.per_byte, *rest
        return {"map": self.handle.value, "coord": [value_of(each, Int32) for each in scaled]}


def _check_box(kind: tma.TensorMapType, element_bytes: int) -> None:
    row = kind.box[0] * element_bytes
    fits_swizzle = kind.row_bytes in (UNIT, row) and row % UNIT == 0
    if not fits_swizzle or not all(0 < each <= tma.MAX_BOX_EXTENT for each in kind.box):
        raise LayoutError(
            f"TMA cannot move the box {kind.box}, whose rows have {row} bytes",
            fix=f"keep each extent within {tma.MAX_BOX_EXTENT}, and make a row as long as the "
            f"swizzle's, or with no swizzle a multiple of {UNIT} bytes.",
        )


def _describe(
    address: Any,
    dtype: DType,
    extents: Sequence[Any],
    byte_strides: Sequence[Any],
    box: Sequence[int],
    swizzle: TensorMapSwizzle,
    tma_format: TensorMapDataFormat | None,
) -> TensorMap:
    builder = current()
    builder.check_on_host("a TMA descriptor's creation")
    builder.target.check("TMA", Feature.TMA)
    if not len(extents) == len(box) == len(byte_strides) + 1:
        raise ArgumentError(
            f"a TMA descriptor has {len(extents)} extents, {len(byte_strides)} strides and a box "
            f"of {len(box)} dimensions",
            fix="give the box an extent for each dimension, and each but the first a stride.",
        )
    padded = {4: "b4x16_p64", 6: "b6x16_p32"}.get(dtype.width, "")
    packing = padded if tma_format is None else tma_format.value
    if packing != padded and (packing or dtype.width != 4):
        raise ArgumentError(f"TMA cannot move {dtype} as {tma_format}", fix="leave the format out.")
    per_byte, stored = 2 if padded and not packing else 1, Uint8 if padded else dtype
    kind = tma.TensorMapType((box[0] // per_byte, *box[1:]), *swizzle.value, packing)
    _check_box(kind, size := stored.memory_bits // 8)
    strides = (1, *(each // size for each in byte_strides))
    view = Layout((extents[0] // per_byte, *extents[1:]), strides)
    tensor = Tensor(make_ptr(stored, address, AddressSpace.gmem, assumed_align=UNIT), view)
    tma.check_addressable(tensor.iterator.type, view)
    made = builder.emit("cute.make_tensor_map", text_of(kind), tensor=pack(tensor))
    return TensorMap(handles.TensorMap(made, kind), dtype, swizzle, per_byte)


def _wide(x: Any) -> Any:
    return x if isinstance(x, int) else Int64(x)


def create_tensor_map_tiled(
    global_address: Any,
    dtype: DType,
    global_dims: Sequence[Any],
    global_strides: Sequence[Any],
    box_dims: Sequence[int],
    *,
    swizzle: TensorMapSwizzle = TensorMapSwizzle.none,
    tma_format: TensorMapDataFormat | None = None,
) -> TensorMap:
    """The contiguous dimension comes first. The others have `global_strides`, in 16-byte units."""
    strides = [_wide(each) * UNIT for each in global_strides]
    return _describe(global_address, dtype, global_dims, strides, box_dims, swizzle, tma_format)


def create_tensor_map_tiled_from_view(
    view: Tensor,
    box_dims: Sequence[int],
    *,
    stride_order: Sequence[int] | None = None,
    swizzle: TensorMapSwizzle = TensorMapSwizzle.none,
    tma_format: TensorMapDataFormat | None = None,
) -> TensorMap:
    """`box_dims` and `stride_order` follow the tensor's modes. Order 0 is the contiguous one."""
    pairs, dtype = as_layout(view.layout).leaves(), view.element_type
    order = stride_order or [stride for _, stride in pairs]
    if not all(isinstance(each, int) for each in order):
        order = range(len(pairs))[:: 1 if isinstance(order[0], int) and order[0] == 1 else -1]
    modes = sorted(range(len(pairs)), key=order.__getitem__)
    extents, (step, *strides) = zip(*(pairs[mode] for mode in modes), strict=True)
    if not isinstance(step, int) or step != 1 or len(box_dims) != len(pairs):
        raise LayoutError(
            f"TMA cannot move a box {tuple(box_dims)} of {view.layout} along its mode {modes[0]}",
            fix="give an extent for each mode, and a `stride_order` whose 0 has the stride 1.",
        )
    in_bytes = [_wide(each) * dtype.width // 8 for each in strides]
    box = [box_dims[mode] for mode in modes]
    return _describe(view.iterator.toint(), dtype, extents, in_bytes, box, swizzle, tma_format)
