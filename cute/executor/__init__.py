"""The CPU executor: a scheduler for GPU threads, a model of each instruction, and the checker.

It is written in the traced language, compiled to machine code once, and kept on disk.
"""

from cute.executor.checking import checking, is_checking
from cute.executor.external_memory import register_memory
from cute.executor.loading import address_of

__all__ = ["address_of", "checking", "is_checking", "register_memory"]
