"""Attention to blocks that a mask marks or that each query selects, against float64."""

import pytest
import torch

import cute
from cute.kernels import block_sparse_attention, native_sparse_attention, select_blocks
from tests.helpers import refused
from tests.kernels.attention_support import band_mask, cases, check, check_with_gradients, exact


def spread(mask, block, queries, keys):
    return mask.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[
        ..., :queries, :keys
    ]


@pytest.mark.parametrize(("arch", "block"), [("sm_90a", (128, 128)), ("sm_80", (32, 96))], ids=str)
def test_blocks_that_are_masked_are_not_read(heads, machine, arch, block):
    machine(arch)
    q, k, v = heads(2, 4, 300, 64), heads(2, 2, 400, 64), heads(2, 2, 400, 64)
    blocks = cute.ceil_div((300, 400), block)
    for leading, causal in (((), False), ((2, 4), True), ((2,), False)):
        mask = heads(*leading, *blocks) > 0
        mask[..., 0, :], mask[..., 1], mask[..., -1, -1] = False, False, True
        unread = (torch.arange(400, device=q.device) // block[1] == 1)[:, None]
        junk = (x.masked_fill(unread, torch.nan) for x in (k, v))
        result = block_sparse_attention(q, *junk, mask, causal, block=block)
        visible = spread(mask.repeat_interleave(2, 0) if leading == (2,) else mask, block, 300, 400)
        check(
            result,
            exact(q, k, v, visible & band_mask(300, 400, None, 0 if causal else None, q.device))[0],
        )


@pytest.mark.parametrize(
    ("device", "arch", "block"),
    cases(["sm_90a", (128, 64)], ["sm_90a", (192, 128)], on_a_gpu=[["sm_80", (32, 48)]]),
    indirect=["device"],
    ids=str,
)
def test_gradients_with_a_mask_of_blocks(heads, machine, device, arch, block):
    machine(arch)
    (q, grad_out), (k, v) = heads(2, 2, 2, 300, 64), heads(2, 2, 1, 280, 64)
    mask = heads(2, *cute.ceil_div((300, 280), block)) > -0.3
    visible = spread(mask, block, 300, 280) & band_mask(300, 280, None, 0, device)
    check_with_gradients(
        lambda *x: block_sparse_attention(*x, mask, True, block=block),
        lambda *x: exact(*x, visible)[0],
        (q, k, v),
        grad_out,
    )


@pytest.mark.parametrize(
    ("device", "arch", "block", "group"),
    cases(["sm_90a", 64, 16], on_a_gpu=[["sm_80", 32, 20]]),
    indirect=["device"],
)
def test_gradients_with_selected_blocks(heads, machine, device, arch, block, group):
    """Some indices are repeated, and some select nothing."""
    machine(arch)
    (q, grad_out), (k, v) = heads(2, 1, 2 * group, 12, 64), heads(2, 1, 2, 135, 64)
    indices = (heads(1, 2, 12, 4) * 2 + 1).round().int()
    counts = (indices[..., None] == torch.arange(cute.ceil_div(135, block), device=device)).sum(-2)
    counts = spread(counts, (1, block), 12, 135).repeat_interleave(group, 1)
    visible = (counts > 0) & band_mask(12, 135, None, 123, device)
    check_with_gradients(
        lambda *x: native_sparse_attention(*x, indices, block=block),
        lambda *x: exact(*x, visible, None, lambda s: s + counts.clamp(min=1).log())[0],
        (q, k, v),
        grad_out,
    )


def test_a_mask_of_more_columns_than_are_listed_at_a_time():
    q, k, v = (torch.randn(1, 1, n, 64).half() for n in (20, 4500, 4500))
    mask = torch.rand(2, 282) < 0.3
    result = block_sparse_attention(q, k, v, mask, block=16)
    check(result, exact(q, k, v, spread(mask, (16, 16), 20, 4500))[0])


@pytest.mark.parametrize(("arch", "block", "group"), [("sm_90a", 128, 20), ("sm_80", 32, 3)])
def test_each_query_sees_its_own_blocks(heads, machine, arch, block, group):
    machine(arch)
    q, k, v = heads(2, 2 * group, 6, 64), heads(2, 2, 259, 64), heads(2, 2, 259, 64)
    count = cute.ceil_div(259, block)
    indices = heads(2, 2, 6, count).argsort(-1)[..., :3].contiguous()
    indices[0, 0, 0] = torch.tensor([-1, count, 1 << 32])
    indices[0, 1, :, 0] = -(1 << 40)
    mask = (indices[..., None] == torch.arange(count, device=q.device)).any(-2)
    visible = spread(mask, (1, block), 6, 259).repeat_interleave(group, 1)
    for causal in (False, True):
        result = native_sparse_attention(q, k, v, indices, causal, block=block)
        past = band_mask(6, 259, None, 253 if causal else None, q.device)
        check(result, exact(q, k, v, visible & past)[0])


def test_selecting_the_best_scores(heads, device):
    scores = (heads(2, 3, 70, dtype=torch.float32) * 3).round()
    scores[0, 0, :4] = torch.tensor([torch.inf, torch.nan, -0.0, 0.0])
    scores[0, 1, 2:] = -torch.inf
    ranks = (
        scores.nan_to_num(-1e39, 1e9, -1e9).argsort(dim=-1, descending=True, stable=True).argsort()
    )
    for top_k, threshold in ((5, None), (40, None), (0, None), (99, None), (None, 1.0), (9, 4)):
        wanted = (scores > -torch.inf) & (ranks < (70 if top_k is None else top_k))
        wanted &= scores >= (-torch.inf if threshold is None else threshold)
        assert torch.equal(select_blocks(scores, top_k, threshold=threshold), wanted)


def test_a_threshold_is_rounded_as_the_scores_are():
    scores = torch.tensor([0.69, 0.7]).bfloat16()
    assert select_blocks(scores, threshold=0.7).tolist() == [False, True]


X = torch.zeros(2, 4, 200, 16, dtype=torch.float16)
MASK, INDICES = torch.ones(2, 2, dtype=torch.bool), torch.zeros(2, 4, 200, 3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: block_sparse_attention(X, X, X, MASK, block=64), "needs (2, 4, 4, 4)"),
        (lambda: block_sparse_attention(X, X, X, MASK.expand(3, 2, 2)), "needs (2, 4, 2, 2)"),
        (lambda: block_sparse_attention(X, X, X, MASK.int()), "Int32"),
        (lambda: block_sparse_attention(X, X, X, MASK, block=100), "100"),
        (lambda: native_sparse_attention(X, X, X, INDICES.transpose(1, 2)), "needs (2, 4, 200, 3)"),
        (lambda: native_sparse_attention(X, X, X, INDICES.float()), "Float32"),
        (lambda: select_blocks(X), "which blocks"),
        (lambda: select_blocks(X, -1), "`top_k`"),
        (lambda: select_blocks(X, threshold=torch.nan), "`threshold`"),
        (lambda: select_blocks(torch.zeros(20000), 1), "20,000"),
    ],
)
def test_refusals(call, phrase):
    with refused(cute.ArgumentError, phrase):
        call()
