"""An MMA's operand in shared memory, as wgmma's and tcgen05's descriptors see it."""

from __future__ import annotations

from typing import Any

from cute.core.layout import Layout
from cute.tile.analysis import views
from cute.tile.analysis.mma_tiling import K_AXES, tiling_of
from cute.tile.ir.graph import Node
from cute.tile.lowering.emitter import Emitter


class SharedMatrix:
    """`tile` is the layout of one instruction's part: `rows` along M or N, by one step of K."""

    def __init__(self, mma: Node, gpu: Emitter, name: str, rows: int) -> None:
        atom, window = tiling_of(mma).atom, views.window_of(mma[name])
        assert atom and window
        self.array, self._window, self._k_axis, self._k = (
            gpu[window.root],
            window,
            K_AXES[name],
            atom.depth_of_a if name == "a" else atom.k,
        )
        shared, k = self.array.layout, self._k
        self.k_bytes = k * shared.item
        self.swizzle, panel, next_panel = shared.swizzle, shared.panel, shared.panel * shared.rows
        self.major = "K" if window.axes[self._k_axis] == shared.axis else "MN"
        if self.major == "K":
            inside = min(panel, k)
            self.tile = Layout((rows, (inside, k // inside)), (panel, (1, next_panel)))
        else:
            self.tile = Layout(((panel, rows // panel), k), ((1, next_panel), panel))

    def offset(self, row: Any, step: int) -> Any:
        """The byte offset, before the swizzle, of the part at that row and step of K."""
        at = [row, step * self._k] if self._k_axis else [step * self._k, row]
        return self.array.layout.unswizzled(self._window.source_of(at))
