"""The 6-bit floats and E8M0, ldmatrix and stmatrix of bytes, and sm_120a's mma.sync."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import cute
from cute import arch, utils
from cute.nvgpu import warp
from cute.utils import blackwell_helpers, blockscaled_layout
from tests.blackwell.gemms import launch, matrix_layout, random_operand, random_scales, viewed

E4M3, E2M1, E8M0 = cute.Float8E4M3FN, cute.Float4E2M1FN, cute.Float8E8M0FNU
REFERENCES = {
    E2M1: ml_dtypes.float4_e2m1fn,
    cute.Float6E2M3FN: ml_dtypes.float6_e2m3fn,
    cute.Float6E3M2FN: ml_dtypes.float6_e3m2fn,
}


@pytest.mark.parametrize("target", ["sm_90a", pytest.param("sm_100a", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", REFERENCES)
def test_narrow_floats_round_and_pack(dtype, target):
    @cute.kernel
    def rounded(x, y, packed):
        row, narrow = arch.thread_idx()[0], cute.make_rmem_tensor(4, dtype)
        narrow.store(x[row, None].load().to(dtype))
        cute.autovec_copy(cute.recast_tensor(narrow, cute.Uint8), packed[row, None])
        y[row, None].store(narrow.load().to(cute.Float32))

    x = torch.arange(-1024, 1024).view(-1, 4) / 32
    y, packed = torch.zeros_like(x), torch.zeros(512, dtype.width // 2, dtype=torch.uint8)
    launch(rounded, x, y, packed, block=512, arch=target)
    wanted = x.numpy().clip(-dtype.largest, dtype.largest).astype(REFERENCES[dtype])
    assert np.array_equal(y, wanted.astype(np.float32))
    assert [float(dtype(each)) for each in x.flatten().tolist()] == y.flatten().tolist()
    bits = np.unpackbits(packed.numpy(), bitorder="little").reshape(-1, dtype.width)
    assert np.array_equal(bits @ (1 << np.arange(dtype.width)), wanted.view(np.uint8).ravel())


def test_e8m0_rounds_up():
    @cute.kernel
    def rounded(x, y, bits):
        scales = x.load().to(E8M0)
        y.store(scales.to(cute.Float32))
        bits.store(scales.bitcast(cute.Uint8))

    x = torch.tensor([0, 2.0**-127, 2.0**-127 * 1.5, 1, 1.0001, -3, 3e38, math.inf, math.nan])
    launch(rounded, x, y := torch.zeros(9), bits := torch.zeros(9, dtype=torch.uint8), block=1)
    assert bits.tolist() == [0, 0, 1, 127, 128, 129, 254, 254, 255]
    assert [E8M0(each).bits for each in x.tolist()] == bits.tolist()
    np.testing.assert_array_equal(y, bits.view(torch.float8_e8m0fnu).float())


@pytest.mark.slow
@pytest.mark.parametrize(
    "load", [warp.LdMatrix16x16x8bOp(num_matrices=2), warp.LdMatrix16x8x8bOp(num_matrices=4)]
)
def test_byte_matrices_reach_the_threads_that_their_layouts_name(load):
    @cute.kernel
    def exchange(x, held, y):
        lane, shared = arch.thread_idx()[0], utils.SmemAllocator().allocate_tensor(cute.Uint8, 512)
        for i in range(lane, 512, 32):
            shared[i] = x[i]
        arch.sync_warp()
        atom, values = cute.make_copy_atom(load, cute.Uint8), cute.make_rmem_tensor(16, cute.Uint8)
        cute.copy(atom, cute.composition(shared, atom.layout_src_tv)[lane, None], values)
        held[lane, None].store(values.load())
        arch.sync_warp()
        store = cute.make_copy_atom(warp.StMatrix16x8x8bOp(num_matrices=4), cute.Uint8)
        cute.copy(store, values, cute.composition(shared, store.layout_dst_tv)[lane, None])
        arch.sync_warp()
        for i in range(lane, 512, 32):
            y[i] = shared[i]

    x = torch.randint(256, (512,), dtype=torch.uint8)
    held, y = torch.zeros(32, 16, dtype=torch.uint8), torch.zeros_like(x)
    launch(exchange, x, held, y, block=32)
    loaded = cute.make_copy_atom(load, cute.Uint8).layout_dst_tv
    stored = cute.make_copy_atom(warp.StMatrix16x8x8bOp(num_matrices=4), cute.Uint8).layout_src_tv
    for array, layout in ((x, loaded), (y, stored)):
        assert [[array[layout(t, v)] for v in range(16)] for t in range(32)] == held.tolist()


@pytest.mark.parametrize(
    "op",
    [
        warp.MmaMXF4NVF4Op(E2M1, cute.Float32, E4M3),
        pytest.param(warp.MmaMXF4Op(E2M1, cute.Float32, E8M0), marks=pytest.mark.slow),
        pytest.param(warp.MmaMXF8Op(E4M3, cute.Float32, E8M0), marks=pytest.mark.slow),
    ],
    ids=lambda op: op.record.kind,
)
def test_block_scaled_mma_sync(op):
    block, shapes = op.sf_vec_size, ((16, 4 * op.sf_vec_size), (8, 4 * op.sf_vec_size))

    @cute.kernel
    def multiply(c, a, b, scales_a, scales_b):
        mma, lane, operands = cute.make_tiled_mma(op), arch.thread_idx()[0], []
        for name, data, scales, shape in zip(
            "AB", (a, b), (scales_a, scales_b), shapes, strict=True
        ):
            part = getattr(mma.get_slice(lane), f"partition_{name}")
            part = part(viewed(data, op.a_dtype, matrix_layout(*shape, "K")))
            values = getattr(mma, f"make_fragment_{name}")(part)
            cute.autovec_copy(part, values)
            layout = cute.composition(blockscaled_layout.tile_atom_to_shape_SF(shape, block), shape)
            scales = viewed(scales, op.sf_type, layout)
            factors = getattr(blackwell_helpers, f"partition_fragment_SF{name}")(scales, mma)
            copy = cute.make_tiled_copy(
                cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), op.sf_type),
                getattr(blackwell_helpers, f"get_layoutSF{name}_TV")(mma),
                (shape[0], op.shape_mnk[2]),
            ).get_slice(lane)
            cute.copy(
                copy, *map(cute.filter_zeros, (copy.partition_S(scales), copy.retile(factors)))
            )
            operands.append([values, factors])
        results = mma.get_slice(lane).partition_C(c)
        sums = mma.make_fragment_C(results)
        sums.fill(0)
        cute.gemm(mma, sums, *operands, sums)
        cute.autovec_copy(sums, results)

    (a, x), (b, y) = (random_operand(op.a_dtype, shape) for shape in shapes)
    (scales_a, s), (scales_b, t) = (random_scales(op.sf_type, shape, block) for shape in shapes)
    launch(multiply, c := torch.zeros(16, 8), a, b, scales_a, scales_b, block=32, arch="sm_120a")
    np.testing.assert_allclose(c, (x * s) @ (y * t).T, atol=1e-3)
