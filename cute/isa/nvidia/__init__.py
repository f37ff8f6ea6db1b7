"""NVIDIA's targets, instructions and families of atoms. Importing them registers them."""

from cute.isa.nvidia import blackwell, copy, instructions, mma, shared_tiles, targets  # noqa: F401
