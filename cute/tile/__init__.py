"""The block-level language: write a kernel with whole tiles, and the compiler lays them out."""

from cute.dialects.ir.vectors import where
from cute.tile.memory import (
    SharedTile,
    aligned,
    atomic_add,
    atomic_max,
    atomic_min,
    load,
    shared,
    store,
)
from cute.tile.operations import (
    all_gather,
    from_threads,
    gemm,
    iota,
    maximum,
    minimum,
    pin,
    pipelined,
    print,
    to_threads,
    zeros,
)
from cute.tile.values import Tile, full

__all__ = [
    "SharedTile",
    "Tile",
    "aligned",
    "all_gather",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "from_threads",
    "full",
    "gemm",
    "iota",
    "load",
    "maximum",
    "minimum",
    "pin",
    "pipelined",
    "print",
    "shared",
    "store",
    "to_threads",
    "where",
    "zeros",
]
