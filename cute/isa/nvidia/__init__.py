"""NVIDIA's targets, instructions and families of atoms. Importing them registers them."""

from cute.isa.nvidia import copy, instructions, mma, shared_tiles, targets  # noqa: F401
