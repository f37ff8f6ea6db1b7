"""`attention_varlen` against float64, one sequence at a time."""

from itertools import accumulate, pairwise

import pytest
import torch

import cute
from cute.kernels import attention_varlen
from tests.helpers import refused
from tests.kernels.attention_support import (
    band_mask,
    cases,
    check,
    check_close,
    exact,
    with_gradients,
)
from tests.kernels.gemm_support import only_on_a_gpu
from tests.kernels.traps import assert_traps

slow = pytest.mark.slow
QUERIES, KEYS = [130, 0, 1, 128, 7, 40], [130, 9, 200, 0, 3, 64]


def offsets_of(lengths, device="cpu"):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def each_alone(q, k, v, offsets, visible, **options):
    """`visible` is a function of a sequence's number and of its two lengths."""
    results = []
    for number, (queries, keys) in enumerate(
        zip(*(pairwise(x.tolist()) for x in offsets), strict=True)
    ):
        own = q[slice(*queries)], k[slice(*keys)], v[slice(*keys)]
        mask = visible(number, len(own[0]), len(own[1]))
        results.append(exact(*(x.transpose(0, 1)[None] for x in own), mask, **options)[0][0])
    results = torch.cat(results, 1).transpose(0, 1)
    return torch.nn.functional.pad(results, (0, 0, 0, 0, 0, len(q) - len(results)))


def compare(heads, device, lengths, visible, head_dim=64, reference=None, **options):
    """Each array ends with tokens that are in no sequence, and are NaN."""
    offsets = [offsets_of(each, device) for each in lengths]
    queries, keys = map(sum, lengths)
    q, grad_out = (heads(queries + 150, 2, head_dim) for _ in range(2))
    k, v = (heads(keys + 5, 1, head_dim) for _ in "kv")
    q[queries:] = k[keys:] = v[keys:] = grad_out[queries:] = torch.nan
    ours = with_gradients(lambda *x: attention_varlen(*x, *offsets, **options), (q, k, v), grad_out)
    wanted = with_gradients(
        lambda *x: each_alone(*x, offsets, visible, **reference or {}),
        [x.double() for x in (q, k, v)],
        grad_out,
    )
    check(ours[0], wanted[0])
    for own, right, used in zip(ours[1:], wanted[1:], (queries, keys, keys), strict=True):
        check_close(own, right)
        assert not own[used:].any()


def causal(_, queries, keys):
    return band_mask(queries, keys, high=keys - queries)


@pytest.mark.parametrize(
    ("device", "arch"), cases(["sm_90a"], on_a_gpu=[["sm_80"]]), indirect=["device"]
)
def test_sequences_of_any_length(heads, machine, device, arch):
    machine(arch)
    compare(heads, device, (QUERIES, KEYS), causal, causal=True)
    options = {"window": (20, 3), "align_ends": False}
    compare(heads, device, (QUERIES, KEYS), lambda _, *x: band_mask(*x, -20, 3), **options)


@slow
@pytest.mark.parametrize("head_dim", [64, 128])
def test_dq_can_be_summed_atomically(heads, machine, device, head_dim):
    machine()
    compare(heads, device, (QUERIES, KEYS), causal, head_dim, causal=True, deterministic=False)


@slow
def test_a_function_gets_distances_within_a_sequence(heads, machine, device):
    def modify(scores):
        i, j = (torch.arange(n, device=device) for n in scores.shape[2:])
        return scores + (j - i[:, None]) / 50

    machine()
    options = {"causal": True, "score_mod": lambda x, b, h, i, j: x + (j - i) / 50}
    compare(heads, device, (QUERIES, KEYS), causal, 128, {"modify": modify}, **options)


@only_on_a_gpu
def test_a_mask_gets_the_sequence_and_indices_within_it(heads, machine, device):
    machine()
    prefixes, sinks = torch.tensor([129, 0, 70, 5, 2, 0], device=device), heads(2)
    compare(
        heads,
        device,
        (QUERIES, KEYS),
        lambda s, *x: band_mask(*x, high=0) | (torch.arange(x[1]) < int(prefixes[s])),
        reference={"sinks": sinks},
        mask_mod=lambda b, h, i, j: (j <= i) | (j < prefixes[b]),
        sinks=sinks,
    )


@slow
def test_more_sequences_than_one_block_checks():
    lengths = [n * 7 % 11 for n in range(300)]
    compare(lambda *x: torch.randn(x).half(), "cpu", (lengths, lengths), causal, causal=True)


@only_on_a_gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_many_long_sequences(heads, device, head_dim):
    lengths = [n * 397 % 1500 for n in range(40)]
    compare(heads, device, (lengths, lengths), causal, head_dim, causal=True)


X, OFFSETS = torch.zeros(10, 2, 64).half(), offsets_of([4, 6])


def test_the_log_sum_exp_and_an_empty_batch():
    lse = attention_varlen(X, X, X, OFFSETS, OFFSETS, return_lse=True)[1]
    torch.testing.assert_close(lse.exp(), torch.tensor([4.0] * 4 + [6.0] * 6).expand(2, 10))
    assert not attention_varlen(X + 1, X, X + 1, OFFSETS[:1], OFFSETS[:1]).any()


@pytest.mark.parametrize("offsets", [[0, 7, 6], [1, 4, 10], [0, 4, 11], [0, -1, 10]], ids=str)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_bad_offsets_fail_an_assertion(offsets, name):
    given = {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS, name: torch.tensor(offsets).int()}
    with pytest.raises(cute.RunTimeCheckError, match=f"`{name}` must start at 0"):
        attention_varlen(X, X, X, **given)


@pytest.mark.gpu
def test_offsets_that_decrease_trap():
    assert_traps(
        "x = torch.zeros(10, 2, 64).half()",
        "kernels.attention_varlen(x, x, x, *[torch.tensor([0, 5 * index, 6])] * 2)",
    )


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((X[None], X, X, OFFSETS, OFFSETS), "(tokens, heads, head_dim)"),
        ((X, X, X[:9], OFFSETS, OFFSETS), "`v` needs (10, 2, 64)"),
        ((X, X, X, OFFSETS, OFFSETS[:2]), "`cu_seqlens_k` needs (3,)"),
        ((X, X, X, OFFSETS[:0], OFFSETS[:0]), "`cu_seqlens_q` needs (1,)"),
        ((X, X, X, OFFSETS.float(), OFFSETS), "Float32"),
    ],
)
def test_refusals(arguments, phrase):
    with refused(cute.ArgumentError, phrase):
        attention_varlen(*arguments)
