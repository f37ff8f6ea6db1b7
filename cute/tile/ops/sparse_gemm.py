"""A GEMM with a 2:4 sparse operand, as traced."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import Float32, Int32, Uint16
from cute.tile.backends.cpu import sweeps
from cute.tile.backends.cpu.loops import sweep
from cute.tile.backends.cpu.values import Array, Splat, extents
from cute.tile.ir.definition import TileOp, define
from cute.tile.ir.graph import Node
from cute.tile.ir.register_layout import Coordinates
from cute.tile.ops.gemm import OPERANDS


@define("tile.sparse_gemm", OPERANDS | {"metadata": "tile"}, "tile", {"split": tuple}, pure=True)
class SparseGemm(TileOp):
    """`a @ b + acc`, where `a` has two elements of each four, and `metadata` their positions."""

    def lower_on_cpu(self, node: Node, cpu: Any) -> Array:
        from cute.tile.backends.cpu.gemm import converted, multiply  # Slow to import.

        (m, n), k, space = node.result.shape, node["b"].shape[0], cpu.space
        values, acc = (
            sweeps.stored(space, converted(cpu.view(x), Float32), extents(x.shape), None)
            for x in (node["a"], node["acc"])
        )
        words = sweeps.stored(space, cpu.view(node["metadata"]), node["metadata"].shape, None)
        dense = sweeps.stored(space, Splat(Float32(0)), (m, k), None)

        def place(at: Coordinates, _: int) -> None:
            row, number = at
            word = Int32(sweeps.read(words([row, number // 8]), Uint16))
            column = number // 2 * 4 + (word >> Int32(number % 8 * 2) & 3)
            sweeps.write(dense([row, column]), sweeps.read(values(at), Float32))

        sweep((m, k // 2), None, 1, place)
        multiply(space, acc, dense, cpu.view(node["b"]), acc, (m, n, k))
        return acc
