"""Checking and timing kernels."""

from cute.testing.checks import assert_, checked
from cute.testing.conversion import convert
from cute.testing.timing import JitArguments, benchmark, get_workspace_count

__all__ = ["JitArguments", "assert_", "benchmark", "checked", "convert", "get_workspace_count"]
