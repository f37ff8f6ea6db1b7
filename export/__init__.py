"""Ahead-of-time bundles: native code that runs with neither a compiler nor this package."""

from cute.export.loading import LoadedFunction, load
from cute.export.manifest import FORMAT_VERSION
from cute.export.saving import save

__all__ = ["FORMAT_VERSION", "LoadedFunction", "load", "save"]
