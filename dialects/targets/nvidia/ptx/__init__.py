"""Lowering of each `isa` op to NVVM or PTX. Nothing else in the package writes PTX."""

from cute.dialects.targets.nvidia.ptx import blackwell, numbers, tensor_maps, threads  # noqa: F401  (they register their rules)
from cute.dialects.targets.nvidia.ptx.assembly import assembly, fields_of, lower
from cute.dialects.targets.nvidia.ptx.copies import hinted_load, hinted_store
from cute.dialects.targets.nvidia.ptx.linkage import declare_symbols
from cute.dialects.targets.nvidia.ptx.mmas import accumulator_registers, wgmma

__all__ = [
    "accumulator_registers",
    "assembly",
    "declare_symbols",
    "fields_of",
    "hinted_load",
    "hinted_store",
    "lower",
    "wgmma",
]
