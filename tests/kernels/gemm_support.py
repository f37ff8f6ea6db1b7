"""What the tests of the GEMMs share."""

import pytest
import torch

import cute
from cute.kernels import variants
from cute.kernels.matmul import heuristics
from cute.kernels.matmul.config import Tiling

TOLERANCE = {torch.bfloat16: 3e-3, torch.float16: 4e-4, torch.float32: 2e-6}

only_on_a_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def matrix(device):
    def make(*shape, order="row", dtype=torch.bfloat16, multiple=1):
        """Random, in a buffer whose leading dimension is rounded up to `multiple`."""
        *batch, rows, columns = shape
        if order == "column":
            return make(*batch, columns, rows, dtype=dtype, multiple=multiple).mT
        padded = torch.randn(*batch, rows, cute.round_up(columns, multiple), device=device)
        return padded.to(dtype)[..., :columns]

    return make


@pytest.fixture
def tiled(monkeypatch):
    """Sets the tiles and few multiprocessors, so that small arrays take the paths of large ones."""

    def use(shape, *, transposed=False, cluster=(1, 1), multiprocessors=4, split=False, rows=0):
        def choose(problem, machine):
            few = machine._replace(multiprocessors=multiprocessors)
            config = heuristics.configured(problem.kind, few, shape, transposed, cluster)
            config = config._replace(takes_rows=bool(rows))
            splits = list(
                filter(None, heuristics.splits(problem, Tiling(config, rows=rows).as_run))
            )
            config = config._replace(group_m=2 * cluster[0])
            return Tiling(config, splits[-1] if split else None, rows)

        variants.clear_caches()
        monkeypatch.setattr(heuristics, "choose", choose)

    yield use
    variants.clear_caches()


def check(result, exact, tolerance=None):
    assert result.shape == exact.shape
    # A handful of elements does not average its rounding errors out.
    limit = (tolerance or TOLERANCE[result.dtype]) * (1 if exact.numel() > 100 else 2)
    assert (result.double() - exact).norm() <= limit * exact.norm()


def matmul_f64(a, b):
    return a.double() @ b.double()
