"""Deciding, for a whole kernel, where each tile lives and how it moves. Nothing here emits code."""
