"""Small kernels that edit TMA descriptors, and that find their tiles among groups."""

import torch

import cute
from cute import arch, utils
from cute.nvgpu import cpasync
from tests.language.case import Case, case, distinct, launching
from tests.language.copy_cases import finish_stores, new_barrier

TILE = (8, 32)


def window(array, rows, columns, is_transposed):
    """A part whose extents and stride the compiler does not know."""
    shape = tuple(arch.make_warp_uniform(arch.grid_dim()[0] * each) for each in (rows, columns))
    layout = cute.make_layout(shape, stride=(array.stride[0] * arch.grid_dim()[0], 1))
    return cute.make_tensor(
        array.iterator, cute.select(layout, [1, 0]) if is_transposed else layout
    )


def moving_windows(mode, is_transposed=False, acquires=True, fills=True):
    """Descriptors of a small tensor are pointed at parts of larger ones, which clip the tiles."""
    tiler = TILE[::-1] if is_transposed else TILE
    layout = cute.make_ordered_layout(tiler, (0, 1) if is_transposed else (1, 0))
    is_staged = mode is utils.TensorMapUpdateMode.SMEM

    @cute.kernel
    def move(load, store, places, workspace, src, dst):
        smem, manager = utils.SmemAllocator(), utils.TensorMapManager(mode, 128)
        shared = smem.allocate_tensor(cute.Int32, layout, byte_alignment=128)
        staged = [smem.allocate(128, byte_alignment=128) for _ in range(2)]
        maps = [manager.get_tensormap_ptr(workspace[at, None].iterator) for at in range(2)]
        barrier = new_barrier(1)
        if fills:
            for atom, place in zip((load, store), staged if is_staged else maps, strict=True):
                manager.init_tensormap_from_atom(atom, place, 0)
        manager.fence_tensormap_initialization()
        tiles = cute.group_modes(shared, 0, 2), cute.zipped_divide(places, tiler)
        tXs, tXg = cpasync.tma_partition(load, 0, cute.make_layout(1), *tiles)
        for step in range(2):
            source = window(src[step, None, None], 3 + step, 21, is_transposed)
            target = window(dst[step, None, None], 6, 28, is_transposed)
            manager.update_tensormap((source, target), (load, store), maps, 0, staged)
            for place in maps if acquires else ():
                manager.fence_tensormap_update(place)
            with arch.elect_one():
                arch.mbarrier_arrive_and_expect_tx(barrier, 1024)
            cute.copy(load, tXg[None, 0], tXs, tma_bar_ptr=barrier, tma_desc_ptr=maps[0])
            arch.mbarrier_wait(barrier, step)
            for i in range(arch.lane_idx(), 256, 32):
                shared[i] += 1
            arch.fence_view_async_shared()
            arch.sync_warp()
            cute.copy(store, tXs, tXg[None, 0], tma_desc_ptr=maps[1])
            finish_stores()
            arch.sync_warp()

    @cute.jit
    def host(workspace, src, dst):
        first = cute.make_tensor(workspace.iterator, layout)
        ops = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        tile = cute.composition(cute.make_identity_layout(first.shape), tiler)
        (load, places), (store, _) = (
            cpasync.make_tiled_tma_atom(op, first, layout, tile, internal_type=cute.Uint32)
            for op in ops
        )
        move(load, store, places, workspace, src, dst).launch(block=32)

    src, expected = distinct((2, 8, 48), torch.int32), torch.zeros((2, 8, 40), dtype=torch.int32)
    expected[:, :6, :28] = 1
    for step in range(2):
        expected[step, : 3 + step, :21] += src[step, : 3 + step, :21]
    return Case(host, [torch.zeros((8, 32), dtype=torch.int32), src], expected)


@case("sm_90a", mode=list(utils.TensorMapUpdateMode), is_transposed=[False, True])
def tma_descriptors_are_edited(mode, is_transposed):
    return moving_windows(mode, is_transposed)


@case("sm_90", groups=[1, 32, 75], cluster=[(1, 1), (2, 1)])
def groups_share_their_tiles(groups, cluster):
    """Each tile is counted where it belongs. Some groups have none."""
    tile = (4 * cluster[0], 8 * cluster[1], 16)

    @cute.kernel
    def count(params, sizes, counts):
        start = utils.create_initial_search_state()
        scheduler = utils.StaticPersistentGroupTileScheduler.create(
            params, arch.block_idx(), arch.grid_dim(), tile, start, groups, sizes
        )
        work = scheduler.initial_work_tile_info()
        while work.is_valid_tile:
            at = work.group_search_result
            if arch.lane_idx() == 0:
                place = counts[at.group_idx, at.cta_tile_idx_m, None].iterator + at.cta_tile_idx_n
                arch.atomic_add(place, 100 * at.problem_shape_m + at.cta_tile_count_k)
            scheduler.advance_to_next_work()
            work = scheduler.get_current_work()

    @cute.jit
    def host(sizes, counts):
        params = utils.PersistentTileSchedulerParams((*cluster, 5), (*cluster, 1))
        count(params, sizes, counts).launch(
            grid=params.get_grid_shape(3), block=32, cluster=(*cluster, 1)
        )

    sizes = [((9 + 5 * g) % 17, (20 + 7 * g) % 25, 1 + g, 1) for g in range(groups)]
    expected = torch.zeros((groups, 4, 3), dtype=torch.int32)
    for group, (m, n, k, _) in enumerate(sizes):
        rows, columns, depth = cute.ceil_div((m, n, k), tile)
        expected[group, : rows * cluster[0], :columns] = 100 * m + depth
    return Case(host, [torch.tensor(sizes, dtype=torch.int32)], expected)


@case(inner_mode=[0, 1])
def tiles_come_without_end(inner_mode):
    @cute.kernel
    def walk(dst):
        params = utils.PersistentTileSchedulerParams((2, 3, 1), (1, 1, 1))
        scheduler = utils.StaticPersistentRuntimeTileScheduler.create(
            params, arch.block_idx(), arch.grid_dim(), inner_mode=inner_mode
        )
        for step in range(4):
            m, n, _ = scheduler.get_current_work().tile_idx
            dst[step, arch.block_idx()[2]] = 10 * m + n
            scheduler.advance_to_next_work()

    tiles = [divmod(i, 3) if inner_mode else divmod(i, 2)[::-1] for i in range(8)]
    expected = torch.tensor([10 * m + n for m, n in tiles], dtype=torch.int32).reshape(4, 2)
    return Case(launching(walk, 1, grid=(1, 1, 2)), [], expected)
