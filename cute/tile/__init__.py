"""The block-level language: write a kernel with whole tiles, and the compiler lays them out."""

from cute.dialects.ir.vectors import where
from cute.tile.arithmetic import mean, mul_hi, sigmoid
from cute.tile.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exch,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
)
from cute.tile.convolution import im2col
from cute.tile.declared_alignment import aligned
from cute.tile.joining import concatenate, flip, histogram, split, stack, take_along_axis
from cute.tile.matmul import gemm
from cute.tile.memory import (
    SharedTile,
    load,
    shared,
    store,
)
from cute.tile.operations import (
    all_gather,
    from_threads,
    in_registers,
    iota,
    maximum,
    minimum,
    pin,
    pipelined,
    print,
    to_threads,
    zeros,
)
from cute.tile.random import philox, rand, randint, randn
from cute.tile.roles import role
from cute.tile.scalar_functions import cumprod, cumsum, elementwise, inline_ptx, reduce, scan
from cute.tile.sorting import argsort, sort, topk
from cute.tile.values import Tile, full

__all__ = [
    "SharedTile",
    "Tile",
    "aligned",
    "all_gather",
    "argsort",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_exch",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "concatenate",
    "cumprod",
    "cumsum",
    "elementwise",
    "flip",
    "from_threads",
    "full",
    "gemm",
    "histogram",
    "im2col",
    "in_registers",
    "inline_ptx",
    "iota",
    "load",
    "maximum",
    "mean",
    "minimum",
    "mul_hi",
    "philox",
    "pin",
    "pipelined",
    "print",
    "rand",
    "randint",
    "randn",
    "reduce",
    "role",
    "scan",
    "shared",
    "sigmoid",
    "sort",
    "split",
    "stack",
    "store",
    "take_along_axis",
    "to_threads",
    "topk",
    "where",
    "zeros",
]
