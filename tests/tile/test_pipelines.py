"""Pipelined loops and schedules: they change the instructions, and never the result."""

import re

import pytest
import torch

import cute
from cute import tile
from tests.helpers import refused
from tests.tile.support import TARGETS, compiled, instructions, numbers, run

both = pytest.mark.parametrize("arch", TARGETS)


@both
@pytest.mark.parametrize("stages", [1, 2, 3, 6])
def test_a_shared_tile_that_is_read_before_it_is_filled(device, arch, stages):
    def kernel(a, out):
        staged = tile.shared((16, 64), cute.Float32)
        staged.store(0)
        acc = tile.zeros((16, 64))
        for k in tile.pipelined(4, stages=stages):
            acc += staged.load()
            staged.store(tile.load(a, (k, 0, 0), (16, 64)))
        tile.store(out, acc)

    a, out = torch.arange(1.0, 5).repeat_interleave(1024).view(4, 16, 64), torch.zeros(16, 64)
    run(kernel, a, out, device=device, arch=arch)
    assert (out == 6).all()


def test_a_vector_that_tma_fills_is_aligned_after_a_smaller_allocation(device):
    def kernel(a, out):
        cute.utils.SmemAllocator().allocate_tensor(cute.Float32, 24)
        acc = tile.zeros(128)
        for k in tile.pipelined(4, stages=3):
            acc += tile.load(a, (k, 0), (128,))
        tile.store(out, acc)

    a, out = numbers(4, 128, dtype=torch.float32), torch.zeros(128)
    run(kernel, a, out, device=device)
    assert torch.equal(out, a.sum(0)) and "cp.async.bulk.tensor" in compiled(kernel, a, out).ptx


@both
def test_a_reversed_loop_is_still_pipelined(device, arch):
    def kernel(a, out):
        acc = tile.zeros((16, 64))
        for k in reversed(tile.pipelined(4, stages=3)):
            acc = acc * 10 + tile.load(a, (k, 0, 0), (16, 64))
        tile.store(out, acc)

    a, out = torch.arange(1.0, 5).repeat_interleave(1024).view(4, 16, 64), torch.zeros(16, 64)
    run(kernel, a, out, device=device, arch=arch)
    assert (out == 4321).all() and "cp.async" in compiled(kernel, a, out, arch=arch).ptx


def running_sum(stages):
    def kernel(source, target):
        for k in tile.pipelined(5, stages=stages):
            tile.store(target, tile.load(source, (8 * k, 0), (8, 64)) + 1, (8 * k + 8, 0))

    return kernel


@both
@pytest.mark.parametrize("stages", [1, 3])
def test_a_load_does_not_pass_a_store_to_its_tensor(device, arch, stages):
    kernel, x = running_sum(stages), torch.zeros(48, 64)
    traced = cute.jit(kernel)

    def in_place(x):
        traced(x, x)

    run(in_place, x, device=device, arch=arch)
    assert torch.equal(x[:, 0], torch.arange(48) // 8 * 1.0)


@both
def test_overlapping_arguments_are_refused_only_if_a_load_would_pass_a_store(arch, checked):
    x = torch.zeros(48, 64)
    with pytest.raises(cute.ArgumentError, match=r"overlaps[\s\S]*test_pipelines.py"):
        compiled(running_sum(3), x, x, arch=arch)(x, x)
    compiled(running_sum(1), x, x, arch=arch)(x, x)
    assert x[-1, 0] == 5


def gemm_kernel(stages, through_shared=False):
    def kernel(a, b, wanted, c):
        i, j, _ = cute.arch.block_idx()
        acc, left = tile.zeros((64, 64)), tile.shared((64, 32), cute.Float16)
        for k in tile.pipelined(cute.ceil_div(a.shape[1], 32), stages=stages):
            if wanted[k] != 0:
                rows = tile.load(a, (i * 64, k * 32), (64, 32))
                if through_shared:
                    left.store(rows)
                right = tile.load(b, (k * 32, j * 64), (32, 64))
                acc = tile.gemm(left if through_shared else rows, right, acc)
        tile.store(c, acc, (i * 64, j * 64))

    return kernel


def operands(wanted):
    a, b, wanted = numbers(250, 248), numbers(248, 200, seed=1), torch.tensor(wanted).int()
    kept = a.float() * wanted.repeat_interleave(32)[:248]
    return (a, b, wanted, torch.zeros(250, 200)), kept @ b.float()


@both
@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("wanted", [[1, 0, 0, 1, 1, 1, 0, 1], [0] * 8])
def test_conditional_iterations(device, arch, stages, wanted):
    arrays, expected = operands(wanted)
    run(gemm_kernel(stages), *arrays, device=device, arch=arch, grid=(4, 4))
    assert torch.equal(arrays[-1], expected)


@pytest.mark.parametrize("through_shared", [False, True])
def test_each_target_gets_its_own_pipeline(through_shared):
    kernel, (arrays, _) = gemm_kernel(3, through_shared), operands([1] * 8)
    hopper = compiled(kernel, *arrays)
    assert instructions(hopper)["cp.async.bulk.tensor.2d.shared::cluster"] == 2
    assert "wgmma.wait_group.sync.aligned 1" in " ".join(hopper.ptx.split())
    assert not instructions(hopper)["cp.async.cg"] and "serialized" not in hopper.ptxas_report
    ampere = compiled(kernel, *arrays, arch="sm_80")
    assert "cp.async.wait_group 1" in ampere.ptx and not instructions(ampere)["ld.shared"]


@pytest.mark.parametrize(("stages", "pipelines"), [(2, 3), (3, 2)])
def test_loads_that_are_made_together_share_barriers_if_stages_are_plentiful(
    device, stages, pipelines
):
    def kernel(a, b, out):
        total = tile.zeros((16, 64))
        for k in tile.pipelined(5, stages=stages):
            x, y = (tile.load(each, (k, 0, 0), (16, 64)) for each in (a, b))
            total = (total + x) * 2 - y
            for j in tile.pipelined(2 * stages, stages=stages):
                total += tile.load(b, (j % 5, 0, 0), (16, 64))
        tile.store(out, total)

    a, b = (numbers(5, 16, 64, dtype=torch.float32, seed=seed) for seed in range(2))
    expected, out = torch.zeros(16, 64), torch.zeros(16, 64)
    for x, y in zip(a, b, strict=True):
        expected = (expected + x) * 2 - y + b[torch.arange(2 * stages) % 5].sum(0)
    run(kernel, a, b, out, device=device)
    assert torch.equal(out, expected)
    assert instructions(compiled(kernel, a, b, out))["mbarrier.init"] == 2 * stages * pipelines


@pytest.mark.parametrize(("columns", "instruction"), [(16, "mma.sync"), (32, "wgmma.mma_async")])
def test_a_narrow_gemm_of_a_computed_tile_takes_mma_sync(device, columns, instruction):
    def kernel(a, b, c):
        tile.store(c, (tile.load(a, shape=(64, 64)) + 1) @ tile.load(b, shape=(64, columns)))

    arrays = a, b, c = numbers(64, 64), numbers(64, columns, seed=1), torch.zeros(64, columns)
    run(kernel, *arrays, device=device)
    assert torch.equal(c, (a.float() + 1) @ b.float())
    assert instructions(compiled(kernel, *arrays))[instruction]


def test_ptxas_lets_a_plain_loop_overlap_its_wgmmas():
    def kernel(a, c):
        acc = tile.zeros((64, 64))
        for k in tile.pipelined(a.shape[1] // 64):
            rows = tile.load(a, (0, 64 * k), (64, 64))
            acc = tile.gemm(rows, rows.T, acc)
        tile.store(c, acc)

    function = compiled(kernel, numbers(64, 64), torch.zeros(64, 64))
    assert "wgmma.wait_group.sync.aligned 1" in " ".join(function.ptx.split())
    assert "serialized" not in function.ptxas_report


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("schedule", [{}, {"swizzle": 3}, {"swizzle": 2, "persistent": 1}])
def test_schedules(device, cluster, schedule):
    arrays, expected = operands([1, 1, 0, 1, 1, 1, 1, 1])
    function = run(gemm_kernel(3), *arrays, device=device, grid=(4, 4), cluster=cluster, **schedule)
    assert torch.equal(arrays[-1], expected)
    assert function.ptx.count("multicast::cluster") == sum(cluster) - 2


def test_a_schedule_keeps_the_grid_of_a_kernel_with_no_tiles(device):
    def kernel(seen):
        (x, y, z), (wide, high, _) = cute.arch.block_idx(), cute.arch.grid_dim()
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.atomic_add(seen.iterator + (x + wide * (y + high * z)), 1 + x)

    seen = torch.zeros(3, 5, 7, dtype=torch.int32)
    run(kernel, seen, device=device, aligned=False, grid=(7, 5, 3), swizzle=4, persistent=2)
    assert (seen == torch.arange(1, 8)).all()


def test_a_cluster_must_divide_the_grid():
    arrays, _ = operands([1] * 8)
    with refused(cute.LaunchError, "(3,4,1)"):
        compiled(gemm_kernel(2), *arrays, grid=(3, 4), cluster=2, persistent=True)


@both
def test_a_page_table_and_gathered_rows(device, arch):
    def kernel(cache, table, rows, paged, gathered):
        by_page = by_row = tile.zeros((16, 64))
        for k in tile.pipelined(4, stages=3):
            by_page += tile.load(cache, (table[k], 0, 0), (16, 64)) * k
            chosen = tile.load(rows, 16 * k, (16,))
            by_row += tile.load(cache, (chosen[:, None] // 16, chosen % 16, 0), (16, 64))
        tile.store(paged, by_page)
        tile.store(gathered, by_row)

    cache, table = numbers(9, 16, 64, dtype=torch.float32), torch.tensor([7, 0, 3, 8])
    rows, results = torch.randperm(144)[:64].int(), torch.zeros(2, 16, 64)
    function = run(kernel, cache, table, rows, *results, device=device, arch=arch)
    assert torch.equal(results[0], (cache[table] * torch.arange(4)[:, None, None]).sum(0))
    assert torch.equal(results[1], cache.view(-1, 64)[rows].view(4, 16, 64).sum(0))
    assert "cp.async.wait_group 1" in function.ptx
    assert bool(instructions(function)["cp.async.bulk"]) == (function.arch != "sm_80")


def test_the_memory_of_a_wgmmas_operand_is_reused_only_after_a_barrier(device):
    def kernel(a, b, out):
        left = tile.load(a, (0, 0), (64, 128)).T
        top = cute.Int32(left.max())  # Its barrier is the last that `left` needs, but not `b`.
        product = tile.gemm(left, tile.load(b, (top - 3, 0), (64, 8)))
        tile.store(out, tile.pin(product, cute.make_layout((256, 4))))

    a, b, out = numbers(64, 128), numbers(64, 8, seed=1), torch.zeros(128, 8)
    run(kernel, a, b, out, device=device, block=256)
    assert torch.equal(out, a.T.float() @ b.float())


@both
def test_empty_arguments_overlap_nothing(arch):
    run(running_sum(3), torch.zeros(0, 64), torch.zeros(0, 64), arch=arch)


def summing_after(wait, each_iteration=lambda flag: None):
    def kernel(x, flag, out):
        wait(flag)
        acc = tile.zeros((8, 64))
        for k in tile.pipelined(4):
            each_iteration(flag)
            acc += tile.load(x, (8 * k, 0), (8, 64))
        tile.store(out, acc)

    return kernel, torch.zeros(32, 64), torch.zeros(4).int(), torch.zeros(8, 64)


@cute.jit
def polling(flag):
    while tile.atomic_add(flag, 0, 0) == 0:
        pass


@pytest.mark.parametrize(
    "wait",
    [
        polling,
        lambda flag: cute.arch.load(flag.iterator, cute.Int32, sem="acquire"),
        lambda flag: cute.arch.fence_acq_rel_gpu(),
        lambda flag: cute.arch.inline_ptx("griddepcontrol.wait;"),
    ],
)
def test_a_load_does_not_pass_a_wait_for_other_blocks(wait):
    before = instructions(compiled(*summing_after(wait)))
    assert before["cp.async.cg"] > 1 and not before["mbarrier"]
    inside = instructions(compiled(*summing_after(lambda flag: None, wait)))
    assert inside["cp.async.cg"] <= 1 and not inside["mbarrier"]


def test_the_producer_warp_waits_for_the_kernel_before():
    text = compiled(*summing_after(lambda flag: cute.arch.griddepcontrol_wait())).mlir
    order = re.findall(r"isa\.(wait_for_prerequisites|tma_load)", text)
    assert order[0] == order[-1] == "wait_for_prerequisites" and set(order[1:-1]) == {"tma_load"}


def clears_its_operand(x, count, out):
    first = tile.load(x, (0, 0), (64, 64))
    tile.store(x, 0, (0, 0), (64, 64))
    acc = tile.zeros((64, 64))
    for k in tile.pipelined(2):
        acc = tile.gemm(first, tile.load(count, (64 * k, 0), (64, 64)), acc)
    tile.store(out, acc)


def clears_its_count(x, count, out):
    iterations = count[0, 0].to(cute.Int32)
    tile.store(count, 0, (0, 0))
    acc = tile.zeros((64, 64))
    for _ in tile.pipelined(iterations):
        acc += tile.load(x, (0, 0), (64, 64))
    tile.store(out, acc)


@pytest.mark.parametrize(("kernel", "each"), [(clears_its_operand, 256), (clears_its_count, 2)])
def test_a_store_does_not_overtake_the_producer_warp(device, kernel, each):
    x, count, out = torch.ones(64, 64).half(), torch.full((128, 64), 2).half(), torch.zeros(64, 64)
    found = instructions(run(kernel, x, count, out, device=device))
    assert (out == each).all() and found["cp.async.cg"]


def test_the_producer_warp_loads_scalars_too(device):
    def kernel(x, pages, out):
        acc = tile.zeros((8, 64))
        for k in tile.pipelined(tile.load(pages, 0, ())):
            acc += tile.load(x, (tile.load(pages, k + 1, (), fill=2), 0, 0), (8, 64))
        tile.store(out, acc)

    x, pages, out = numbers(4, 8, 64), torch.tensor([4, 3, 0, 3]).int(), torch.zeros(8, 64)
    found = instructions(run(kernel, x, pages, out, device=device))
    assert torch.equal(out, x[[3, 0, 3, 2]].float().sum(0))
    assert found["mbarrier"] or device == "cuda"


def test_data_can_be_let_out_of_l2_first(device):
    def kernel(a, b, c):
        acc = tile.zeros((64, 64))
        for k in tile.pipelined(2):
            left = tile.load(a, (0, k * 64), (64, 64), evict_first=True)
            acc = tile.gemm(left, tile.load(b, (k * 64, 0), (64, 64)), acc)
        tile.store(c, acc.to(cute.Float16), evict_first=True)

    a, b, c = numbers(64, 128), numbers(128, 64), torch.zeros(64, 64).half()
    function = run(kernel, a, b, c, device=device)
    assert torch.equal(c, a @ b)
    assert function.ptx.count("L2::cache_hint") == 2 or device == "cuda"


def test_a_block_that_is_alone_stages_all_of_its_result(device):
    def kernel(a, b, c):
        row, acc = cute.arch.block_idx()[0] * 128, tile.zeros((128, 256))
        for k in tile.pipelined(2, stages=3):
            left = tile.load(a, (row, k * 64), (128, 64))
            acc = tile.gemm(left, tile.load(b, (k * 64, 0), (64, 256)), acc)
        tile.store(c, acc.to(cute.Float16), (row, 0))

    a, b, c = numbers(384, 128), numbers(128, 256), torch.zeros(384, 256).half()
    function = run(kernel, a, b, c, device=device, grid=3, block=256, persistent=1)
    assert torch.equal(c, a @ b)
    assert "wait_group.read 3" in function.ptx or device == "cuda"


def one_tile(rows, columns):
    def kernel(a, b, c):
        acc = tile.zeros((rows, columns))
        for k in tile.pipelined(a.shape[1] // 64):
            left = tile.load(a, (0, 64 * k), (rows, 64))
            acc = tile.gemm(left, tile.load(b, (0, 64 * k), (columns, 64)).T, acc)
        tile.store(c, acc.to(cute.Float16))

    shapes = (rows, 128), (columns, 128), (rows, columns)
    return kernel, *(numbers(*shape, seed=seed) for seed, shape in enumerate(shapes))


@pytest.mark.parametrize("shape", [(128, 48), (128, 240), (256, 176)], ids=str)
def test_tiles_of_odd_widths_are_stored_by_tma_and_stay_asynchronous(device, shape):
    _, a, b, c = arguments = one_tile(*shape)
    function = run(*arguments, device=device, block=256)
    assert torch.equal(c, a @ b.T)
    assert not instructions(function)["st.global"] and "serialized" not in function.ptxas_report


def test_a_wgmma_that_is_too_wide_for_its_block():
    assert compiled(*one_tile(192, 200), block=384).cubin
    with refused(cute.ArchitectureError, "192x208", "130 registers", "fewer columns"):
        compiled(*one_tile(192, 208), block=384).cubin  # noqa: B018
    assert compiled(*one_tile(64, 64), min_blocks_per_mp=16).cubin


def test_a_shared_tile_may_be_made_after_a_continue(device):
    def kernel(a, out):
        for row in range(a.shape[0]):
            if row == 1:
                continue
            staged = tile.shared(64, cute.Float16)
            staged.store(tile.load(a, (row, 0), 64) + 1)
            if row != 2:
                tile.store(out, staged, (row, 0))

    a, out = numbers(4, 64), torch.zeros(4, 64, dtype=torch.float16)
    run(kernel, a, out, device=device)
    assert torch.equal(out, (a + 1) * torch.tensor([[1], [0], [0], [1]]))


@pytest.mark.slow
def test_a_load_that_only_dead_code_reads_keeps_its_stages():
    def kernel(x, out):
        total = tile.zeros((64, 64), cute.Float32)
        for k in tile.pipelined(4):
            unused = tile.load(x, (64 * k, 0), (64, 64))
            for _ in range(x.shape[0]):
                unused = unused * 2
            total += tile.load(x, (64 * k, 64), (64, 64))
        tile.store(out, total, (0, 0))

    x, out = numbers(256, 128), torch.zeros(64, 64)
    with cute.testing.checked():
        run(kernel, x, out)
    assert torch.equal(out, x[:, 64:].reshape(4, 64, 64).sum(0).float())


@both
def test_a_load_that_is_not_prefetched_goes_straight_to_registers(device, arch):
    def body(x, y):
        total = tile.zeros((32, 64), cute.Float16)
        for step in tile.pipelined(x.shape[0] // 32, stages=3):
            total += tile.load(x, (step * 32, 0), (32, 64), prefetch=False)
        tile.store(y, total, (0, 0))

    x, y = numbers(96, 64), numbers(32, 64)
    found = instructions(run(body, x, y, device=device, arch=arch))
    assert torch.equal(y, x.view(3, 32, 64).sum(0))
    assert found["ld.global"] and not found["cp.async"] and not found["ld.shared"]
