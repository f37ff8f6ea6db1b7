"""AMD's targets, instructions and families of atoms. Importing them registers them."""

from cute.isa.amd import instructions, mma, targets  # noqa: F401
