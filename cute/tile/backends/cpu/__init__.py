"""Lowering a kernel that has only tiles to loops over the CPU's vectors."""
