"""A block's accesses take effect once, and in the order that they are written."""

import contextlib

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import TARGETS, compiled, instructions, numbers, run

both = pytest.mark.parametrize("arch", TARGETS)


def counting(y, n):
    tile.store(y, tile.zeros((128,)), 0)
    n[0] += 1
    for _ in range(n[1]):
        n[2] += n[0]
    tile.store(y, tile.load(n, 0, 4).to(cute.Float32), 0)


def test_a_scalar_write_happens_once_for_the_block(device):
    y, n = torch.ones(128), torch.tensor([4, 3, 0, 0], dtype=torch.int32)
    run(counting, y, n, device=device)
    assert n.tolist() == y[:4].tolist() == [5, 3, 15, 0]


def test_a_scalar_write_means_the_same_as_cpu_loops():
    y, n = torch.ones(128), torch.tensor([4, 3, 0, 0], dtype=torch.int32)
    run(counting, y, n)
    assert n.tolist() == y[:4].tolist() == [5, 3, 15, 0]


def test_so_does_a_write_of_a_vector_or_from_registers(device):
    def kernel(y, n):
        pair, held = cute.make_tensor(n.iterator, 2), cute.make_rmem_tensor(2, cute.Int32)
        pair.store(pair.load() + 1)
        cute.autovec_copy(pair, held)
        held[1] *= 2
        cute.autovec_copy(held, pair)
        n[2] += held[0]
        tile.store(y, tile.load(n, 0, 4).to(cute.Float32), 0)

    y, n = torch.ones(4), torch.tensor([4, 3, 0, 0], dtype=torch.int32)
    run(kernel, y, n, device=device)
    assert n.tolist() == y.tolist() == [5, 8, 5, 0]


def test_a_scalar_write_of_each_thread_stays_its_own(device):
    def kernel(y, n):
        tile.store(y, tile.zeros((128,)), 0)
        first, second = (cute.make_rmem_tensor(1, cute.Int32) for _ in "ab")
        first[0] = cute.arch.thread_idx()[0]
        cute.autovec_copy(first, second)
        n[second[0]] += 1

    y, n = torch.ones(128), torch.arange(128)
    run(kernel, y, n, device=device)
    assert torch.equal(n, torch.arange(128) + 1)


def in_registers(a, b, x):
    tile.store(a, tile.full((64, 64), 1.0), (0, 0))
    tile.store(b, tile.full((64, 64), 2.0).T, (0, 0))


def by_tma(a, b, x):
    ones = tile.load(x, (0, 0), (64, 64))
    acc = tile.gemm(ones, ones) / 64
    tile.store(a, acc, (0, 0))
    tile.store(b, acc * 2, (0, 0))


def threads_then_tma(a, b, x):
    tile.store(a, tile.full((64, 64), 1.0), (0, 0))
    ones = tile.load(x, (0, 0), (64, 64))
    tile.store(b, tile.gemm(ones, ones) / 32, (0, 0))


def tma_then_threads(a, b, x):
    ones = tile.load(x, (0, 0), (64, 64))
    tile.store(a, tile.gemm(ones, ones), (0, 0))
    tile.store(b, tile.full((64, 64), 2.0), (0, 0), mask=tile.iota(64) >= 0)


@pytest.mark.parametrize("kernel", [in_registers, by_tma, threads_then_tma, tma_then_threads])
def test_stores_through_overlapping_arguments_keep_their_order(device, kernel):
    y, x = torch.zeros(64, 64, device=device), torch.ones(64, 64, device=device).half()
    function = compiled(kernel, y, y.T, x)
    function(y, y.T, x)
    assert (y == 2).all()
    assert ("cp.async.bulk.tensor" in function.ptx) == (kernel is not in_registers)


def test_threads_fence_their_reads_of_a_stage_but_wgmma_needs_no_fence():
    def summing(x, y):
        total = tile.zeros((64, 64), cute.Float16)
        for k in tile.pipelined(8, stages=2):
            total += tile.load(x, (k * 64, 0), (64, 64))
        tile.store(y, total, (0, 0), mask=tile.iota(64) >= 0)

    def multiplying(x, y):
        total = tile.zeros((64, 64), cute.Float16)
        for k in tile.pipelined(8, stages=2):
            part = tile.load(x, (k * 64, 0), (64, 64))
            total = tile.gemm(part, part, total)
        tile.store(y, total, (0, 0), mask=tile.iota(64) >= 0)

    # Each has one after the zeros that stand for an empty tensor.
    fences = [
        instructions(compiled(kernel, numbers(512, 64), numbers(64, 64)))["fence.proxy.async"]
        for kernel in (summing, multiplying)
    ]
    assert fences == [2, 1]


@both
@pytest.mark.parametrize("is_checked", [False, True])
def test_a_pipelined_load_whose_address_follows_its_own_reduction(arch, is_checked):
    def kernel(table, y):
        total, at = tile.zeros((8, 64), cute.Int32), cute.Int32(0)
        for _ in tile.pipelined(5, stages=2):
            steps = tile.load(table, (at * 8, 0), (8, 64))
            total += steps
            at = (at + steps.max()) % 4
        tile.store(y, total, (0, 0))

    table = torch.tensor([2, 1, 3, 3], dtype=torch.int32).repeat_interleave(512).view(32, 64)
    y = torch.zeros(8, 64, dtype=torch.int32)
    with cute.testing.checked() if is_checked else contextlib.nullcontext():
        run(kernel, table, y, arch=arch)
    assert (y == 2 + 3 + 1 + 3 + 1).all()
