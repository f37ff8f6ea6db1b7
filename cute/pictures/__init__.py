"""Pictures of layouts, swizzles, copies and MMAs, for a terminal, a notebook or a file."""

from cute.pictures.drawing import picture
from cute.pictures.result import Picture

__all__ = ["Picture", "picture"]
