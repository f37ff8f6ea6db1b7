"""Atoms, which pair an instruction with its thread-value layouts, and their tilings."""

from cute.atom.base import Atom
from cute.atom.copy import (
    CacheEvictionPriority,
    CopyAtom,
    ThrCopy,
    TiledCopy,
    make_atom,
    make_copy_atom,
    make_cotiled_copy,
    make_tiled_copy,
    make_tiled_copy_A,
    make_tiled_copy_B,
    make_tiled_copy_C,
    make_tiled_copy_C_atom,
    make_tiled_copy_D,
    make_tiled_copy_S,
    make_tiled_copy_tv,
)
from cute.atom.mma import MmaAtom, ThrMma, TiledMma, make_mma_atom, make_tiled_mma

__all__ = [
    "Atom",
    "CacheEvictionPriority",
    "CopyAtom",
    "MmaAtom",
    "ThrCopy",
    "ThrMma",
    "TiledCopy",
    "TiledMma",
    "make_atom",
    "make_copy_atom",
    "make_cotiled_copy",
    "make_mma_atom",
    "make_tiled_copy",
    "make_tiled_copy_A",
    "make_tiled_copy_B",
    "make_tiled_copy_C",
    "make_tiled_copy_C_atom",
    "make_tiled_copy_D",
    "make_tiled_copy_S",
    "make_tiled_copy_tv",
    "make_tiled_mma",
]
