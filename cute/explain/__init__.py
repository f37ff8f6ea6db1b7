"""What a compiled function will ask of a GPU, worked out with none."""

from cute.explain.report import Report

__all__ = ["Report"]
