"""Tuning a kernel of the tile layer."""

import pytest
import torch

import cute
from cute import tile
from tests.autotune.support import THREADS, verdicts
from tests.tile.support import numbers


@cute.kernel
def matmul_kernel(a, b, c, size: cute.Constexpr, stages: cute.Constexpr, first: cute.Constexpr):
    acc = tile.zeros((size, size))
    for k in tile.pipelined(first, cute.ceil_div(a.shape[1], 128), stages=stages):
        left = tile.load(a, (0, 128 * k), (size, 128))
        acc = tile.gemm(left, tile.load(b, (128 * k, 0), (128, size)), acc)
    tile.store(c, acc)


@cute.jit
def matmul(
    a, b, c, size: cute.Constexpr = 64, stages: cute.Constexpr = 2, first: cute.Constexpr = 0
):
    matmul_kernel(*map(tile.aligned, (a, b, c)), size, stages, first).launch(grid=1, block=128)


def test_tiles_that_do_not_fit_or_are_wrong_are_dropped(device):
    def reference(a, b, c):
        return a.float() @ b.float()

    candidates = [{"first": 1}, {"stages": 16}, {"size": 1024}, {}]
    tuned = cute.autotune(candidates, reference=reference, executor=THREADS)(matmul)
    a, b, c = (x.to(device) for x in (numbers(40, 136), numbers(136, 48), torch.zeros(40, 48)))
    with pytest.warns(UserWarning, match="1 wrong"):
        tuned(a, b, c)
    assert torch.equal(c, reference(a, b, c))
    assert verdicts(tuned.tune(a, b, c)) == ["wrong", "unfit", "unfit", None]
    with pytest.raises(cute.ArgumentError, match=r"`\.function`"):
        cute.compile(tuned, a, b, c)
