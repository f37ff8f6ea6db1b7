"""Tile programs and the library for gfx942: run and checked on the CPU, and compiled."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import cute
from cute import kernels, tile
from cute.kernels.matmul import heuristics
from tests.amd.support import needs_toolchain, usages
from tests.fuzz import tiles
from tests.helpers import compile_kernel, fake
from tests.kernels.compiles import compiled_kernels
from tests.tile.support import compiled

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def matmul(a, b, c):
    acc = tile.zeros((64, 128))
    for step in tile.pipelined(cute.ceil_div(a.shape[1], 32), stages=3):
        left = tile.load(a, (0, step * 32), (64, 32))
        acc = tile.gemm(left, tile.load(b, (step * 32, 0), (32, 128)), acc)
    tile.store(c, acc.to(c.element_type), (0, 0))


@pytest.mark.parametrize("change", [np.asarray, np.asfortranarray, lambda x: x[::-1].copy()[::-1]])
def test_a_ragged_gemm_with_any_strides(checked, change):
    """Negative strides cannot be offsets into a buffer, and take the other path."""
    random = np.random.default_rng(0)
    a, b = (change(random.integers(-3, 4, x).astype(np.float16)) for x in ((56, 104), (104, 120)))
    function = compiled(matmul, a, b, c := np.zeros((56, 120), np.float32), arch="gfx942")
    function(a, b, c)
    assert "isa.buffer_load" in function.mlir and np.array_equal(c, a @ b)


@pytest.mark.slow
def test_a_gemm_by_each_thread_with_fewer_rows_than_a_swizzle_spans(checked):
    def kernel(a, b, c):
        tile.store(c, tile.load(a, (0, 0), (8, 64)) @ tile.load(b, (0, 0), (2, 64)).T, (0, 0))

    a, b = np.split(np.random.default_rng(0).integers(-3, 4, (10, 64), np.int32), [8])
    compiled(kernel, a, b, c := np.zeros((8, 2), np.int32), arch="gfx942", aligned=False)(a, b, c)
    assert np.array_equal(c, a @ b.T)


@pytest.mark.slow
def test_a_16_bit_accumulator_gets_mfmas_and_is_rounded_once(checked):
    def kernel(a, c):
        x, acc = tile.load(a, (0, 0), (32, 32)), tile.full((32, 32), 2048, cute.Float16)
        tile.store(c, tile.gemm(x, x, acc, warps=(2, 1)), (0, 0))

    a, c = np.ones((2, 32, 32), np.float16)
    (function := compiled(kernel, a, c, arch="gfx942"))(a, c)
    assert (c == 2080).all() and "mfma" in function.mlir


def test_a_persistent_kernel_that_needs_no_lds(checked):
    def double(x):
        at = (cute.arch.block_idx()[0] * 128,)
        tile.store(x, 2 * tile.load(x, at, (128,)), at)

    compiled(double, x := np.ones(1000, np.float32), arch="gfx942", grid=8, persistent=1)(x)
    assert (x == 2).all()


def test_rows_too_far_apart_for_a_buffer(checked):
    """Only the pages that are touched take memory."""
    far = np.zeros((3, 2**30 + 16), np.uint8)[:, :16]
    far[:] = np.arange(48).reshape(3, 16)

    def copy(x, y):
        tile.store(y, tile.load(x, (0, 0), (4, 16), fill=7), (0, 0))

    compiled(copy, far, y := np.zeros((4, 16), np.uint8), arch="gfx942")(far, y)
    assert np.array_equal(y, [*far, [7] * 16])


@needs_toolchain
def test_explain_finds_a_gemm_free_of_bank_conflicts():
    arrays = fake((64, 256)), fake((256, 128)), fake((64, 128))
    function = compile_kernel(matmul, *arrays, arch="gfx942", block=256)
    (kernel,), (used,) = function.explain().kernels, usages(function)
    assert (kernel.registers, kernel.spill_store_bytes) == (used["vgpr_count"], 0)
    assert kernel.shared_bytes == used["group_segment_fixed_size"] == 2 * (64 + 128) * 32
    assert kernel.occupancy.blocks == min(5, 512 // cute.round_up(kernel.registers, 8))
    assert [(x.instruction, x.count) for x in kernel.mmas] == [("v_mfma_f32_16x16x16_f16", 16)]
    shared = [each for each in kernel.accesses if each.space == "shared"]
    assert {each.instruction for each in shared} == {"ds_read", "ds_write"}
    assert all(each.bytes >= 8 and each.banks.conflicts == 0 for each in shared)


@needs_toolchain
def test_explain_knows_which_lanes_a_wide_read_serves_together():
    """Lanes 0 to 3 and 20 to 23 meet in a read, but not in a write."""

    def kernel(x):
        lane = cute.arch.thread_idx()[0]
        rows = cute.utils.SmemAllocator().allocate_tensor(cute.Float32, (4, 64), byte_alignment=16)
        own = rows[None, lane ^ lane // 16 % 2 * 4]
        own.store(x[lane, None].load())
        cute.arch.sync_threads()
        x[lane, None].store(own.load())

    function = compile_kernel(kernel, fake((64, 4), cute.Float32), arch="gfx942", block=64)
    accesses = function.explain().kernels[0].accesses
    assert {x.instruction: x.banks.ways for x in accesses if x.banks} == {
        "ds_write": 1,
        "ds_read": 2,
    }


@pytest.mark.slow
def test_random_programs():
    report = tiles.check(range(1, 8), target="gfx942")
    assert not report.failures and report.paths["MFMA"] and report.paths["buffer load"]


@pytest.fixture
def mi300x(checked, monkeypatch):
    """The CPU stands for gfx942. Afterwards, all that was compiled must spill nothing to memory."""
    monkeypatch.setenv("CUTE_ARCH", "gfx942")
    with compiled_kernels(monkeypatch) as made:
        yield
    found = [used for each in made for used in usages(each)]
    assert found and {each.arch for each in made} == {"gfx942"}
    for used in found:
        assert used["vgpr_spill_count"] == used["private_segment_fixed_size"] == 0
        assert used["group_segment_fixed_size"] <= 65536


def slow_on_mi300x(test):
    return pytest.mark.slow(needs_toolchain(pytest.mark.usefixtures("mi300x")(test)))


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_close(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), atol=4e-2, rtol=2e-2)


@slow_on_mi300x
@pytest.mark.parametrize("number", [12, 13, 14, 17])
def test_example(number, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(next(EXAMPLES.glob(f"{number}_*.py"))), run_name="__main__")


@slow_on_mi300x
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fnuz])
def test_gemm_with_its_largest_tile(dtype, monkeypatch):
    def largest(problem, machine):
        return next(heuristics.options(problem, machine))

    monkeypatch.setattr(heuristics, "choose", largest)
    a, b, bias = random(150, 144, dtype=dtype), random(136, 144, dtype=dtype).T, random(136)
    assert_close(kernels.gemm(a, b, bias=bias), a.float() @ b.float() + bias)


@slow_on_mi300x
@pytest.mark.parametrize("head_dim", [128, 256])
def test_attention_and_its_gradients(head_dim):
    q, k, v = inputs = [each.requires_grad_() for each in random(3, 1, 1, 150, head_dim)]
    out = kernels.attention(q, k, v, causal=True)
    expected = functional.scaled_dot_product_attention(*(x.float() for x in inputs), is_causal=True)
    assert_close(out, expected)
    gradient = random(*out.shape)
    found, wanted = (torch.autograd.grad(x, inputs, gradient.to(x.dtype)) for x in (out, expected))
    assert_close(torch.stack(found), torch.stack(wanted))


@slow_on_mi300x
@pytest.mark.parametrize("heads", [16, 72])
def test_mla_decode(heads):
    q, cache, lengths = random(2, heads, 576), random(6, 64, 576), [170, 5]
    table = torch.tensor([[4, 0, 2], [5, 1, 3]], dtype=torch.int32)
    out = kernels.mla_decode(q, cache, table, torch.tensor(lengths, dtype=torch.int32))
    for request, length in enumerate(lengths):
        keys = cache[table[request]].flatten(0, 1)[:length].float()
        assert_close(out[request], (q[request].float() @ keys.T / 24).softmax(1) @ keys[:, :512])


@slow_on_mi300x
@pytest.mark.parametrize("width", [100, 32768])
def test_row_kernels(width):
    x, weight, target = random(3, width), random(width), torch.tensor([0, 5, 99])
    wide = x.float(), (width,), weight.float()
    assert_close(kernels.softmax(x) * width, x.float().softmax(1) * width)
    assert_close(kernels.rmsnorm(x, weight), functional.rms_norm(*wide, eps=1e-6))
    assert_close(kernels.layernorm(x, weight), functional.layer_norm(*wide))
    assert_close(kernels.cross_entropy(x, target), functional.cross_entropy(x.float(), target))
    assert torch.equal(kernels.argmax(x), x.argmax(1)) and torch.equal(kernels.transpose(x), x.T)
