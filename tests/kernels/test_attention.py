"""`attention` and its gradients against float64, and beside PyTorch's own kernel."""

import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import cute
from cute.kernels import (
    attention,
    block_sparse_attention,
    mla_decode,
    native_sparse_attention,
    select_blocks,
)
from cute.kernels.fmha import planning
from cute.kernels.fmha.scheduling import Grid
from tests.helpers import refused
from tests.kernels.attention_support import (
    band_mask,
    cases,
    check,
    check_close,
    check_with_gradients,
    error,
    exact,
    with_gradients,
)
from tests.kernels.gemm_support import only_on_a_gpu


def compare_with_pytorch(heads, shape, kv_heads, keys, dtype, causal):
    batch, _, _, head_dim = shape
    q, grad_out = heads(*shape, dtype=dtype), heads(*shape, dtype=dtype)
    inputs = q, *(heads(batch, kv_heads, keys, head_dim, dtype=dtype) for _ in "kv")
    visible = band_mask(shape[2], keys, high=0 if causal else None)
    ours = with_gradients(lambda *x: attention(*x, causal), inputs, grad_out)
    theirs = with_gradients(
        lambda *x: scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=True),
        inputs,
        grad_out,
    )
    wanted = with_gradients(
        lambda *x: exact(*x, visible)[0], [x.double() for x in inputs], grad_out
    )
    for own, other, right in zip(ours, theirs, wanted, strict=True):
        check_close(own, right)
        assert error(own, right) <= 2 * error(other, right)


@pytest.mark.parametrize(
    ("arch", "head_dim", "dtype"),
    [
        ("sm_90a", 64, torch.bfloat16),
        ("sm_90a", 128, torch.float16),
        ("sm_90a", 256, torch.bfloat16),
        ("sm_80", 128, torch.bfloat16),
    ],
    ids=str,
)
def test_errors_are_within_twice_those_of_pytorch(heads, machine, arch, head_dim, dtype):
    machine(arch)
    compare_with_pytorch(heads, (1, 2, 150, head_dim), 1, 270, dtype, causal=False)
    compare_with_pytorch(heads, (1, 2, 270, head_dim), 2, 270, dtype, causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("length", [None, 4001])
def test_long_queries_overlap_the_gemms_of_the_keys_gradient(heads, machine, device, length):
    machine()
    (q, grad_out), (k, v) = heads(2, 1, 2, 4100, 128), heads(2, 1, 1, 130, 128)
    lengths = length and torch.tensor([length], device=device)
    visible = band_mask(4100, 130, high=0) & (torch.arange(4100) < (length or 4100))[:, None]
    check_with_gradients(
        lambda *x: attention(*x, True, query_lengths=lengths),
        lambda *x: exact(*x, visible)[0],
        (q, k, v),
        grad_out,
    )


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", [64, 128])
def test_dq_can_be_summed_atomically(heads, machine, device, head_dim):
    """All scores are far below 0, where a key past the end would get an infinite weight."""
    machine()
    q, k = heads(1, 2, 190, head_dim) + 4, heads(1, 1, 270, head_dim) - 4
    inputs, grad_out = (q, k, heads(1, 1, 270, head_dim)), heads(1, 2, 190, head_dim)
    padded = {"causal": True, "key_lengths": torch.tensor([150], device=device)}
    causal = band_mask(190, 270, high=0) & (torch.arange(270) < 150)
    for options, visible in (({}, band_mask(190, 270)), (padded, causal)):
        both = (partial(attention, **options, deterministic=each) for each in (False, True))
        ours, default = (with_gradients(each, inputs, grad_out) for each in both)
        reference = partial(lambda *x, visible: exact(*x, visible)[0], visible=visible)
        wanted = with_gradients(reference, [x.double() for x in inputs], grad_out)
        for own, other, right in zip(ours, default, wanted, strict=True):
            assert error(own, right) <= 2 * error(other, right)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [380, 197])
def test_three_or_four_warpgroups_take_short_heads(heads, machine, queries):
    machine("sm_90a", 2)
    compare_with_pytorch(heads, (1, 2, queries, 64), 1, 270, torch.bfloat16, causal=False)


@only_on_a_gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_many_more_tiles_than_multiprocessors(heads, machine, arch, head_dim):
    machine(arch, 132)
    for causal in (False, True):
        compare_with_pytorch(heads, (3, 12, 1500, head_dim), 4, 1500, torch.bfloat16, causal)


@pytest.mark.parametrize(
    ("queries", "keys", "options", "low", "high"),
    [
        (300, 300, {"causal": True, "window": 70}, -69, 0),
        (300, 200, {"window": 20}, -19, 19),
        (130, 400, {"window": (None, 3)}, None, 3),
        (130, 400, {"causal": True, "align_ends": True, "window": (140, 9)}, 130, 270),
        (300, 70, {"causal": True, "align_ends": True}, None, -230),
        (200, 9, {"scale": 0.05}, None, None),
    ],
    ids=str,
)
def test_causal_and_sliding_window_masks(heads, machine, queries, keys, options, low, high):
    machine()
    inputs = heads(1, 2, queries, 64), heads(1, 1, keys, 64), heads(1, 1, keys, 64)
    visible, grad_out = band_mask(queries, keys, low, high), heads(1, 2, queries, 64)
    ours = with_gradients(lambda *x: attention(*x, **options), inputs, grad_out)
    wanted = with_gradients(
        lambda *x: exact(*x, visible, options.get("scale"))[0], inputs, grad_out
    )
    check(ours[0], wanted[0])
    for own, right in zip(ours[1:], wanted[1:], strict=True):
        check_close(own, right)


@pytest.mark.parametrize(
    ("device", "arch", "has_starts"),
    [
        ("cpu", "sm_90a", False),
        *cases(["sm_90a", True], on_a_gpu=[["sm_90a", False], ["sm_80", True]]),
    ],
    indirect=["device"],
)
def test_padding_affects_no_result(heads, machine, device, arch, has_starts):
    machine(arch)
    lengths = torch.tensor([[150, 7, 0, 99, 20], [133, 140, 50, 0, 9]], device=device)
    starts = torch.tensor([[0, 143, 5, 3, 130], [17, 3, 100, 150, 133]], device=device) * has_starts
    positions = torch.arange(150, device=device) - starts[:, :, None]
    of_queries, of_keys = ((positions >= 0) & (positions < lengths[:, :, None]))[
        :, :, None, :, None
    ]
    clean, grad_out = [heads(5, 1, 150, 64) for _ in "qkv"], heads(5, 1, 150, 64)
    kept = of_queries, of_keys, of_keys
    junk = [x.where(each, torch.nan) for x, each in zip(clean, kept, strict=True)]
    options = {"query_lengths": lengths[0], "key_lengths": lengths[1].int()}
    options |= {"query_starts": starts[0].int(), "key_starts": starts[1]} if has_starts else {}
    ours = with_gradients(
        lambda *x: attention(*x, **options), junk, grad_out.where(of_queries, torch.nan)
    )
    wanted = with_gradients(lambda *x: exact(*x, of_queries & of_keys.mT)[0], clean, grad_out)
    for own, right in zip(ours, wanted, strict=True):
        check(own, right)


@pytest.mark.parametrize(
    ("start", "length"), [(0, -1), (0, 9), (0, 1 << 32), (-1, 1), (5, 4), (9, 0)]
)
def test_a_sequence_outside_its_array_fails_an_assertion(start, length):
    starts, lengths = torch.tensor([0, start]), torch.tensor([8, length])
    with pytest.raises(
        cute.RunTimeCheckError, match="`key_starts`" if start in (-1, 9) else "`key_l"
    ):
        attention(X, X, X, key_starts=starts, key_lengths=lengths)


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_the_log_sum_exp_and_its_gradient_with_any_scale(scale):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 1, n, 64).half().requires_grad_() for n in (100, 90, 90))
    out, lse = attention(q, k, v, True, scale=scale, align_ends=True, return_lse=True)
    right_out, right = exact(q, k, v, band_mask(100, 90, high=-10), scale)
    check(out, right_out)
    torch.testing.assert_close(lse, right.float(), atol=1e-5, rtol=1e-5)
    ours, wanted = (torch.autograd.grad(x[..., 10:].sum(), (q, k)) for x in (lse, right))
    for own, other in zip(ours, wanted, strict=True):
        check_close(own, other)


@pytest.mark.parametrize(
    ("dtype", "size", "scale"),
    [
        (torch.bfloat16, 300, None),
        (torch.bfloat16, 1e5, None),
        (torch.bfloat16, 1e18, None),
        (torch.bfloat16, 1e10, 1e30),
        (torch.float16, 4e3, None),
        (torch.float16, 1e4, 0.7),
    ],
)
def test_large_scores(heads, machine, dtype, size, scale):
    machine()
    q, k, v = (heads(1, 1, length, 64, dtype=dtype) for length in (70, 300, 300))
    q, k = q * size, k * size
    check(attention(q, k, v, scale=scale), exact(q, k, v, scale=scale)[0])


@pytest.mark.parametrize("size", [2.0**6, 2.0**11, -(2.0**11), 2.0**40, -(2.0**40)])
def test_large_scores_that_tie_share_their_weight_in_both_passes(heads, machine, size):
    """Small integers times a power of two give exact scores. The first rows' scores are small."""
    machine()
    q, k, v, dout = (heads(1, 2, length, 64) for length in (200, 150, 150, 200))
    q, k = q.round().abs() * size, k.round().abs()[:, :, :7].repeat(1, 1, 22, 1)[:, :, :150]
    k *= abs(size)
    q[:, 0] /= size * size
    q[:, 1, :140] /= size * size
    inputs, wide = ([x.to(t).requires_grad_() for x in (q, k, v)] for t in (q.dtype, torch.float64))
    (out, lse), (wanted, wanted_lse) = attention(*inputs, return_lse=True), exact(*wide)
    check(out, wanted)
    torch.testing.assert_close(lse.double(), wanted_lse, rtol=1e-5, atol=1e-5)
    dq, dk, dv = torch.autograd.grad(out, inputs, dout)
    wanted_dq, wanted_dk, wanted_dv = torch.autograd.grad(wanted, wide, dout.double())
    check(dv, wanted_dv)
    check(dk, wanted_dk)
    # The terms of equal keys cancel, but their rounding errors do not.
    assert (dq - wanted_dq).norm() < 0.02 * wanted_dq.norm()


def test_strided_arrays_and_odd_sizes(heads):
    q = heads(2, 5, 3, 21).transpose(1, 2)
    k, v = heads(1, 1, 21, 40).mT.expand(2, -1, -1, -1), heads(2, 1, 80, 72)[:, :, ::2]
    check(attention(q, k, v), exact(q, k, v)[0])


def test_numpy_and_empty_arrays():
    q = np.random.default_rng(0).standard_normal((1, 2, 9, 64)).astype(ml_dtypes.bfloat16)
    wide = torch.tensor(q.astype(np.float64))
    out = attention(q, q, q)
    assert out.dtype == q.dtype
    check(torch.tensor(out.astype(np.float32)).bfloat16(), exact(wide, wide, wide)[0])
    out, lse = attention(q, q[:, :, :0], q[:, :, :0], return_lse=True)
    assert out.shape == q.shape and not out.any() and (lse == -np.inf).all()
    assert attention(q[:, :, :0], q, q).shape == (1, 2, 0, 64)


@pytest.mark.slow
def test_torch_compile_traces_one_graph_for_all_lengths():
    def layers(x, scores, cache, table):
        window, scale, fixed = x.shape[2] // 2, 1 / np.sqrt(80), x.detach()
        mask = select_blocks(scores, scores.shape[1] - 1)
        return (
            *attention(x, fixed, fixed, True, window=window, scale=scale, return_lse=True),
            block_sparse_attention(fixed, fixed, fixed, mask, block=16),
            native_sparse_attention(fixed, fixed, fixed, table[0, :1].expand(*x.shape[:3], 1)),
            mla_decode(cache[:, :2], cache, table, table[:, 0] + 5),
        )

    torch.manual_seed(0)
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    cache, table = torch.randn(2, 64, 576).half(), torch.tensor([[0], [1]]).int()
    for blocks, stance in ((5, "default"), (7, "fail_on_recompile")):
        x = torch.randn(1, 1, 16 * blocks, 64).half().requires_grad_()
        given = x, torch.randn(blocks, blocks), cache, table
        with torch.compiler.set_stance(stance):
            both = compiled(*given), layers(*given)
        ours, wanted = ((*y, *torch.autograd.grad(y[0].sum() + y[1].sum(), x)) for y in both)
        assert all(map(torch.equal, ours, wanted))


@pytest.mark.parametrize("multiprocessors", [1, 2, 3, 4, 7, 30])
def test_a_persistent_grid_takes_each_tile_once_and_balances_causal_work(multiprocessors):
    @cute.kernel
    def record(x, grid):
        x[(*grid.own(), 0)] += 1 + cute.arch.block_idx()[0]

    @cute.jit
    def host(x):
        grid = Grid.of(*x.shape[:3], multiprocessors)
        record(x, grid).launch(grid=grid.size)

    for shape in ((1, 1, 1), (2, 3, 7), (1, 5, 4), (1, multiprocessors, 8)):
        host(numbers := np.zeros((*shape, 1), np.int32))
        assert sorted(numbers.flat) == list(range(1, numbers.size + 1))
    work = np.bincount((numbers.ravel() - 1) % multiprocessors, np.arange(numbers.size) % 8)
    assert set(work) == {28}


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 7), (3, 5, 100), (1, 2, 500)], ids=str)
def test_a_sorted_tail_takes_each_tile_once_and_ends_with_the_shortest(shape):
    @cute.kernel
    def record(x, grid):
        x[grid.own(sorts_tail=True)] += 1 + cute.arch.block_idx()[0]

    @cute.jit
    def host(x):
        grid = Grid.of(*x.shape, 0)
        record(x, grid).launch(grid=grid.size)

    host(numbers := np.zeros(shape, np.int32))
    assert sorted(numbers.flat) == list(range(1, numbers.size + 1))
    last_heads = numbers.reshape(-1, shape[2])[-cute.ceil_div(384, shape[2]) :]
    assert (np.diff(last_heads[:, ::-1].T.ravel()) == 1).all()


def planned(monkeypatch, arch, head_dim, **options):
    """The binaries of the forward and the backward pass. Nothing is launched."""
    calls, x = [], torch.zeros(2, 2, 512, head_dim, dtype=torch.bfloat16, requires_grad=True)
    monkeypatch.setattr(planning, "machine_of", lambda _: planning.Machine(arch, 132))
    monkeypatch.setattr(planning.Call, "__call__", lambda call, *_: calls.append(call.compiled))
    monkeypatch.setattr(planning.Call, "on_tensors", lambda *_: None)
    out = attention(x, x, x, **options)
    yield calls[0]
    out.backward(out)
    yield calls[1]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_86"])
def test_ptxas_neither_spills_nor_serialises(machine, monkeypatch, arch):
    machine()
    report = next(planned(monkeypatch, arch, 128)).ptxas_report
    assert not re.search(r"warning|serializ|Performance Loss|[1-9]\d* bytes spill", report)


@pytest.mark.slow
def test_functions_of_the_scores_leave_both_passes_their_registers(machine, monkeypatch):
    machine()
    slopes = torch.ones(2)
    for options in ({"score_mod": lambda x, b, h, i, j: x + slopes[h] * (j - i)}, {"softcap": 30}):
        for each in planned(monkeypatch, "sm_90a", 128, **options):
            assert not re.search(r"serializ|\d{3} bytes spill", each.ptxas_report)


@pytest.mark.parametrize("head_dim", [256, pytest.param(512, marks=pytest.mark.slow)])
@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
def test_the_largest_tiles_fit_shared_memory(machine, monkeypatch, arch, head_dim):
    machine()
    _, backward = planned(monkeypatch, arch, head_dim)
    assert f".target {arch}" in backward.ptx


@pytest.mark.slow
def test_a_float32_bias_fits_shared_memory(machine, monkeypatch):
    machine()
    bias = torch.zeros(512, 512, requires_grad=True)
    assert all("wgmma" in each.ptx for each in planned(monkeypatch, "sm_90a", 128, bias=bias))


@pytest.mark.slow
def test_a_table_of_distances_fits_shared_memory(machine, monkeypatch):
    machine()
    table = torch.zeros(1024)
    both = planned(monkeypatch, "sm_90a", 128, score_mod=lambda x, b, h, i, j: x + table[i - j])
    assert all("wgmma" in each.ptx for each in both)


X = torch.zeros(2, 4, 8, 16, dtype=torch.float16)


@pytest.mark.parametrize(
    ("arguments", "options", "phrase"),
    [
        ((X[0], X, X), {}, "(4, 8, 16)"),
        ((X.float(), X, X), {}, "Float32"),
        ((X, X.bfloat16(), X), {}, "`k` holds BFloat16"),
        ((X, X[:1], X[:1]), {}, "`k` needs (2, 4, 8, 16)"),
        ((X, X, X[:, :, :7]), {}, "`v` needs (2, 4, 8, 16)"),
        ((X, X[:, :3], X[:, :3]), {}, "cannot share the 3"),
        ((X, X, X.repeat(1, 1, 1, 33)), {}, "528"),
        ((X, X, X, X > 0), {}, "`causal`"),
        ((X, X, X), {"window": 0}, "`window`"),
        ((X, X, X), {"window": (-1, 0)}, "or None for all"),
        ((X, X, X), {"return_lse": X}, "`return_lse`"),
        ((X, X, X), {"scale": float("nan")}, "`scale`"),
        ((X, X, X), {"scale": torch.ones(())}, "`scale`"),
        ((X, X, X), {"key_lengths": torch.ones(3).int()}, "`key_lengths` needs (2,)"),
        ((X, X, X), {"query_lengths": torch.ones(2)}, "`query_lengths` holds Float32"),
    ],
)
def test_refusals(arguments, options, phrase):
    with refused(cute.ArgumentError, phrase):
        attention(*arguments, **options)
