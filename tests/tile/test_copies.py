"""Loads into shared memory outside a pipeline: they are waited for as late as is safe."""

import re

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import TARGETS, compiled, instructions, numbers, run

both = pytest.mark.parametrize("arch", TARGETS)


def load_to_shared(source, shape):
    staged = tile.shared(shape, source.element_type)
    staged.store(tile.load(source, shape=shape))
    return staged


@both
def test_both_operands_of_a_gemm_are_loaded_together(device, arch):
    def kernel(a, b, out):
        tile.store(out, tile.load(a, shape=(64, 64)) @ tile.load(b, shape=(64, 64)))

    a, b, out = numbers(64, 64), numbers(64, 64, seed=1), torch.zeros(64, 64)
    found = instructions(run(kernel, a, b, out, device=device, arch=arch))
    assert torch.equal(out, a.float() @ b.float())
    assert found["cp.async.wait_group"] == 1


@both
def test_a_load_into_a_shared_tile_takes_no_registers_and_runs_beside_a_reduction(device, arch):
    def kernel(x, weight, out):
        staged = load_to_shared(weight, (1, 2048))
        total = tile.load(x, shape=(1, 2048)).sum(1, keepdims=True)
        tile.store(out, staged.load() * total)

    x, weight = (numbers(1, 2048, dtype=torch.float32, seed=seed) for seed in range(2))
    ptx = run(kernel, x, weight, out := torch.zeros(1, 2048), device=device, arch=arch).ptx
    assert torch.equal(out, weight * x.sum())
    assert ptx.rindex("cp.async.cg") < ptx.rindex("shfl") < ptx.index("cp.async.wait_group")


@both
@pytest.mark.parametrize("how", ["a store", "an atomic", "a branch", "each thread"])
def test_a_source_can_be_overwritten_before_its_tile_is_read(device, arch, how):
    def kernel(x, out):
        staged = load_to_shared(x, (64, 64))
        total = tile.load(out, shape=(64, 64)).sum()  # It has barriers of its own.
        if how == "a store":
            tile.store(x, tile.full((64, 64), total).T)
        elif how == "an atomic":
            tile.atomic_add(x, tile.full((64, 64), total))
        elif how == "each thread":
            x[63 - cute.arch.thread_idx()[0] % 64, cute.arch.thread_idx()[0] // 64] = total
        elif total > 0:
            tile.store(x, total, (40, 8))
        tile.store(out, staged.load())

    x, out = numbers(64, 64, dtype=torch.float32), torch.ones(64, 64)
    before = x.clone()
    ptx = run(kernel, x, out, device=device, arch=arch).ptx
    assert torch.equal(out, before)
    assert x.max() >= 4096
    assert re.search(r"cp\.async\.wait_group.*?bar.*?(st|atom|red)[.\w]*\.global", ptx, re.DOTALL)


def test_another_block_can_overwrite_a_source_after_a_gather(device):
    def kernel(x, out):
        rank = cute.arch.block_idx()[0]
        staged = tile.shared((32, 64), cute.Float32)
        staged.store(tile.load(x, (32 * rank, 0), staged.shape))
        total = tile.all_gather(tile.full(1, 1.0)).sum()
        tile.store(x, total, (32 - 32 * rank, 0), staged.shape)
        tile.store(out, staged.load(), (32 * rank, 0))

    x, out = numbers(64, 64, dtype=torch.float32), torch.zeros(64, 64)
    before = x.clone()
    run(kernel, x, out, device=device, grid=2, cluster=2)
    assert torch.equal(out, before) and (x == 2).all()


@both
def test_a_buffer_that_is_filled_again_takes_its_memory_once(device, arch):
    def kernel(x, out):
        staged, total = tile.shared((192, 128), cute.Float32), tile.zeros((1, 128))
        for iteration in cute.range_constexpr(2):
            staged.store(tile.load(x, (192 * iteration, 0), staged.shape))
            for row in range(3):
                total += tile.load(staged, (90 * row, 0), (1, 128))
        # Nothing reads this, and its memory is reused.
        staged.store(tile.load(x, shape=staged.shape))
        tile.store(out, total - total.sum())

    x, out = numbers(384, 128, dtype=torch.float32), torch.zeros(1, 128)
    found = instructions(run(kernel, x, out, device=device, arch=arch))
    total = x.view(2, 192, 128)[:, ::90].sum((0, 1))
    assert torch.equal(out[0], total - total.sum())
    assert found["cp.async.wait_group"] == 2 and not found["cp.async.bulk"]


def test_bits_are_masked_and_set_with_one_constant_in_a_register(device):
    def kernel(x):
        tile.store(x, tile.load(x, shape=(4, 256)) & 0x0F0F | 0x4300)

    x = torch.arange(-512, 512, dtype=torch.int32).view(4, 256) * 77
    expected = x & 0x0F0F | 0x4300
    assert "%smid" in run(kernel, x, device=device).ptx
    assert torch.equal(x, expected)


def test_the_constants_of_an_index_stay_known():
    def kernel(x):
        tile.store(x, tile.load(x, (0, tile.iota(256) & 0xF0 | 3), (4, 256)))

    assert "%smid" not in compiled(kernel, torch.zeros(4, 256)).ptx
