"""Small one-tile GEMMs on Blackwell's atoms, in which everything else is as plain as it can be."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import cute
from cute import arch, pipeline
from cute.nvgpu import cpasync, tcgen05
from cute.nvgpu.tcgen05 import CtaGroup, OperandMajorMode, OperandSource
from cute.utils import SmemAllocator, TmemAllocator, blockscaled_layout
from cute.utils import blackwell_helpers as helpers

WARP = pipeline.CooperativeGroup(pipeline.Agent.Warp)


def run(function, *arguments, arch="sm_100a"):
    """Assemble a jit function for `arch`, and run it on the CPU under the checker."""
    given = [
        cute.runtime.from_dlpack(x, assumed_align=16) if isinstance(x, torch.Tensor) else x
        for x in arguments
    ]
    compiled = cute.compile[cute.GPUArch(arch)](function, *given)
    assert compiled.cubin
    with cute.testing.checked():
        compiled(*given)
    return compiled


def launch(kernel, *arguments, arch="sm_100a", **options):
    host = cute.jit(lambda *given: kernel(*given).launch(**{"block": 128, **options}))
    return run(host, *arguments, arch=arch)


def random_operand(dtype, shape, major="K"):
    """Random elements as packed bytes, contiguous along `major`, and their values."""
    generator = np.random.default_rng(shape[0])
    if dtype.width <= 8:
        every = np.array([float(dtype._from_bits(bits)) for bits in range(1 << dtype.width)])
        codes = generator.choice(np.flatnonzero(abs(every) <= 4), shape)
        values = every[codes]
    else:
        drawn = torch.from_numpy(generator.standard_normal(shape)).float()
        stored = {cute.Float16: drawn.half(), cute.BFloat16: drawn.bfloat16()}.get(
            dtype, drawn.half().float()
        )
        codes = stored.view(torch.int16 if dtype.width == 16 else torch.int32).numpy()
        values = stored.double().numpy()
    in_order = (codes if major == "K" else codes.T).reshape(-1, 1).astype(np.int64)
    bits = (in_order >> np.arange(dtype.width) & 1).astype(np.uint8)
    return torch.from_numpy(np.packbits(bits, bitorder="little")).clone(), values


def random_scales(dtype, shape, block):
    """Scale factors in chunks of 128 rows by four, and the factor of each element."""
    rows, count = -(-shape[0] // 128) * 128, shape[1] // block
    low, high = (125, 130) if dtype is cute.Float8E8M0FNU else (0x30, 0x42)
    codes = np.random.default_rng(rows + 1).integers(low, high, (rows, count), np.uint8)
    chunks = codes.reshape(rows // 128, 4, 32, count // 4, 4).transpose(0, 3, 2, 1, 4)
    factors = np.vectorize(lambda bits: dtype._from_bits(int(bits)))(codes)
    return torch.tensor(chunks.reshape(-1)), factors.repeat(block, 1)[: shape[0]]


def viewed(bytes, dtype, layout):
    return cute.make_tensor(cute.recast_ptr(bytes.iterator, dtype=dtype), layout)


def matrix_layout(rows, depth, major):
    return cute.make_layout((rows, depth), stride=(depth, 1) if major == "K" else (1, rows))


@dataclass(frozen=True)
class Gemm:
    """`tiles` MMAs along N share one A, which TMA multicasts to them."""

    a: Any = cute.Float16
    b: Any = cute.Float16
    c: Any = cute.Float32
    tile: tuple = (128, 64, 64)
    blocks: int = 1
    majors: tuple = ("K", "K")
    scale: Any = None
    block: int = 32
    tiles: int = 1
    negate: bool = False
    a_in_tmem: bool = False

    def mma(self, blocks=None, tile=None):
        majors = [OperandMajorMode[each] for each in self.majors]
        rest = CtaGroup(blocks or self.blocks), (tile or self.tile)[:2]
        source = OperandSource.TMEM if self.a_in_tmem else OperandSource.SMEM
        if self.scale:
            scaling = self.scale, self.block
            return helpers.make_blockscaled_trivial_tiled_mma(
                self.a, self.b, *majors, *scaling, *rest
            )
        return helpers.make_trivial_tiled_mma(self.a, self.b, *majors, self.c, *rest, source)

    @cute.jit
    def __call__(self, c, a, b, *scales):
        (m, n, k), mma = self.tile, self.mma()
        cluster = cute.make_layout((self.blocks, 1, self.tiles, 1))
        shape = (self.blocks, self.tiles)
        for_a = helpers.cluster_shape_to_tma_atom_A(shape, mma.thr_id)
        for_b = helpers.cluster_shape_to_tma_atom_B(shape, mma.thr_id)
        tma_a, tma_b = cute.nvgpu.make_tiled_tma_atom_A, cute.nvgpu.make_tiled_tma_atom_B
        held_a, held_b = map(mma.op.record.container, "AB")
        loads = [
            tma_a(
                for_a,
                viewed(a, self.a, matrix_layout(m, 2 * k, self.majors[0])),
                helpers.make_smem_layout_a(mma, self.tile, held_a, 2),
                *(self.tile, mma, cluster.shape),
                internal_type=held_a,
            ),
            tma_b(
                for_b,
                viewed(b, self.b, matrix_layout(n * self.tiles, 2 * k, self.majors[1])),
                helpers.make_smem_layout_b(mma, self.tile, held_b, 2),
                *(self.tile, mma, cluster.shape),
                internal_type=held_b,
            ),
        ]
        if cute.const_expr(self.scale is not None):
            # Both blocks of a pair load all of B's factors, as one block would.
            whole = (128, -(-n // 128) * 128, k)
            for bytes, rows, make_load, op, make_layout, tile, tiling in (
                (scales[0], m, tma_a, for_a, "sfa", self.tile, mma),
                (scales[1], n * self.tiles, tma_b, for_b, "sfb", whole, self.mma(1, whole)),
            ):
                layout = blockscaled_layout.tile_atom_to_shape_SF((rows, 2 * k), self.block)
                staged = getattr(blockscaled_layout, f"make_smem_layout_{make_layout}")
                staged = staged(mma, self.tile, self.block, 2)
                tensor, rest = viewed(bytes, self.scale, layout), (tile, tiling, cluster.shape)
                loads.append(make_load(op, tensor, staged, *rest, internal_type=cute.Int16))
        self.kernel(c, mma, cluster, loads).launch(grid=shape, cluster=shape, block=128)

    def _partitions(self, mma, cluster, loads, shared):
        (m, n, k), coord = self.tile, cluster.get_flat_coord(arch.block_idx_in_cluster())
        own, whole = mma.get_slice(coord[0]), (128, -(-n // 128) * 128, k)
        for index, (load, stages) in enumerate(zip(loads, shared, strict=True)):
            if index % 2 == 0:
                tiles = own.partition_A(cute.local_tile(load.tma_tensor, (m, k), (0, None)))
            else:
                tiling, rows = (
                    (own, n) if index == 1 else (self.mma(1, whole).get_slice(0), whole[1])
                )
                tiles = cute.local_tile(load.tma_tensor, (rows, k), (coord[2], None))
                tiles = tiling.partition_B(tiles)
            sharing = (0, 1) if index % 2 else (coord[2], self.tiles)
            grouped = (cute.group_modes(each, 0, 3) for each in (stages, tiles))
            yield cpasync.tma_partition(
                load.atom, sharing[0], cute.make_layout(sharing[1]), *grouped
            )

    def _to_tmem(self, op, source, destination):
        source, destination = cute.filter_zeros(source), cute.filter_zeros(destination)
        atom = cute.make_copy_atom(op(CtaGroup(self.blocks)), destination.element_type)
        copy = tcgen05.make_s2t_copy(atom, destination).get_slice(0)
        descriptors = tcgen05.get_s2t_smem_desc_tensor(copy, copy.partition_S(source))
        cute.copy(copy, descriptors, copy.partition_D(destination))

    def _multiply(self, mma, accumulator, free, shared):
        """`shared` is one stage, and `free` the tensor memory after the accumulator."""
        a = mma.make_fragment_A(shared[0].shape if self.a_in_tmem else shared[0])
        b = mma.make_fragment_B(shared[1])
        if self.a_in_tmem:
            a = cute.make_tensor(cute.recast_ptr(free, dtype=self.a), a.layout)
            self._to_tmem(tcgen05.Cp128x256bOp, shared[0], a)
        scales = []
        for name, stage in zip(("sfa", "sfb"), shared[2:], strict=False):
            layout = getattr(blockscaled_layout, f"make_tmem_layout_{name}")
            layout = layout(mma, self.tile, self.block, stage.layout)
            scales.append(cute.make_tensor(cute.recast_ptr(free, dtype=self.scale), layout))
            self._to_tmem(tcgen05.Cp4x32x128bOp, stage, scales[-1])
            free += tcgen05.find_tmem_tensor_col_offset(scales[-1])
        if scales:
            a, b = [a, scales[0]], [b, scales[1]]
        cute.gemm(mma, accumulator, a, b, accumulator)

    @cute.kernel
    def kernel(self, c, mma, cluster, loads):
        (m, n, k), smem = self.tile, SmemAllocator()
        shared = [smem.allocate_tensor(x.atom.value_type, x.smem_layout, 128) for x in loads]
        tmem = TmemAllocator(is_two_cta=self.blocks == 2)
        count = (m * self.a.width + n * self.b.width) * k // 8
        count += self.blocks * sum(cute.cosize(x.smem_layout) // 2 for x in loads[2:])
        common = {"producer_group": WARP, "cta_layout_vmnk": cluster}
        producer, consumer = pipeline.PipelineTmaUmma.create(
            num_stages=2, consumer_group=WARP, tx_count=count, **common
        ).make_participants()
        readers = pipeline.CooperativeGroup(pipeline.Agent.Warp, 4 * self.blocks)
        filler, reader = pipeline.PipelineUmmaAsync.create(
            num_stages=1, consumer_group=readers, **common
        ).make_participants()
        tmem.allocate(512)
        tmem.wait_for_alloc()
        layout = mma.make_fragment_C(mma.partition_shape_C((m, n))).layout
        accumulator = cute.make_tensor(tmem.retrieve_ptr(self.c), layout)
        coord = cluster.get_flat_coord(arch.block_idx_in_cluster())
        if arch.warp_idx() == 0:
            mask = cpasync.create_tma_multicast_mask(cluster, coord, 2)
            for step in cute.range_constexpr(2):
                stage = producer.acquire_and_advance()
                partitions = [*self._partitions(mma, cluster, loads, shared)]
                for load, (boxes, places) in zip(loads, partitions, strict=True):
                    options = {"tma_bar_ptr": stage.barrier, "mcast_mask": mask}
                    cute.copy(load.atom, places[None, step], boxes[None, step], **options)
            if coord[0] == 0:
                if cute.const_expr(self.negate):
                    mma.set(tcgen05.Field.NEGATE_B, True)
                for _ in range(2):
                    stage = consumer.wait_and_advance()
                    stages = [each[None, None, None, stage.index] for each in shared]
                    self._multiply(mma, accumulator, tmem.retrieve_ptr() + 256, stages)
                    mma.set(tcgen05.Field.ACCUMULATE, True)
                    stage.release()
                filler.acquire_and_advance().commit()
            producer.tail()
        own = mma.get_slice(coord[0]).partition_C(cute.local_tile(c, (m, n), (0, coord[2])))
        source, own = (each[(None, None), 0, 0] for each in (accumulator, own))
        order, cta_tile = cute.utils.LayoutEnum.ROW_MAJOR, (m // self.blocks, n)
        atom = helpers.get_tmem_load_op(cta_tile, order, self.c, self.c, cta_tile, self.blocks == 2)
        load = tcgen05.make_tmem_copy(atom, source).get_slice(arch.thread_idx()[0])
        values = cute.make_rmem_tensor(load.partition_D(own).shape, self.c)
        stage = reader.wait_and_advance()
        cute.copy(load, load.partition_S(source), values)
        stage.release()
        cute.autovec_copy(values, load.partition_D(own))
        if arch.warp_idx() == 0:
            filler.tail()
        arch.sync_threads()
        tmem.free(accumulator.iterator)

    def check(self, arch="sm_100a"):
        m, n, k = self.tile
        shapes = (m, 2 * k), (n * self.tiles, 2 * k)
        operands = [*map(random_operand, (self.a, self.b), shapes, self.majors)]
        (_, a), (_, b) = operands
        if self.scale:
            operands += [random_scales(self.scale, shape, self.block) for shape in shapes]
            a, b = a * operands[2][1], b * operands[3][1]
        dtype = {cute.Float16: torch.half, cute.Int32: torch.int32}.get(self.c, torch.float)
        c = torch.zeros(m, n * self.tiles, dtype=dtype)
        compiled = run(self, c, *(bytes for bytes, _ in operands), arch=arch)
        tolerance = 0.1 if self.c is cute.Float16 else 1e-3
        wanted = a @ b.T * (-1 if self.negate else 1)
        np.testing.assert_allclose(c.numpy(), wanted, rtol=1e-5, atol=tolerance)
        return compiled
