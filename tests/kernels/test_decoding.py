"""`paged_attention`, and `attention` with few queries, against float64."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import cute
from cute.kernels import attention, paged_attention
from cute.kernels.fmha import planning
from tests.helpers import refused
from tests.kernels.attention_support import band_mask, cases, check, error, exact
from tests.kernels.gemm_support import only_on_a_gpu
from tests.kernels.traps import assert_traps

slow = pytest.mark.slow


def paged(heads, lengths, page_size, queries=1, group=4, head_dim=64, dtype=torch.bfloat16):
    """In the caches, all but the requests' own keys are NaN. Unused pages in the table are -1."""
    width = cute.ceil_div(max(lengths), page_size)
    q = heads(len(lengths), queries, 2 * group, head_dim)
    caches = heads(2, len(lengths) * width, page_size, 2, head_dim)
    table = heads(caches.shape[1], dtype=torch.float32).argsort().int().view(len(lengths), width)
    lengths = torch.tensor(lengths, dtype=torch.int32, device=q.device)
    exists = torch.arange(width * page_size, device=q.device) < lengths[:, None]
    exists = exists.view(-1, width, page_size)
    caches[:, table] = caches[:, table].masked_fill(~exists[..., None, None], torch.nan)
    return q, *caches.to(dtype), table.where(exists[..., 0], -1), lengths


def as_dense(q, k_cache, v_cache, table, lengths, window=None):
    """Q, K, V and the mask."""
    keys = torch.arange(table.shape[1] * k_cache.shape[1], device=q.device)
    k, v = (
        x.double()[table].flatten(1, 2).nan_to_num().transpose(1, 2) for x in (k_cache, v_cache)
    )
    positions = lengths[:, None] + torch.arange(-q.shape[1], 0, device=q.device)
    distances = positions[:, None, :, None] - keys
    visible = (distances >= 0) & (distances < (window or len(keys)))
    return q.transpose(1, 2), k.to(q.dtype), v.to(q.dtype), visible


def gathered(*arguments, **options):
    return exact(*as_dense(*arguments), **options)[0].transpose(1, 2)


@pytest.mark.parametrize(
    ("device", "arch", "multiprocessors", "page_size", "queries", "group"),
    [
        *cases(
            ["sm_90a", 40, 16, 1, 4],
            ["sm_90a", 3, 128, 3, 7],
            ["sm_80", 60, 48, 2, 1],
            on_a_gpu=[["sm_90a", 3, 5, 20, 3], ["sm_90a", 3, 256, 140, 1]],
        ),
        *(pytest.param("cpu", x, 40, 64, 1, 4, marks=slow) for x in ("gfx942", "sm_100a")),
    ],
    indirect=["device"],
)
def test_requests_of_any_length(heads, machine, arch, multiprocessors, page_size, queries, group):
    machine(arch, multiprocessors)
    arguments = paged(heads, [1, 0, 700, 128, 130], page_size, queries, group)
    result, wanted = paged_attention(*arguments), gathered(*arguments)
    check(result, wanted)
    theirs = scaled_dot_product_attention(*as_dense(*arguments), enable_gqa=True)
    assert error(result, wanted) <= 2 * error(theirs.nan_to_num().transpose(1, 2), wanted)


@slow
def test_an_fp8_cache_with_a_window_sinks_and_positions(heads, machine):
    """The pages before the window have been freed, or hold junk."""
    machine(multiprocessors=40)
    arguments = paged(heads, [900, 0, 33], 16, 2, dtype=torch.float8_e4m3fn)
    sinks, positions = heads(8), torch.arange(912, device=arguments[0].device)
    last = arguments[4].view(-1, 1, 1, 1) - 2 + positions[:2, None]
    wanted = 3 * gathered(
        *arguments, 300, scale=0.5 / 8, sinks=sinks, modify=lambda x: x + (positions - last) / 64
    )
    for cache in arguments[1:3]:
        cache.view(torch.uint8)[arguments[3][0, 36]] = 0x7F  # NaN
    arguments[3][0, :36] = -1
    options = {"k_scale": 0.5, "v_scale": 3, "window": 300, "sinks": sinks}
    result = paged_attention(
        *arguments, score_mod=lambda x, b, h, i, j: x + (j - i) / 64, **options
    )
    check(result, wanted)


@slow
def test_a_result_can_be_independent_of_its_batch(heads, machine):
    machine(multiprocessors=9)
    q, k, v, table, lengths = arguments = paged(heads, [1100, 300, 2000], 16)
    together = paged_attention(*arguments, batch_invariant=True)
    check(together, gathered(*arguments))
    for at, pages in ((0, 69), (1, 19)):
        own = q[at, None], k, v, table[at, None, :pages], lengths[at, None]
        assert torch.equal(paged_attention(*own, batch_invariant=True), together[at, None])


@pytest.mark.parametrize(
    ("device", "queries", "group"), cases([1, 4], on_a_gpu=[[70, 1]]), indirect=["device"]
)
def test_attention_splits_long_keys(heads, machine, device, queries, group):
    machine(multiprocessors=40)
    keys = 1000 if queries == 1 else 4200
    q, k, v = heads(2, group, queries, 64), heads(2, 1, keys, 64), heads(2, 1, keys, 64)
    starts = torch.tensor([0, keys - 290], device=device)
    visible = torch.arange(keys, device=device) >= starts.view(2, 1, 1, 1)
    wanted = exact(q, k, v, visible & band_mask(queries, keys, None, keys - queries, device))
    k[1, :, : keys - 290] = v[1, :, : keys - 290] = torch.nan
    out, lse = attention(q, k, v, True, align_ends=True, key_starts=starts, return_lse=True)
    check(out, wanted[0])
    torch.testing.assert_close(lse, wanted[1].float(), atol=1e-4, rtol=1e-4)


def test_a_growing_cache_is_planned_once(monkeypatch):
    q, (k, v) = torch.randn(2, 4, 1, 64).half(), torch.randn(2, 2, 2, 90, 64).half()
    attention(q, k[:, :, :5], v[:, :, :5])
    with monkeypatch.context() as patch:
        patch.setattr(planning.Call, "__call__", None)
        for length in (0, 1, 6, 70):
            for arrange in (torch.Tensor.contiguous, torch.Tensor.detach):
                own = q, arrange(k[:, :, :length]), arrange(v[:, :, :length])
                check(attention(*own), exact(*own)[0])
    with refused(cute.ArgumentError, "`v` needs (2, 2, 6, 64)"):
        attention(q, k[:, :, :6], v[:, :, :7])
    for offset, stride in ((1, 640), (0, 641)):  # These have to be copied.
        for length in (8, 9):
            x = k.as_strided((2, 2, length, 64), (2 * stride, stride, 64, 1), offset)
            check(attention(q, x, v[:, :, :length]), exact(q, x, v[:, :, :length])[0])


@only_on_a_gpu
@pytest.mark.parametrize(("page_size", "queries"), [(16, 1), (64, 1), (256, 5), (16, 200)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_a_graph_follows_the_lengths(heads, page_size, queries, dtype):
    lengths = [n * 997 % 6000 for n in range(20)]
    arguments = paged(heads, lengths, page_size, queries, head_dim=128, dtype=dtype)
    check(paged_attention(*arguments), gathered(*arguments))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = paged_attention(*arguments)
    arguments[4].floor_divide_(3)
    graph.replay()
    check(result, gathered(*arguments))


@slow
def test_compiling_for_any_batch():
    batch, fake = cute.sym_int(), cute.runtime.make_fake_compact_tensor
    shapes = (4, 1, 64), (2, 300, 64), (2, 300, 64)
    fakes = (
        fake(cute.BFloat16, (batch, *x), stride_order=(3, 2, 1, 0), assumed_align=16)
        for x in shapes
    )
    given = [on_the_cpu(3, *shape) for shape in shapes]
    check(cute.kernels.compile(attention, *fakes, arch="cpu")(*given), exact(*given)[0])


def on_the_cpu(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


@pytest.mark.parametrize(
    ("page", "length", "phrase"),
    [
        (-1, 33, "not in `k_cache`"),
        (6, 33, "not in `k_cache`"),
        (0, 49, "more than its row of `block_table`"),
        (0, -1, "is negative"),
    ],
)
@pytest.mark.parametrize("way", [nullcontext, pytest.param(cute.testing.checked, marks=slow)])
def test_a_bad_page_or_length_fails_an_assertion(way, page, length, phrase):
    q, k, v, table, lengths = paged(on_the_cpu, [16, 33], 16)
    table[1, 2], lengths[1] = page, length
    with way(), pytest.raises(cute.RunTimeCheckError, match=phrase):
        paged_attention(q, k, v, table, lengths)


@pytest.mark.gpu
def test_a_page_that_is_not_in_the_cache_traps():
    assert_traps(
        "q, cache = torch.zeros(1, 1, 2, 64).half(), torch.zeros(2, 128, 2, 64).half()",
        "kernels.paged_attention(q, cache, cache, torch.tensor([[0, index]]), torch.tensor([129]))",
    )


Q, K, V, TABLE, LENGTHS = paged(on_the_cpu, [16, 33], 16)


@pytest.mark.parametrize(
    ("arguments", "options", "phrase"),
    [
        ((Q[:, 0], K, V, TABLE, LENGTHS), {}, "(2, 8, 64)"),
        ((Q, K, V[:, :8], TABLE, LENGTHS), {}, "`v_cache` needs (6, 16, 2, 64)"),
        ((Q[:, :, :3], K, V, TABLE, LENGTHS), {}, "cannot share the 2"),
        ((Q, K.to(torch.float8_e5m2), V, TABLE, LENGTHS), {}, "`v_cache` holds BFloat16"),
        ((Q, K, V, TABLE[:1], LENGTHS), {}, "`block_table` needs (2, 3)"),
        ((Q, K[:, :0], V[:, :0], TABLE, LENGTHS), {}, "page size"),
        ((Q, K, V, TABLE, LENGTHS), {"v_scale": 2.0}, "`v_scale`"),
        ((Q.clone().requires_grad_(), K, V, TABLE, LENGTHS), {}, "no backward"),
    ],
)
def test_refusals(arguments, options, phrase):
    with refused(cute.ArgumentError, phrase):
        paged_attention(*arguments, **options)
