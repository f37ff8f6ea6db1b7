"""NVIDIA's targets and instructions."""

from cute.isa.nvidia import targets  # noqa: F401  (they register themselves)
