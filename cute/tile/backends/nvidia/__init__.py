"""The back ends of the tile compiler for NVIDIA GPUs."""
