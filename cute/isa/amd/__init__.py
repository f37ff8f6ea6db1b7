"""AMD's targets, instructions and families of atoms. Importing them registers them."""

from cute.isa.amd import instructions, targets  # noqa: F401
