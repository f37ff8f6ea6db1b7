"""Atomics, reductions into memory, and bounds on loads and stores."""

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import compiled, instructions, numbers, run

slow, gpu = pytest.mark.slow, pytest.mark.gpu
DEVICES = [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=gpu)]


@pytest.fixture(
    params=[
        "loops",
        *(pytest.param(each, marks=slow) for each in ("sm_80", "sm_90a")),
        pytest.param("cuda", marks=gpu),
    ]
)
def launch(request):
    def launch(body, *arrays, **options):
        if request.param == "loops":
            kernel = cute.kernel(body)
            cute.jit(lambda *given: kernel(*given).launch(block=128, **options))(*arrays)
        elif request.param == "cuda":
            run(body, *arrays, device="cuda", **options)
        else:
            with cute.testing.checked():
                run(body, *arrays, arch=request.param, **options)

    return launch


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        *(pytest.param(x, marks=slow) for x in (torch.bfloat16, torch.int16)),
        pytest.param(torch.float32, marks=slow),
    ],
)
def test_blocks_combine_their_tiles(launch, dtype):
    def kernel(x, total, greatest, least):
        own = tile.load(x, (cute.arch.block_idx()[0], 0, 0), (8, 128))
        tile.atomic_add(total, own, (0, 0))
        tile.atomic_max(greatest, own[0], (0,))
        tile.atomic_min(least, own[0], (0,))

    x = numbers(5, 7, 120, dtype=dtype)
    if dtype.is_floating_point:
        x[2, 0, 3] = torch.nan
    found = [torch.zeros_like(x[0]), x[0, 0].clone(), x[0, 0].clone()]
    launch(kernel, x, *found, grid=5)
    expected = [x.sum(0).to(dtype), x[:, 0].amax(0), x[:, 0].amin(0)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_swaps_return_the_old_values(launch):
    def kernel(x, old):
        at = tile.iota(16)
        tile.store(old, tile.atomic_cas(x, at % 4, -at, (0,)), (0, 0))
        tile.store(old, tile.atomic_exch(x, at, (0,)), (1, 0))
        tile.store(old, tile.atomic_xor(x, 5, (0,), (16,)), (2, 0))

    at = torch.arange(16, dtype=torch.int32)
    x, old = at % 3, torch.zeros(3, 16, dtype=torch.int32)
    launch(kernel, x, old)
    assert torch.equal(old, torch.stack([at % 3, torch.where(at % 3 == at % 4, -at, at % 3), at]))
    assert torch.equal(x, at ^ 5)


def last_block_sums(sem):
    def kernel(x, parts, count, total):
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        tile.store(parts, tile.load(x, (block, 0), (512,)) * 2, (block, 0))
        if tile.atomic_add(count, 1, (0,), sem=sem) == blocks - 1:
            tile.store(total, tile.load(parts, (0, 0), (4, 512)).sum(0))

    x = numbers(4, 512, dtype=torch.float32)
    return kernel, x, torch.zeros_like(x), torch.zeros(4, dtype=torch.int32), torch.zeros(512)


def test_an_order_holds_for_the_whole_block(launch):
    kernel, x, *others = last_block_sums("acq_rel")
    launch(kernel, x, *others, grid=4)
    assert torch.equal(others[-1], 2 * x.sum(0))


@slow
def test_a_relaxed_atomic_orders_nothing(checked):
    with pytest.raises(cute.RaceError):
        run(*last_block_sums(None), grid=4)


@pytest.mark.parametrize("device", DEVICES)
def test_accumulators_are_reduced_by_tma_in_a_loop(checked, device):
    def kernel(a, b, c, rows):
        right = tile.load(b, (cute.arch.block_idx()[0] * 64, 0), (64, 64))
        for i in tile.pipelined(cute.ceil_div(a.shape[0], 64), stages=2):
            left = tile.load(a, (i * 64, cute.arch.block_idx()[0] * 64), (64, 64))
            tile.atomic_add(c, left @ right, (i * 64, 0))
        tile.atomic_add(rows, right.to(cute.Float32), (0, 0))

    a, b, c, rows = (
        numbers(250, 192),
        numbers(192, 64, seed=1),
        torch.ones(250, 64),
        torch.zeros(64, 64),
    )
    found = instructions(run(kernel, a, b, c, rows, grid=3, device=device))
    assert torch.equal(c, a.float() @ b.float() + 1)
    assert torch.equal(rows, b.float().view(3, 64, 64).sum(0))
    assert found["cp.reduce.async.bulk.tensor"]
    assert found["red.relaxed.gpu.global.add.v4.f32"]
    assert not found["atom"]


@pytest.mark.parametrize("end", [(5, None), pytest.param((99, 11), marks=slow)])
def test_a_bound_ends_the_tensor(launch, end):
    def kernel(x, loaded, stored):
        tile.store(loaded, tile.load(x, (2, 0), (8, 16), end=end, fill=-1))
        tile.store(stored, 7, (2, 0), (8, 16), end=end)

    x, loaded, stored = numbers(12, 16), numbers(8, 16), numbers(12, 16)
    inside = torch.zeros(12, 16, dtype=torch.bool)
    inside[2 : min(end[0], 10), : end[1]] = True
    launch(kernel, x, loaded, stored)
    assert torch.equal(loaded, torch.where(inside, x, -1)[2:10])
    assert torch.equal(stored, torch.where(inside, 7, x))


@pytest.mark.parametrize("device", DEVICES)
def test_bounds_keep_tma_and_keep_out_what_follows(checked, device):
    def kernel(x, starts, ends, grams, rows):
        block = cute.arch.block_idx()[0]
        start, end, acc = starts[block], ends[block], tile.zeros((64, 64))
        for row in tile.pipelined(start, end, 64, stages=2):
            part = tile.load(x, (row, 1, 0), (64, None, 64), end=(end, None, None))
            acc = tile.gemm(part.T, part, acc)
        tile.store(grams, acc, (block, 0, 0))
        tile.store(rows, acc, (start, 0), end=(end, None))

    x, bounds = numbers(260, 2, 64), [(0, 5), (7, 150), (155, 155), (215, 300)]
    x[5:7] = x[150:215] = torch.nan
    starts, ends = torch.tensor(bounds, dtype=torch.int32).T.contiguous()
    grams, rows = torch.zeros(4, 64, 64), torch.zeros(260, 64)
    found = instructions(run(kernel, x, starts, ends, grams, rows, grid=4, device=device))
    expected = torch.zeros(400, 64)
    for gram, (start, end) in zip(grams, bounds, strict=True):
        assert torch.equal(gram, x[start:end, 1].float().T @ x[start:end, 1].float())
        expected[start : min(end, start + 64)] = gram[: end - start]
    assert torch.equal(rows, expected[:260])
    assert found["cp.async.bulk.tensor.5d"]
    assert found["cp.async.bulk.tensor.4d"]
    assert not found["st.global"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: tile.atomic_or(x, 1, (0, 0)), "no atomic_or for Float16"),
        (lambda x: tile.atomic_add(x, 1, (0, 0), sem="strong"), "`sem` cannot be"),
        (lambda x: tile.atomic_cas(x, "one", 1, (0, 0)), "`expected` must be"),
        (lambda x: tile.load(x, (0, 0), (4, 4), end=3), "`end` cannot be"),
        (lambda x: tile.load(x, (0, 0), (4, 4), end=(1.5, None)), "is not an integer"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    def kernel(x):
        mistake(x)

    with pytest.raises(cute.CuteError, match=message) as raised:
        compiled(kernel, numbers(16, 16))
    assert "test_atomics.py" in str(raised.value)
