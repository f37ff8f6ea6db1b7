"""The one op of CuTe DSL's `cute_nvgpu` dialect that programs use: a TMA load of any tile."""

from __future__ import annotations

from typing import Any, NamedTuple

from cute.atom.copy import CopyAtom
from cute.core import modes
from cute.core.layout import Shaped
from cute.nvgpu import cpasync

__all__ = ["CopyBulkTensorTileG2SNonExecTrait", "atom_make_non_exec_tiled_tma_load"]


class _Operand(NamedTuple):
    """Stands for the SSA value of a tensor or a layout, which only the op here takes."""

    of: Any


def atom_make_non_exec_tiled_tma_load(
    gmem: _Operand, smem_layout: _Operand, cta_v_map: Any, op: Any, num_multicast: int = 1
) -> list[Any]:
    """`cta_v_map` is the tile, as it is cut from the identity layout of the tensor's shape."""
    shared, tile = (modes.group_modes(each, 0) for each in (smem_layout.of, cta_v_map))
    return [*cpasync.make_tiled_tma_atom(op, gmem.of, shared, tile, num_multicast)]


def CopyBulkTensorTileG2SNonExecTrait(atom: CopyAtom) -> CopyAtom:
    return atom


_make_atom = CopyAtom.__init__


def _from_trait(self: CopyAtom, op: Any, kind: Any, *rest: Any) -> None:
    given = (kind.type, kind.tensor_map, kind.dimensions) if isinstance(kind, CopyAtom) else (kind,)
    _make_atom(self, op, *given, *rest)


MEMBERS: dict[type, dict[str, Any]] = {
    Shaped: {"value": property(_Operand)},
    CopyAtom: {"__init__": _from_trait},
    **{
        op: {"_to_ir": lambda self: self}
        for op in (cpasync.CopyBulkTensorTileG2SOp, cpasync.CopyBulkTensorTileG2SMulticastOp)
    },
}
