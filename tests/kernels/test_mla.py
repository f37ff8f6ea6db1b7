"""`mla_decode` against float64."""

import re
from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import cute
from cute.kernels import mla_decode
from cute.kernels.fmha import mla
from cute.runtime.dlpack import describe
from tests.helpers import refused
from tests.kernels.attention_support import cases, check, error, exact
from tests.kernels.gemm_support import only_on_a_gpu
from tests.kernels.traps import assert_traps


def paged(heads, lengths, count):
    """Queries, and a cache in which all but the requests' own keys are NaN."""
    width = cute.ceil_div(max(lengths), 64)
    q, cache = heads(len(lengths), count, 576), heads(len(lengths) * width, 64, 576)
    table = heads(len(cache), dtype=torch.float32).argsort().int().view(len(lengths), width)
    lengths = torch.tensor(lengths, dtype=torch.int32, device=q.device)
    exists = torch.arange(width * 64, device=q.device) < lengths[:, None]
    cache[table] = cache[table].masked_fill(~exists.view(-1, width, 64, 1), torch.nan)
    return q, cache, table, lengths


def gathered(q, cache, table, lengths):
    """As the arguments of dense attention, whose queries are the heads."""
    is_there = (table >= 0) & (table < len(cache))
    visible = torch.arange(table.shape[1] * 64, device=q.device) < lengths[:, None]
    visible &= is_there.repeat_interleave(64, 1)
    keys = cache[table * is_there].flatten(1, 2).masked_fill(~visible[..., None], 0)[:, None]
    return q[:, None], keys, keys[..., :512], visible[:, None, None]


def compare(*arguments):
    result, dense = mla_decode(*arguments), gathered(*arguments)
    wanted = exact(*dense)[0][:, 0]
    check(result, wanted)
    theirs = scaled_dot_product_attention(*dense)[:, 0].nan_to_num()
    assert error(result, wanted) <= 2 * error(theirs, wanted)


@pytest.mark.parametrize(
    ("arch", "count", "multiprocessors"),
    [("sm_90a", 16, 7), ("sm_90a", 72, 14), ("sm_90a", 40, 5), ("sm_86", 20, 14)],
)
def test_requests_of_any_length(heads, machine, arch, count, multiprocessors):
    machine(arch, multiprocessors)
    compare(*paged(heads, [1, 0, 700, 64, 0, 130], count))


@pytest.mark.parametrize("count", [16, 128])
def test_equal_weights_are_not_rounded(heads, machine, count):
    machine(multiprocessors=4)
    q, cache, table, lengths = paged(heads, [15, 61, 53, 188], count)
    cache = cache.where(cache.isnan(), 3)
    assert (mla_decode(q * 0, cache, table, lengths) == 3).all()


@pytest.mark.parametrize(
    ("device", "arch", "page_size", "shape"),
    cases(["sm_90a", 16, (16,)], ["sm_90a", 64, (3, 24)], on_a_gpu=[["sm_86", 32, (2, 5)]]),
    indirect=["device"],
    ids=str,
)
def test_other_page_sizes_and_several_queries(heads, machine, arch, page_size, shape):
    machine(arch, 14)
    _, cache, table, lengths = arguments = paged(heads, [2, 0, 700], 1)
    q, keys, parts = heads(3, *shape, 576), gathered(*arguments)[1], 64 // page_size
    table = (table[..., None] * parts + torch.arange(parts, device=q.device)).flatten(1)
    result = mla_decode(q, cache.view(-1, page_size, 576), table, lengths)
    q = q.view(3, -1, shape[-1], 576).transpose(1, 2)
    positions = lengths[:, None] + torch.arange(-q.shape[2], 0, device=q.device)
    visible = torch.arange(keys.shape[2], device=q.device) <= positions[:, None, :, None]
    wanted = exact(q, keys, keys[..., :512], visible)[0].transpose(1, 2)
    check(result, wanted.reshape(3, *shape, 512))


def test_one_request_is_split_among_many_workers(heads, machine):
    machine(multiprocessors=40)
    compare(*paged(heads, [4500], 3))


def test_more_requests_than_are_scanned_at_a_time():
    compare(
        *paged(
            lambda *shape, dtype=torch.float16: torch.randn(shape).to(dtype),
            [n * 7 % 100 for n in range(300)],
            2,
        )
    )


@pytest.mark.parametrize("count", [16, 128])
@pytest.mark.parametrize("size", [2.0**10, 2.0**40, -(2.0**40)])
def test_large_scores_that_tie_across_splits(heads, machine, count, size):
    machine(multiprocessors=14)
    q, cache, table, lengths = paged(heads, [700, 0, 130], count)
    q[..., :512] = 0
    q[..., 512:] = q[..., 512:].round().abs() * size
    cache[..., 512:] = (cache[..., 512:513] > 0) * abs(size) + abs(size)
    arguments = q, cache, table, lengths
    check(mla_decode(*arguments), exact(*gathered(*arguments))[0][:, 0])


@pytest.mark.parametrize(("count", "index"), [(16, torch.int32), (128, torch.int64)])
def test_pages_past_the_lengths_are_ignored(heads, machine, count, index):
    machine(multiprocessors=7)
    q, cache, table, lengths = paged(heads, [320] * 4, count)
    table, lengths = table.to(index), lengths.to(index)
    table[0, 2], table[0, 3], table[3] = len(cache), -1, torch.iinfo(index).max
    lengths[0], lengths[2], lengths[3] = 128, 320, -5
    compare(q, cache, table, lengths)
    assert not mla_decode(q, cache[:0], table, lengths * 0).any()


@pytest.mark.parametrize(("count", "page"), [(16, -1), (16, 6), (128, -1), (128, 2**32)])
@pytest.mark.parametrize("way", [nullcontext, cute.testing.checked], ids=["loops", "checked"])
def test_a_page_that_is_not_in_the_cache_fails_an_assertion(way, count, page):
    q, cache, table, lengths = paged(
        lambda *shape, dtype=torch.bfloat16: torch.randn(shape).to(dtype), [64, 129], count
    )
    table = table.to(torch.int32 if count == 16 else torch.int64)
    table[1, 2] = page
    with way(), pytest.raises(cute.RunTimeCheckError, match="not in `kv_cache`"):
        mla_decode(q, cache, table, lengths)


@pytest.mark.parametrize(("excess", "index"), [(1, torch.int32), (2**32, torch.int64)])
def test_a_length_beyond_the_table_fails_an_assertion(excess, index):
    q, cache = torch.zeros(2, 16, 576).bfloat16(), torch.zeros(2, 64, 576).bfloat16()
    table, lengths = torch.tensor([[0], [1]], dtype=index), torch.tensor([64, 64], dtype=index)
    mla_decode(q, cache, table, lengths)
    lengths[1] += excess
    with pytest.raises(cute.RunTimeCheckError, match="more than its row of `block_table`"):
        mla_decode(q, cache, table, lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [16, 128])
def test_a_page_that_is_not_in_the_cache_traps(count):
    assert_traps(
        f"q, cache = torch.zeros(1, {count}, 576).half(), torch.zeros(2, 64, 576).half()",
        "kernels.mla_decode(q, cache, torch.tensor([[0, index]]), torch.tensor([65]))",
    )


def test_many_heads_keep_their_wgmmas_asynchronous(checked):
    arrays = Q[:, :1].repeat(1, 128, 1), CACHE, TABLE, LENGTHS
    q, *others = (describe(each, "an array") for each in arrays)
    call = mla._plan(q, *others, None, mla._results(q, *others)[0].described(q.device))
    assert "many_heads_kernel" in call.compiled.ptx
    assert not re.search("serializ|ignored", call.compiled.ptxas_report)


@only_on_a_gpu
@pytest.mark.parametrize("count", [16, 32, 128])
def test_a_graph_follows_the_lengths(heads, count):
    q, cache, table, lengths = arguments = paged(heads, [n * 97 % 3000 for n in range(70)], count)
    compare(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = mla_decode(*arguments)
    lengths //= 3
    graph.replay()
    check(result, exact(*gathered(q, cache, table, lengths))[0][:, 0])


Q, CACHE = torch.zeros(2, 16, 576).half(), torch.zeros(3, 64, 576).half()
TABLE, LENGTHS = torch.zeros(2, 4).int(), torch.zeros(2).int()


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ((Q[0], CACHE, TABLE, LENGTHS), "(16, 576)"),
        ((Q[..., :512], CACHE, TABLE, LENGTHS), "`q` needs (2, 16, 576)"),
        ((Q, CACHE[:, :16, :512], TABLE, LENGTHS), "`kv_cache` needs (3, 16, 576)"),
        ((Q, CACHE.bfloat16(), TABLE, LENGTHS), "BFloat16"),
        ((Q, CACHE, TABLE[:1], LENGTHS), "`block_table` needs (2, 4)"),
        ((Q, CACHE, TABLE, LENGTHS.float()), "`seq_lens` holds Float32"),
        ((Q, CACHE, TABLE[:, :1].expand(2, 1 << 24), LENGTHS), "16777216"),
    ],
)
def test_refusals(arguments, phrase):
    with refused(cute.ArgumentError, phrase):
        mla_decode(*arguments)
