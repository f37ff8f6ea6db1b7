"""Tile programs on tcgen05, run on the executor. None of this has run on a card."""

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import compiled, instructions, numbers, run

pytestmark = pytest.mark.usefixtures("checked")
slow = pytest.mark.slow


def gemm_kernel(rows, columns, depth=64, stages=3, start=0.0):
    def kernel(a, b, c):
        i, j, _ = cute.arch.block_idx()
        acc = tile.full((rows, columns), start, cute.Float32)
        for k in tile.pipelined(a.shape[1] // depth, stages=stages):
            left = tile.load(a, (i * rows, k * depth), (rows, depth))
            acc = tile.gemm(left, tile.load(b, (j * columns, k * depth), (columns, depth)).T, acc)
        tile.store(c, acc.to(c.element_type), (i * rows, j * columns))

    return kernel


def multiply(rows, columns, k=256, start=0.0, dtype=torch.float16, **launch):
    a, b = numbers(4 * rows - 8, k, dtype=dtype), numbers(2 * columns, k, dtype=dtype, seed=1)
    c = torch.full((len(a), len(b)), torch.nan)
    kernel = gemm_kernel(rows, columns, 128 // a.element_size(), start=start)
    function = run(kernel, a, b, c, arch="sm_100a", grid=(4, 2), **launch)
    assert torch.equal(c, a.float() @ b.float().T + start)
    assert " 0 bytes spill stores" in function.ptxas_report
    return function


@pytest.mark.parametrize(
    ("rows", "columns", "launch"),
    [
        (128, 64, {"persistent": 1}),
        pytest.param(128, 256, {"block": 256}, marks=slow),
        pytest.param(64, 32, {"persistent": 3}, marks=slow),
        pytest.param(192, 32, {"block": 384}, marks=slow),
        pytest.param(256, 64, {"block": 256, "persistent": 2}, marks=slow),
        pytest.param(128, 64, {"cluster": (2, 2), "persistent": 4}, marks=slow),
    ],
)
def test_a_gemm_has_load_mma_and_epilogue_roles(rows, columns, launch):
    function = multiply(rows, columns, **launch)
    used = instructions(function)
    assert used["tcgen05.mma.cta_group::1"] and not used["mma.sync"] + used["tcgen05.st"]
    block = launch.get("block", 128)
    shares_registers = block > 128  # Then the two extra warps are padded to a warpgroup.
    assert f".reqntid {block + (128 if shares_registers else 64)}," in function.ptx
    assert bool(used["setmaxnreg"]) == shares_registers


@pytest.mark.parametrize("persistent", [2, pytest.param(False, marks=slow)])
def test_two_blocks_that_share_b_become_a_pair(persistent):
    used = instructions(multiply(128, 64, cluster=(2, 1), persistent=persistent))
    assert used["tcgen05.mma.cta_group::2"] == 4 and not used["tcgen05.mma.cta_group::1"]


@slow
@pytest.mark.parametrize(("blocks", "instruction"), [(1, 0x8400010), (2, 0x10400010)])
def test_the_descriptors_are_those_of_cutlass(blocks, instruction):
    """nvcc and CuTe give these values, for f16 tiles of 128 x 256 x 64 in each block."""
    a, c = numbers(256, 256), torch.zeros(256, 256)
    launch = {"grid": (2, 1), "cluster": (blocks, 1)}
    ptx = compiled(gemm_kernel(128, 256), a, a, c, arch="sm_100a", **launch).ptx
    matrices = [0x4000404000010000 + 2 * step for step in range(4)]
    assert all(f", {each};" in ptx for each in (instruction, *matrices))


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_other_types(dtype):
    assert instructions(multiply(128, 32, dtype=dtype))["tcgen05.mma"] == 4


@slow
def test_a_loop_of_no_iterations_gives_zeros():
    a, c = numbers(128, 32), torch.ones(128, 32)
    run(gemm_kernel(128, 32), a, a, c, arch="sm_100a")
    assert not c.any()


@slow
def test_an_accumulator_that_starts_elsewhere_stays_in_tensor_memory():
    used = instructions(multiply(128, 32, start=2.0))
    assert used["tcgen05.st"] == used["tcgen05.ld"] == 2


@slow
def test_a_spare_warpgroup_reads_an_accumulator_that_no_mma_has_followed():
    """Both warpgroups hold all 64 x 8 values, and only the first stores them in tensor memory."""
    a, c = numbers(64, 32), torch.zeros(64, 8)
    run(gemm_kernel(64, 8, start=2.0), a, a, c, arch="sm_100a", block=256)
    assert (c == 2).all()


@slow
@pytest.mark.parametrize(("rows", "block"), [(128, 128), (128, 256), (64, 128), (64, 256)])
@pytest.mark.parametrize("overlap", [False, True])
def test_chained_gemms_take_a_from_tensor_memory(rows, block, overlap):
    def kernel(q, k, v, out):
        queries, acc = tile.load(q, (0, 0), (rows, 64)), tile.zeros((rows, 64))
        for step in tile.pipelined(3, overlap=overlap, alternate=True):
            scores = queries @ tile.load(k, (step * 32, 0), (32, 64)).T
            weights = (scores - scores.max(1, keepdims=True)).to(cute.Float16)
            acc = tile.gemm(weights, tile.load(v, (step * 32, 0), (32, 64)), acc * 2)
        tile.store(out, acc)

    q, k, v = (numbers(n, 64, seed=seed) for seed, n in enumerate((rows, 96, 96)))
    out, wanted = torch.zeros(rows, 64), 0
    function = run(kernel, q, k, v, out, arch="sm_100a", block=block)
    for keys, values in zip(k.float().split(32), v.float().split(32), strict=True):
        scores = q.float() @ keys.T
        wanted = 2 * wanted + (scores - scores.max(1, keepdim=True).values) @ values
    assert torch.equal(out, wanted) and not instructions(function)["mma.sync"]


def test_an_accumulator_that_tensor_memory_has_no_room_for_stays_in_registers():
    """As in MLA, 64 rows of 512 columns would leave none for the scores."""

    def kernel(q, kv, out):
        queries, acc = tile.load(q, (0, 0), (64, 32)), tile.zeros((64, 512))
        for step in tile.pipelined(2, stages=2):
            values = tile.load(kv, (step * 32, 0), (32, 512))
            acc = tile.gemm((queries @ values[:, :32].T).to(cute.Float16), values, acc)
        tile.store(out, acc)

    q, kv, out = numbers(64, 32), numbers(64, 512, seed=1), torch.zeros(64, 512)
    used = instructions(run(kernel, q, kv, out, arch="sm_100a", block=256))
    assert torch.equal(out, q.float() @ kv[:, :32].float().T @ kv.float())
    assert used["tcgen05.mma"] and used["mma.sync"]


@slow
@pytest.mark.parametrize("are_live_together", [False, True])
def test_only_accumulators_that_are_live_together_must_fit(are_live_together):
    def kernel(a, out):
        left = tile.load(a, (0, 0), (64, 64))
        results = (left @ tile.load(a, (n, 0), (256, 64)).T for n in range(3))
        for n, result in enumerate(list(results) if are_live_together else results):
            tile.store(out, result, (64 * n, 0))

    a, out = numbers(258, 64), torch.zeros(192, 256)
    used = instructions(run(kernel, a, out, arch="sm_100a", block=512))
    assert torch.equal(out, torch.cat([a[:64].float() @ a[n:][:256].float().T for n in range(3)]))
    assert used["tcgen05.mma"] and bool(used["mma.sync"]) == are_live_together
