import numpy as np
import pytest
import torch

import cute
from cute import Float8E4M3FN, Float16, Float32, arch, utils
from cute.nvgpu import cpasync, warpgroup
from cute.runtime import driver, from_dlpack
from cute.utils import LayoutEnum, hardware, sm90
from tests.helpers import refused
from tests.language.case import TORCH_TYPES, aligned, whole_numbers

ROW, COLUMN = LayoutEnum.ROW_MAJOR, LayoutEnum.COL_MAJOR


@pytest.mark.parametrize(
    ("shape", "stride", "expected"),
    [
        ((4, 8), (8, 1), ROW),
        ((4, 8, 2), (1, 4, 32), COLUMN),
        ((4, 1), (1, 1), COLUMN),
        ((1, 4), (1, 1), ROW),
        ((1, 4), (1, 8), COLUMN),
        ((4, (2, 3)), (6, (3, 1)), ROW),
    ],
)
def test_the_order_of_a_matrix(shape, stride, expected):
    order = LayoutEnum.from_tensor(cute.make_tensor(0, cute.make_layout(shape, stride=stride)))
    by_row = expected is ROW
    assert order is expected and order.sm90_mma_major_mode().name == ("K" if by_row else "MN")
    assert {order.is_k_major_a(), order.is_k_major_b(), order.is_n_major_c()} == {by_row}
    assert {order.is_m_major_a(), order.is_n_major_b(), order.is_m_major_c()} == {not by_row}


@pytest.mark.parametrize("shape", [(4,), (2, 3, 4)])
def test_what_has_no_order(shape):
    with refused(cute.LayoutError, "neither a row-major"):
        LayoutEnum.from_tensor(from_dlpack(np.zeros(shape)))


def test_the_widest_swizzle_is_chosen():
    chosen = [sm90.get_smem_layout_atom(COLUMN, Float16, n).name for n in (8, 48, 96, 192)]
    assert chosen == ["MN_INTER", "MN_SW32", "MN_SW64", "MN_SW128"]
    assert sm90.get_smem_layout_atom(ROW, Float8E4M3FN, 64).name == "K_SW64"


def test_an_epilogue_layout_with_another_mode():
    staged = sm90.make_smem_layout_epi(Float16, COLUMN, (64, 32), 2, (64, 32, 2, 3), (1, 0, 3, 2))
    assert [staged.outer(0, 0, *at) for at in ((0, 1), (1, 0))] == [2048, 3 * 2048]


def test_epilogue_tiles_divide_the_tile():
    choose = sm90.compute_tile_shape_or_override
    assert choose((128, 256, 64), Float16, is_cooperative=True) == (128, 32)
    assert choose((128, 256, 64), Float16) == (64, 32)
    assert choose((64, 128, 128), Float8E4M3FN) == (64, 64)
    assert choose((192, 80, 64), Float16, is_cooperative=True) == (64, 16)
    assert choose((64, 24, 64), Float16) == (64, 24)
    assert choose((64, 24, 64), Float16, epi_tile_override=(64, 8)) == (64, 8)


def test_mistakes_with_the_hopper_helpers():
    with refused(cute.LayoutError, "12 contiguous"):
        sm90.make_smem_layout_a(ROW, (64, 64, 12), Float16, 2)
    with refused(cute.LayoutError, "12 contiguous lines"):
        sm90.make_smem_layout_b(ROW, (64, 12, 64), Float16, 2)
    with refused(cute.ArgumentError, "`mma_tiler_mnk` cannot be (64,64)"):
        sm90.make_smem_layout_a(ROW, (64, 64), Float16, 2)
    with refused(cute.ArgumentError, "stages cannot be"):
        sm90.make_smem_layout_a(ROW, (64, 64, 64), Float16, 0)
    with refused(cute.ArgumentError, "expected a LayoutEnum"):
        sm90.get_smem_store_op("row_major", Float16, Float32)


@cute.kernel
def one_tile_kernel(mA, mB, store, coordinates, layouts, mma, to_shared):
    @cute.struct
    class Shared:
        a: cute.struct.Align[cute.struct.MemRange[mA.element_type, cute.cosize(layouts[0])], 1024]
        b: cute.struct.Align[cute.struct.MemRange[mB.element_type, cute.cosize(layouts[1])], 1024]
        c: cute.struct.Align[cute.struct.MemRange[store.value_type, cute.cosize(layouts[2])], 1024]

    thread, shared = arch.thread_idx()[0], utils.SmemAllocator().allocate(Shared)
    sA, sB, sC = (
        field.get_tensor(layout.outer, swizzle=layout.inner)[None, None, 1]
        for field, layout in zip((shared.a, shared.b, shared.c), layouts, strict=True)
    )
    for matrix, tile in ((mA, sA), (mB, sB)):
        for i in range(thread, cute.size(tile), mma.size):
            tile[i] = matrix[i]
    arch.fence_view_async_shared()
    arch.sync_threads()
    thr_mma = mma.get_slice(thread // 128 * 128)
    accumulator = mma.make_fragment_C(mma.partition_shape_C(coordinates.shape))
    accumulator.fill(0)
    warpgroup.fence()
    tCrA = mma.make_fragment_A(thr_mma.partition_A(sA))
    cute.gemm(mma, accumulator, tCrA, mma.make_fragment_B(thr_mma.partition_B(sB)), accumulator)
    warpgroup.commit_group()
    warpgroup.wait_group(0)
    tCrC = cute.make_fragment_like(accumulator, sC.element_type)
    tCrC.store(accumulator.load().to(sC.element_type))
    cute.copy(to_shared, to_shared.retile(tCrC), to_shared.get_slice(thread).partition_D(sC))
    arch.fence_view_async_shared()
    arch.sync_threads()
    if thread < 32:
        whole = (cute.group_modes(each, 0, 2) for each in (sC, coordinates))
        cute.copy(store, *cpasync.tma_partition(store, 0, cute.make_layout(1), *whole))
        arch.cp_async_bulk_commit_group()
        arch.cp_async_bulk_wait_group(0)


@cute.jit
def one_tile(mA, mB, mC):
    a, b, c = map(LayoutEnum.from_tensor, (mA, mB, mC))
    tile, dtype, result = (*mC.shape, mA.shape[1]), mA.element_type, mC.element_type
    majors = a.mma_major_mode(), b.mma_major_mode()
    mma = sm90.make_trivial_tiled_mma(dtype, dtype, *majors, Float32, (2, 1, 1), (64, tile[1]))
    layouts = (
        sm90.make_smem_layout_a(a, tile, dtype, 2),
        sm90.make_smem_layout_b(b, tile, dtype, 2),
        sm90.make_smem_layout_epi(result, c, mC.shape, 2),
    )
    store = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), mC, layouts[2], mC.shape)
    to_shared = cute.make_tiled_copy_C(sm90.get_smem_store_op(c, result, Float32), mma)
    one_tile_kernel(mA, mB, *store, layouts, mma, to_shared).launch(block=mma.size)


@pytest.mark.parametrize(
    ("dtype", "result", "orders"),
    [
        (Float16, Float16, (ROW, COLUMN, ROW)),
        (Float16, Float16, (COLUMN, ROW, COLUMN)),
        (Float8E4M3FN, Float32, (ROW, ROW, COLUMN)),
    ],
)
def test_the_hopper_helpers_fit_together(device, dtype, result, orders):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    a, b = whole_numbers((128, 32), dtype), whole_numbers((48, 32), dtype, seed=1)
    c = torch.zeros(128, 48, dtype=TORCH_TYPES[result])
    arrays = [
        (x if order is ROW else x.T.contiguous().T).to(device)
        for x, order in zip((a, b, c), orders, strict=True)
    ]
    one_tile(*map(aligned, arrays))
    assert torch.equal(arrays[2].cpu().float(), a.float() @ b.float().T)


def test_without_a_gpu_the_hardware_is_the_cpus_h100(monkeypatch):
    monkeypatch.setattr(driver, "has_gpu", lambda: False)
    info = utils.HardwareInfo()
    assert [info.get_max_active_clusters(size) for size in (1, 2, 8)] == [132, 66, 16]
    assert info.get_l2_cache_size_in_bytes() == 50 * 2**20
    assert utils.SmemAllocator.capacity_in_bytes(info.get_arch()) == 232_448
    with refused(cute.ArgumentError, "cluster_size cannot be 17"):
        info.get_max_active_clusters(17)


def test_the_driver_is_asked_how_many_clusters_fit(gpu):
    info = utils.HardwareInfo()
    assert [info.get_max_active_clusters(size) for size in (1, 2, 4)] == [132, 66, 30]
    assert info.get_l2_cache_size_in_bytes() == 2**20 and not gpu.contexts


def test_asking_how_many_clusters_fit_loads_one_module_and_never_unloads_it(gpu):
    """Unloading would invalidate a graph that is being captured."""
    hardware._active_clusters.cache_clear()
    assert [utils.HardwareInfo().get_max_active_clusters(2) for _ in range(3)] == [66] * 3
    assert len(gpu.alive) == 1


@pytest.mark.gpu
def test_a_real_gpu_is_described():
    info, known = utils.HardwareInfo(), torch.cuda.get_device_properties(0)
    assert info.get_l2_cache_size_in_bytes() == known.L2_cache_size
    for size in (1, 2, 4, 8) if known.major >= 9 else (1,):
        blocks = size * info.get_max_active_clusters(size)
        assert 0.7 * known.multi_processor_count < blocks <= known.multi_processor_count


def test_the_schedulers_parameters():
    params = utils.PersistentTileSchedulerParams((5, 3, 2), (2, 1, 1))
    assert params.cluster_shape_mnk == (2, 1, 1)
    assert params.problem_layout_ncluster_mnl == cute.make_layout((3, 3, 2))
    assert [params.get_grid_shape(most) for most in (4, 66)] == [(2, 1, 4), (2, 1, 18)]
