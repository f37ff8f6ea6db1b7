"""Jit, compiled and exported functions as operations inside `jax.jit`."""

from cute.jax.operators import custom_op

__all__ = ["custom_op"]
