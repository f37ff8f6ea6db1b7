"""The select-mma pass."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from cute.core.numeric import DType
from cute.dialects.ir.builder import current
from cute.errors import LayoutError
from cute.tile.analysis import views
from cute.tile.analysis.mma_tiling import MmaTiling
from cute.tile.backend import TileBackend
from cute.tile.ir.editing import arguments_of, redefine
from cute.tile.ir.graph import Kernel, Node
from cute.tile.ir.register_layout import Shape

_ALONG_AN_AXIS = ("tile.reduce", "tile.generic_reduce", "tile.scan", "tile.sort")
_NARROW = 16
"""With so few columns and A in registers, a synchronous MMA is quicker: it interleaves with the
ops that make A."""


def select_mma(kernel: Kernel, backend: TileBackend) -> None:
    """Choose the instruction for each GEMM, and split its work among the warps."""
    gemms = kernel.ops("tile.gemm")
    by_rows = len(gemms) > 1 or bool(kernel.ops(*_ALONG_AN_AXIS))
    for gemm in gemms:
        gemm.set_location()
        best = best_tiling(gemm, backend, by_rows=by_rows)
        chosen = {"atom": str(best.atom), "split": best.split} if best else {"split": (1, 1)}
        redefine(gemm, "tile.mma", **{**arguments_of(gemm), "atom": "", **chosen})
    for gemm in kernel.ops("tile.sparse_gemm"):
        shape = (*gemm.result.shape, gemm["b"].shape[0])
        if not (best := backend.sparse_tiling(gemm["a"].dtype, shape, gemm.threads, gemm["split"])):
            gemm.set_location()
            raise LayoutError(
                f"this target has no sparse MMA for {gemm.result}", fix="trace the kernel for it."
            )
        chosen = {"atom": str(best.atom), "split": best.split}
        redefine(gemm, "tile.mma", **arguments_of(gemm) | chosen)


def has_tensor_cores(backend: TileBackend, a: DType, b: DType, c: DType) -> bool:
    """Whether the target has an MMA for these types."""
    return any(backend.mma_candidates(a, b, c, _NARROW))


def tilings(gemm: Node, backend: TileBackend, shape: Shape) -> Iterator[MmaTiling]:
    """The ways to run `gemm` on the tensor cores, if its M, N and K were `shape`."""
    (m, n, k), threads = shape, gemm.threads
    (a, b, c), warp_size = (each.dtype for each in gemm.operands), current().target.warp_size
    warps = threads // warp_size
    counts = [count for count in range(1, warps + 1) if warps % count == 0]
    for across in (count for count in counts if n % count == 0):
        for down, atom in product(counts, list(backend.mma_candidates(a, b, c, n // across))):
            split = (down * atom.threads // warp_size, across)
            divides = m % (down * atom.m) == n % (across * atom.n) == k % atom.k == 0
            if divides and warps % (split[0] * split[1]) == 0 and gemm["split"] in ((), split):
                yield MmaTiling((m, n, k), threads, atom, (down, across))


def best_tiling(gemm: Node, backend: TileBackend, *, by_rows: bool) -> MmaTiling | None:
    """With `by_rows`, whole rows stay in a warp if they can, for a reduction or another GEMM."""
    is_computed = views.root_of(gemm["a"]).node.name in ("tile.pointwise", "tile.regroup")
    wants_async = not (is_computed and gemm.result.shape[1] <= _NARROW)

    def merit(each: MmaTiling) -> tuple[int, ...]:
        assert each.atom
        (m, n, _), (down, across) = each.shape, each.split
        shape = down if by_rows or each.is_async else -(m // down + n // across)
        rows = each.atom.m if each.is_async else 0
        return (
            each.busy_threads,
            each.is_async == wants_async,
            rows,
            shape,
            each.atom.n,
            each.atom.k,
        )

    whole = (*gemm.result.shape, gemm["a"].shape[1])
    best = max(tilings(gemm, backend, whole), key=merit, default=None)
    if best is None and gemm["split"]:
        raise LayoutError(
            f"the tensor cores cannot split {gemm.result} among {gemm['split']} warps",
            fix="leave `warps` out; it is only for types that the tensor cores multiply.",
        )
    return best
