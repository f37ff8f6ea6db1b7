"""The steps of pointing TMA descriptors at one tensor after another, as a grouped GEMM does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from cute import arch
from cute.arch.operands import immediate
from cute.atom.base import expect
from cute.atom.copy import CopyAtom
from cute.core.numeric import Int64
from cute.core.tensor import AddressSpace, Tensor
from cute.dialects.ir.control import only_if
from cute.dialects.ir.handles import Pointer
from cute.errors import ArgumentError
from cute.isa.nvidia.tma import MAP_ALIGNMENT, MAP_BYTES
from cute.nvgpu import cpasync
from cute.tensor import check_pointer, make_ptr
from cute.typing import Int


class TensorMapUpdateMode(Enum):
    """Where a descriptor is edited: in place, or in shared memory, from which it is then copied."""

    GMEM = "gmem"
    SMEM = "smem"


def _is_warp(warp_id: Any) -> Any:
    return arch.make_warp_uniform(arch.warp_idx()) == warp_id


@dataclass(frozen=True)
class TensorMapManager:
    """Points TMA descriptors at one tensor after another, as a grouped GEMM needs.

    Each block needs its own copy of each descriptor, in global memory.

    Args:
        tensormap_update_mode: Where the descriptors are edited.
        bytes_per_tensormap: The size of a descriptor, which must be 128.
    """

    tensormap_update_mode: TensorMapUpdateMode
    bytes_per_tensormap: int

    def __post_init__(self) -> None:
        expect(self.tensormap_update_mode, TensorMapUpdateMode, "TensorMapUpdateMode")
        immediate(self.bytes_per_tensormap, "bytes_per_tensormap", range(MAP_BYTES, MAP_BYTES + 1))

    def get_tensormap_ptr(
        self, ptr: Pointer, address_space: AddressSpace = AddressSpace.gmem
    ) -> Pointer:
        """Turn a pointer into the address of a descriptor.

        Args:
            ptr: A pointer into global memory, aligned to 64 bytes.
            address_space: The result's space: `AddressSpace.gmem` or `AddressSpace.generic`.

        Returns:
            A pointer for the other methods, and for the `tma_desc_ptr` of `cute.copy`.
        """
        spaces = (AddressSpace.gmem, AddressSpace.generic)
        if check_pointer(ptr, "`ptr`").memspace not in spaces or address_space not in spaces:
            raise ArgumentError(
                f"TMA cannot read a descriptor at {ptr}, as {address_space}",
                fix="keep it in global memory, and ask for AddressSpace.gmem or generic.",
            )
        return make_ptr(Int64, ptr.toint(), address_space, assumed_align=MAP_ALIGNMENT)

    def init_tensormap_from_atom(self, copy_atom: CopyAtom, dst_ptr: Pointer, warp_id: Int) -> None:
        """Copy an atom's descriptor to where it will be edited.

        Args:
            copy_atom: A TMA atom.
            dst_ptr: The destination, in global or shared memory.
            warp_id: The index of the warp that does the work.
        """
        with only_if(_is_warp(warp_id)), arch.elect_one():
            cpasync.copy_tensormap(copy_atom, dst_ptr)
        arch.sync_warp()

    def fence_tensormap_initialization(self) -> None:
        """Order those copies before the block's edits."""
        arch.fence_acq_rel_cta()

    def update_tensormap(
        self,
        tensor_gmem: Sequence[Tensor],
        tma_copy_atom: Sequence[CopyAtom],
        tensormap_gmem_ptr: Sequence[Pointer],
        warp_id: Int,
        tensormap_smem_ptr: Sequence[Pointer] = (),
    ) -> None:
        """Point each descriptor at its tensor, and release it.

        The warp first waits for its TMA stores. Each sequence has one item for each descriptor.

        Args:
            tensor_gmem: The new tensors.
            tma_copy_atom: The atoms that the descriptors were copied from.
            tensormap_gmem_ptr: The descriptors in global memory.
            warp_id: The index of the warp that does the work.
            tensormap_smem_ptr: Their copies in shared memory, which only the `SMEM` mode uses.
        """
        is_staged = self.tensormap_update_mode is TensorMapUpdateMode.SMEM
        places = tensormap_smem_ptr if is_staged else tensormap_gmem_ptr
        counts = [len(each) for each in (tensor_gmem, tma_copy_atom, tensormap_gmem_ptr, places)]
        if len(set(counts)) > 1:
            raise ArgumentError(
                f"the tensors, atoms and pointers come in different numbers: {counts}",
                fix="pass tuples with one item for each descriptor.",
            )

        def edit() -> None:
            for atom, tensor, place in zip(tma_copy_atom, tensor_gmem, places, strict=True):
                cpasync.update_tma_descriptor(atom, tensor, place)

        with only_if(_is_warp(warp_id)):
            if is_staged:
                edit()
            with arch.elect_one():
                arch.cp_async_bulk_commit_group()
                arch.cp_async_bulk_wait_group(0, read=True)
            arch.sync_warp()
            if is_staged:
                for published, place in zip(tensormap_gmem_ptr, places, strict=True):
                    cpasync.cp_fence_tma_desc_release(published, place)
            else:
                edit()
                arch.sync_warp()
                cpasync.fence_tma_desc_release()

    def fence_tensormap_update(self, tensormap_ptr: Pointer) -> None:
        """Acquire an updated descriptor. The warp that copies with it calls this first.

        Args:
            tensormap_ptr: The descriptor in global memory.
        """
        cpasync.fence_tma_desc_acquire(tensormap_ptr)
