"""The fit-tensor-memory pass.

Tensor memory is as large as the register file, but it also holds each computed A, and an MMA of 64
rows leaves half of its lanes unused. So a kernel that fits Hopper's registers may not fit there.
"""

from __future__ import annotations

from cute.dialects.ir.builder import current
from cute.errors import ArchitectureError
from cute.tile.analysis.mma_tiling import tiling_of
from cute.tile.backend import TileBackend
from cute.tile.backends.nvidia.backend import Nvidia
from cute.tile.backends.nvidia.tensor_memory import COLUMNS, allocate_tensor_memory, columns_of
from cute.tile.ir.editing import copy_of
from cute.tile.ir.graph import Kernel
from cute.tile.passes.select_mma import best_tiling

_OPERANDS = 3
"""A, B and the accumulator. An MMA that has more is block-scaled, which mma.sync cannot be here."""


def fit_tensor_memory(kernel: Kernel, backend: TileBackend) -> None:
    """Move the widest GEMMs to mma.sync, until the others fit in tensor memory."""
    mmas = [each for each in kernel.ops("tile.mma") if tiling_of(each).is_async]
    movable = [each for each in mmas if len(each.operands) == _OPERANDS]
    movable.sort(key=lambda each: columns_of(each.result))
    while movable and not _fits(kernel, backend):
        (mma := movable.pop()).set_location()
        split, mma.named["split"] = mma["split"], ()
        best = best_tiling(mma, Nvidia(current().target), by_rows=len(mmas) > 1)
        mma.named |= {"atom": str(best.atom), "split": best.split} if best else {"split": split}


def _fits(kernel: Kernel, backend: TileBackend) -> bool:
    """Later passes decide which fragments are live together, so they are tried on a copy."""
    mmas = (each for each in kernel.ops("tile.mma") if tiling_of(each).is_async)
    if sum(columns_of(x) for mma in mmas for x in mma.operands if x is not mma["b"]) <= COLUMNS:
        return True
    passes, trial = list(backend.passes()), copy_of(kernel)
    for run in passes[passes.index(fit_tensor_memory) + 1 : passes.index(allocate_tensor_memory)]:
        run(trial, backend)
        trial.reindex()
    try:
        allocate_tensor_memory(trial, backend)
    except ArchitectureError:
        return False
    return True
