"""`tile.all_gather`."""

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import compiled, instructions, numbers, run


@pytest.fixture
def hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    return device


def gather(*shape):
    def kernel(x, y):
        i, j, _ = cute.arch.block_idx()
        block = j * 2 + i
        tile.store(y, tile.all_gather(tile.load(x, (block, 0, 0), shape)), (block, 0, 0, 0))

    return kernel


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float32, (1, 1)),
        (torch.float64, (3, 5)),
        (torch.bfloat16, (16, 32)),
        (torch.bool, (2, 8)),
    ],
    ids=str,
)
def test_each_block_gets_the_tiles_of_its_cluster(hopper, dtype, shape):
    x, y = numbers(8, *shape, dtype=dtype), torch.zeros(8, 4, *shape, dtype=dtype)
    run(gather(*shape), x, y, device=hopper, aligned=False, grid=(2, 4), cluster=(2, 2))
    assert torch.equal(y, x.unflatten(0, (2, 4)).repeat_interleave(4, 0))


def test_one_block_needs_no_cluster():
    x, y = numbers(2, 4, 8), torch.zeros(2, 1, 4, 8, dtype=torch.float16)
    function = run(gather(4, 8), x, y, arch="sm_80", grid=2)
    assert torch.equal(y[:, 0], x) and "all_gather" not in function.tile_mlir


@pytest.mark.parametrize("persistent", [False, 1])
def test_gathers_in_a_loop_and_after_it(hopper, persistent):
    def kernel(x, y):
        block = cute.arch.block_idx()[0]
        own = tile.load(x, (block, 0), (64,))
        for iteration in range(3):
            own = own * iteration - tile.all_gather(own).max(0)
        tile.store(y, tile.all_gather(own).sum(0) + own, (block, 0))

    x, y = numbers(12, 64, dtype=torch.float32), torch.zeros(12, 64)
    run(kernel, x, y, device=hopper, grid=12, cluster=3, persistent=persistent)
    own = x.view(4, 3, 64)
    for iteration in range(3):
        own = own * iteration - own.amax(1, keepdim=True)
    assert torch.equal(y.view(4, 3, 64), own.sum(1, keepdim=True) + own)


def test_the_kernel_may_use_the_clusters_barrier_too(hopper):
    def kernel(x, y):
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        at = (cute.arch.block_idx()[0], 0)
        tile.store(y, tile.all_gather(tile.load(x, at, (8,))).sum(0), at)

    x, y = numbers(2, 8, dtype=torch.float32), torch.zeros(2, 8)
    run(kernel, x, y, device=hopper, grid=2, cluster=2)
    assert torch.equal(y, x.sum(0).expand(2, 8))


def test_a_gather_that_runs_once_meets_at_one_relaxed_barrier():
    x, y = torch.zeros(8, 1, 4), torch.zeros(8, 4, 1, 4)
    counts = instructions(compiled(gather(1, 4), x, y, grid=(2, 4), cluster=(2, 2)))
    assert counts["barrier.cluster.arrive"] == counts["barrier.cluster.arrive.relaxed"] == 1
