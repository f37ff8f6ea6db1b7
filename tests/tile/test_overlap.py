"""Work that goes on while a wgmma runs. It changes the waits, and never the result."""

import re

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import compiled, numbers, run


def chain(bounds, *, reads_acc_first=False, **options):
    """As attention, with a running maximum in place of the softmax."""

    def kernel(q, k, v, out):
        queries, acc = tile.load(q, (0, 0), (128, 32)), tile.full((128, 32), 1.0)
        top = tile.zeros((128, 1))
        for step in tile.pipelined(*bounds(k.shape[0] // 32), **options):
            if reads_acc_first:
                acc = -acc
            scores = tile.gemm(queries, tile.load(k, (32 * step, 0), (32, 32)).T)
            top = tile.maximum(top, scores.max(1, keepdims=True))
            weights = (scores - top).to(cute.Float16)
            acc = tile.gemm(weights, tile.load(v, (32 * step, 0), (32, 32)), -acc)
        tile.store(out, acc + top)

    return kernel


def expected(q, k, v, steps, sign=-1):
    top, acc = torch.zeros(128, 1), torch.ones(128, 32)
    for step in steps:
        keys, values = (each[32 * step : 32 * step + 32].float() for each in (k, v))
        scores = q.float() @ keys.T
        top = torch.maximum(top, scores.amax(1, keepdim=True))
        acc = (scores - top) @ values + sign * acc
    return acc + top


def operands(count):
    q, k, v = (numbers(rows, 32, seed=n) for n, rows in enumerate((128, 32 * count, 32 * count)))
    return q, k, v, torch.zeros(128, 32)


def waits(function):
    return [int(each) for each in re.findall(r"wgmma.wait_group.sync.aligned\s+(\d)", function.ptx)]


@pytest.mark.parametrize(
    ("bounds", "options", "wanted"),
    [
        (lambda n: (n,), {"overlap": True, "alternate": True}, [0, 0, 0, 1]),
        (lambda n: (n - 1, 0, -2), {"overlap": True, "stages": 3}, [0, 0, 0, 1]),
        (lambda n: (n,), {"overlap": True, "alternate": True, "stages": 1}, [0, 0]),
    ],
)
def test_a_loop_of_any_length(device, bounds, options, wanted):
    kernel = chain(bounds, **options)
    for count in (0, 1, 2, 7):
        *arrays, out = operands(count)
        function = run(kernel, *arrays, out, device=device, block=256)
        assert torch.equal(out, expected(*arrays, range(*bounds(count))))
    assert sorted(waits(function)) == wanted and "serialized" not in function.ptxas_report
    assert bool(re.search(r"\sbar\S*\.arrive", function.ptx)) == ("alternate" in options)


def test_a_gemm_is_not_delayed_past_a_reader_of_its_result(device):
    *arrays, out = operands(3)
    kernel = chain(lambda n: (n,), reads_acc_first=True, overlap=True)
    function = run(kernel, *arrays, out, device=device, block=256)
    assert torch.equal(out, expected(*arrays, range(3), sign=1)) and waits(function) == [0, 0]


def tied(**options):
    """The keys are also the values, and the queries stay in registers."""

    def kernel(q, k, out):
        queries, acc = tile.in_registers(tile.load(q, shape=(64, 64))), tile.zeros((64, 64))
        for step in tile.pipelined(k.shape[0] // 64, **options):
            keys = tile.load(k, (64 * step, 0), (64, 64))
            signs = tile.where(tile.gemm(queries, keys.T) > 0, 1.0, -1.0)
            acc = tile.gemm(signs.to(keys.dtype), keys, acc)
        tile.store(out, acc)

    return kernel


def test_a_delayed_gemm_can_share_its_operand_with_the_first(device):
    for count in (0, 1, 7):
        q, k, out = numbers(64, 64), numbers(64 * count, 64, seed=1), torch.ones(64, 64)
        function = run(tied(overlap=True, stages=3), q, k, out, device=device)
        assert torch.equal(out, torch.where(q.float() @ k.float().T > 0, 1.0, -1.0) @ k.float())
    assert 1 in waits(function) and "serialized" not in function.ptxas_report


def test_an_operand_that_a_loop_keeps_in_registers_is_used_again_after_it():
    """Without that use, ptxas 12.9 can overwrite it with another wgmma's operand."""
    ptx = compiled(tied(), numbers(64, 64), numbers(128, 64), torch.zeros(64, 64)).ptx
    assert ptx.rpartition("wgmma.mma_async")[2].count("nanosleep") == 64 * 64 // 128 // 2


def test_so_is_an_invariant_operand_that_the_loop_computes(device):
    def kernel(q, k, out):
        x = tile.load(q, shape=(64, 64))
        queries, acc = tile.gemm(x, x), tile.zeros((64, 64))
        for step in tile.pipelined(k.shape[0] // 64):
            keys = tile.load(k, (64 * step, 0), (64, 64))
            scores = tile.gemm(tile.where(queries > 0, 1.0, 0.0).to(keys.dtype), keys.T)
            acc = tile.gemm(scores.to(keys.dtype), keys, acc)
        tile.store(out, acc)

    q, k, out = numbers(64, 64), numbers(192, 64, seed=1), torch.ones(64, 64)
    ptx = run(kernel, q, k, out, device=device).ptx
    q, k = q.float(), k.float()
    assert torch.equal(out, (q @ q > 0).float() @ k.T @ k)
    assert ptx.rpartition("wgmma.mma_async")[2].count("nanosleep") == 64 * 64 // 128 // 2


def test_an_operand_from_a_shared_tile_that_the_loop_writes_is_not_invariant(device):
    def kernel(k, out):
        staged, acc = tile.shared((64, 64), cute.Float16), tile.zeros((64, 64))
        for step in range(k.shape[0] // 64):
            staged.store(keys := tile.load(k, (64 * step, 0), (64, 64)))
            acc = tile.gemm(tile.in_registers(staged.load() + 1), keys, acc)
        tile.store(out, acc)

    k, out = numbers(128, 64), torch.ones(64, 64)
    run(kernel, k, out, device=device)
    assert torch.equal(out, sum((x + 1) @ x for x in k.float().split(64)))


def test_a_wgmma_is_waited_for_where_its_result_is_read():
    def kernel(a, out):
        x = tile.load(a, (0, 0), (64, 64))
        first, second = tile.gemm(x, x), tile.gemm(x, x.T)
        tile.store(out, cute.exp(first) + second)

    assert waits(compiled(kernel, numbers(64, 64), torch.zeros(64, 64))) == [1, 0]


def test_an_operand_is_not_overwritten_while_a_wgmma_reads_it(device):
    def kernel(a, out):
        staged = tile.shared((128, 128), cute.Float16)
        staged.store(tile.load(a, (0, 0), (128, 128)) + 1)
        first = tile.gemm(staged, staged)
        staged.store(2)
        tile.store(out, tile.gemm(staged, staged) + first)

    a, out = numbers(128, 128), torch.zeros(128, 128)
    run(kernel, a, out, device=device, block=256)
    assert torch.equal(out, (a.float() + 1) @ (a.float() + 1) + 512)
