"""Blackwell through `cutlass.experimental` and NVVM's ops, under the checker."""

import cutlass
import cutlass.cute as cute
import cutlass.experimental.cuda as cuda
import numpy as np
import pytest
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, nvvm
from cutlass.experimental import primitives as prims

from tests.executor.blackwell.support import packed, ptx

pytestmark = pytest.mark.usefixtures("checked")


def shared(dtype, count):
    return cutlass.Array(dtype, count, space=cutlass.AddressSpace.smem)


def run(host, *arrays):
    given = [cute.runtime.from_dlpack(each, assumed_align=16) for each in arrays]
    compiled = cute.compile(host, *given, options="--gpu-arch sm_100a")
    compiled(*given)
    assert compiled.cubin


def started(barriers, *, group="cta_1", columns=32):
    """Set up the mbarriers, and return the address of an allocation."""
    slot = shared(cutlass.Int32, 1)
    for each in barriers:
        with cute.arch.elect_one():
            prims.mbarrier_init(each, 1)
    prims.tcgen05_alloc(slot, columns, group=group)
    prims.barrier_cluster_arrive()
    prims.barrier_cluster_wait()
    return slot.load()


def test_a_pair_of_blocks_multiplies_what_both_load():
    """Each block has 64 rows of A and half of B. Warp 0 has 32 of those rows, and half of N."""

    @cute.kernel
    def kernel(a_map: cutlass.GridConstant[cuda.TensorMap], b_map, c: cutlass.Array):
        rank, lane = cute.arch.block_idx_in_cluster(), cute.arch.lane_idx()
        a, b = shared(cutlass.Float16, (64, 16)), shared(cutlass.Float16, (8, 16))
        full, done = shared(cutlass.Int64, 1), shared(cutlass.Int64, 1)
        d = prims.make_tmem_ptr(started([full, done], group="cta_2"), cutlass.Float32)
        if prims.elect_sync():
            for tile, map, rows in ((a, a_map, 64), (b, b_map, 8)):
                prims.cp_async_bulk_tensor_shared_cluster_global(
                    tile, map.get_ptr(), (0, rank * rows), full, [], group=prims.CTAGroup.CTA_2
                )
            if rank == 0:
                count = a_map.global_tx_bytes() + b_map.global_tx_bytes()
                prims.mbarrier_arrive_expect_tx(full, 2 * count)
                while not prims.mbarrier_try_wait_parity(full, 0):
                    pass
                swizzle = a_map.swizzle.to(prims.Tcgen05SmemSwizzle)
                tiles = [prims.Tcgen05SmemDesc.build(x, 16, 256, layout=swizzle) for x in (a, b)]
                idesc = prims.Tcgen05InstrDesc.build(c_dtype=cutlass.Float32, m_dim=128, n_dim=16)
                prims.tcgen05_mma(prims.Tcgen05MMAKind.F16, "cta_2", d, *tiles, idesc, False)
                prims.tcgen05_commit(done, multicast_mask=3, group="cta_2")
        while not prims.mbarrier_try_wait_parity(done, 0):
            pass
        c[32 * rank + lane, :][0:8] = prims.tcgen05_ld("32x32b", d, num=8)
        prims.tcgen05_dealloc(d, 32, group="cta_2")
        prims.exit()
        c[0, 0] = 0.0

    @cute.jit
    def host(a, b, c):
        options = {"swizzle": cuda.TensorMapSwizzle.s32b}
        a_map = cuda.create_tensor_map_tiled_from_view(a, (64, 16), **options)
        b_map = cuda.create_tensor_map_tiled(
            b.iterator.toint(), cutlass.Float16, [16, 16], [2], [16, 8], **options
        )
        kernel(a_map, b_map, c).launch(grid=2, block=32, cluster=(2, 1, 1))

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, 16)).astype(np.float16) for rows in (128, 16))
    run(host, a, b, c := np.zeros((64, 8), np.float32))
    np.testing.assert_allclose(c, np.float32(a[np.r_[:32, 64:96]]) @ b[:8].T, atol=1e-5)


@pytest.mark.parametrize("dtype", [cutlass.Float4E2M1FN, cutlass.Float6E3M2FN])
def test_tma_pads_narrow_elements(dtype):
    size = 2 * dtype.width

    @cute.kernel
    def kernel(map, out: cutlass.Array):
        tile, full = shared(cutlass.Uint8, 256), shared(cutlass.Int64, 1)
        prims.mbarrier_init(full, 1)
        prims.mbarrier_arrive_expect_tx(full, map.global_tx_bytes())
        prims.cp_async_bulk_tensor_shared_cta_global(tile, map.get_ptr(), (128, 1), full)
        while not prims.mbarrier_try_wait_parity(full, 0):
            pass
        for at in range(256):
            out[at] = tile[at]
        if cutlass.const_expr(dtype.width == 6):
            for at in range(256):
                tile[at] = cutlass.Uint8(at)
            prims.fence_proxy(prims.Proxy.ASYNC_SHARED)
            prims.cp_async_bulk_tensor_global_shared_cta(map.get_ptr(), tile, (0, 0))
            prims.cp_async_bulk_commit_group()
            prims.cp_async_bulk_wait_group(0)

    @cute.jit
    def host(x, out):
        map = cuda.create_tensor_map_tiled(x.iterator.toint(), dtype, [256, 2], [size], [128, 2])
        kernel(map, out).launch(block=1)

    x = np.random.default_rng(0).integers(0, 256, (2, 2, 8, size), np.uint8)
    run(host, x, out := np.zeros(256, np.uint8))
    units = out.reshape(2, 8, 16)[..., :size]
    assert np.array_equal(units[0], x[1, 1]) and not units[1].any()
    if dtype.width == 6:
        assert np.array_equal(x[:, 0], packed(np.arange(256).reshape(2, 8, 16), 6, 12))


def test_tma_swizzles_by_32_bytes():
    @cute.kernel
    def kernel(map, out: cutlass.Array):
        tile, full = shared(cutlass.Int32, 256), shared(cutlass.Int64, 1)
        prims.mbarrier_init(full, 1)
        prims.mbarrier_arrive_expect_tx(full, 1024)
        prims.cp_async_bulk_tensor_shared_cta_global(tile, map.get_ptr(), (0, 0), full)
        while not prims.mbarrier_try_wait_parity(full, 0):
            pass
        for at in range(32):
            out[at] = tile[8 * at] // 8 % 4

    @cute.jit
    def host(x, out):
        swizzle = cuda.TensorMapSwizzle.s128b_atom_32b
        kernel(cuda.create_tensor_map_tiled_from_view(x, (8, 32), swizzle=swizzle), out).launch(
            block=1
        )

    run(host, np.arange(256, dtype=np.int32).reshape(8, 32), out := np.zeros(32, np.int32))
    assert out.tolist() == [0, 1, 2, 3, 1, 0, 3, 2, 2, 3, 0, 1, 3, 2, 1, 0] * 2


def test_nvvm_ops_run_on_the_cpu():
    @cute.kernel
    def kernel(out):
        lane, shape = cute.arch.lane_idx(), nvvm.Tcgen05LdStShape.SHAPE_32X32B
        address = llvm.inttoptr(ir.Type.parse("!llvm.ptr<6>"), started([]).ir_value())
        nvvm.tcgen05_st(shape, address, 3 * lane)
        nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.STORE)
        out[lane] = nvvm.tcgen05_ld(cutlass.Int32.mlir_type, shape, address)
        nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.BEFORE_THREAD_SYNC)
        nvvm.tcgen05_dealloc(address, 32, group=nvvm.CTAGroupKind.CTA_1)

    run(cute.jit(lambda out: kernel(out).launch(block=32)), out := np.zeros(32, np.int32))
    assert np.array_equal(out, 3 * np.arange(32))


def test_clearing_the_peer_bit_names_the_even_block():
    @cute.kernel
    def kernel(out):
        barrier, rank = shared(cutlass.Int64, 1), cute.arch.block_idx_in_cluster()
        prims.mbarrier_init(barrier, 2)
        prims.barrier_cluster_arrive()
        prims.barrier_cluster_wait()
        leader = barrier.data_ptr().toint() & 0xFEFFFFFF
        ptx("mbarrier.arrive.shared::cluster.b64 _, [$0];", leader)
        prims.barrier_cluster_arrive()
        prims.barrier_cluster_wait()
        out[rank] = cutlass.Int32(prims.mbarrier_try_wait_parity(barrier, 0))

    host = cute.jit(lambda out: kernel(out).launch(grid=4, block=1, cluster=(4, 1, 1)))
    run(host, out := np.zeros(4, np.int32))
    assert out.tolist() == [1, 0, 1, 0]
