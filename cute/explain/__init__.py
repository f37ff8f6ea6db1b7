"""A static report of the GPU resources and memory traffic of a compiled function."""

from cute.explain.report import Report

__all__ = ["Report"]
