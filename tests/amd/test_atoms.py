"""MFMA atoms against AMD's matrix instruction calculator, and in tiled MMAs on the executor."""

import json

import numpy as np
import pytest

import cute
from cute.amdgpu import MfmaOp
from cute.atom.mma import MmaOp
from cute.isa.amd.instructions import MFMA_OPCODES
from cute.isa.amd.mma import Mfma
from cute.runtime.dlpack import numpy_dtype
from tests import vectors
from tests.helpers import compile_kernel, fake, refused

FILE = vectors.FOLDER / "mfma.jsonl"
SINGLE = [each for each in MFMA_OPCODES.values() if each.blocks == 1]


def op_for(opcode, **options):
    return MfmaOp(opcode.a, opcode.b, opcode.c, (opcode.m, opcode.n, opcode.k), **options)


@pytest.mark.skipif(not FILE.exists(), reason=f"{FILE} is absent")
def test_every_cdna3_row_of_the_calculator():
    rows = [json.loads(line) for line in FILE.read_text().splitlines()]
    tables = {row["table"]: row for row in rows if "table" in row}
    instructions = {row["name"]: row for row in rows if row.get("arch") == "cdna3"}
    assert instructions.keys() == {f"v_mfma_{each.name}" for each in SINGLE}
    for opcode in SINGLE:
        atom, row = cute.make_mma_atom(op_for(opcode)), instructions[f"v_mfma_{opcode.name}"]
        assert atom.shape_mnk == (row["m"], row["n"], row["k"])
        for name in "abc":
            layout, table = getattr(atom, f"tv_layout_{name.upper()}"), tables[row[name]]
            at_row, at_column = np.divmod(table["at"], table["cols"])
            if name == "b":  # The calculator's is K x N, and ours is N x K.
                at_row, at_column = at_column, at_row
            found = [[layout(t, v) for v in range(cute.size(layout, [1]))] for t in range(64)]
            assert found == (at_row + at_column * row["m"]).tolist(), (opcode.name, name)


def multiply(op, checked_shape):
    """Two waves along each of M and N, through a tiled copy and shared memory."""
    m, n, k = checked_shape

    def kernel(a, b, c):
        thread, mma = cute.arch.thread_idx()[0], cute.make_tiled_mma(op, (2, 2, 1))
        a, b = cute.recast_tensor(a, op.a_dtype), cute.recast_tensor(b, op.b_dtype)
        staged, mine = (
            cute.utils.SmemAllocator().allocate_tensor(op.a_dtype, (m, k)),
            mma.get_slice(thread),
        )
        atom = cute.make_copy_atom(cute.amdgpu.CopyUniversalOp(), op.a_dtype)
        if thread < 32:
            copy = cute.make_tiled_copy_tv(
                atom, cute.make_layout((32, 1)), cute.make_layout((1, 1))
            )
            own = copy.get_slice(thread)
            cute.copy(copy, own.partition_S(a), own.partition_D(staged))
        cute.arch.sync_threads()
        tCrA, tCrB = (
            mma.make_fragment_A(mine.partition_A(staged)),
            mma.make_fragment_B(mine.partition_B(b)),
        )
        reader = cute.make_tiled_copy_A(atom, mma).get_slice(thread)
        cute.copy(atom, reader.partition_S(staged), reader.retile(tCrA))
        cute.autovec_copy(mine.partition_B(b), tCrB)
        tCrC = mma.make_fragment_C(mine.partition_C(c))
        cute.autovec_copy(mine.partition_C(c), tCrC)
        cute.gemm(mma, tCrC, tCrA, tCrB, tCrC)
        cute.autovec_copy(tCrC, mine.partition_C(c))

    random, dtypes = np.random.default_rng(0), (op.a_dtype, op.b_dtype, op.acc_dtype)
    a, b, c = (random.integers(-3, 4, shape) for shape in ((m, k), (n, k), (m, n)))
    arrays = [x.astype(numpy_dtype(dtype)) for x, dtype in zip((a, b, c), dtypes, strict=True)]
    tensors = list(map(cute.runtime.from_dlpack, arrays))
    compile_kernel(kernel, *tensors, arch="gfx942", block=256)(*tensors)
    assert np.array_equal(arrays[2], a @ b.T + c)


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("opcode", SINGLE, ids=lambda each: each.name)
def test_a_tiled_mma(checked, opcode, transposed):
    multiply(op_for(opcode, transposed=transposed), (2 * opcode.m, 2 * opcode.n, 2 * opcode.k))


def test_interleaved_instructions_are_one_atom(checked):
    record = Mfma(cute.Float16, cute.Float16, cute.Float32, 32, 64, 32, True, 2, 4, 2)
    multiply(MmaOp(record), (64, 128, 32))


def test_a_transposed_result_has_the_layout_of_a():
    op = MfmaOp(cute.BFloat16, cute.BFloat16, cute.Float32, (16, 16, 16), transposed=True)
    atom = cute.make_mma_atom(op)
    assert all(atom.tv_layout_C(i) == atom.tv_layout_A(i) for i in range(256))


def test_instructions_that_do_not_exist():
    with refused(cute.ArgumentError, "(32, 32, 8), (16, 16, 16)"):
        MfmaOp(cute.Float16, cute.Float16, cute.Float32, (16, 8, 16))
    with refused(cute.ArgumentError, "FNUZ"):
        MfmaOp(cute.Float8E4M3FN, cute.Float8E4M3FN, cute.Float32, (16, 16, 32))


@pytest.mark.parametrize(
    ("op", "arch"),
    [
        (MfmaOp(cute.Float16, cute.Float16, cute.Float32, (16, 16, 16)), "sm_90a"),
        (cute.nvgpu.warp.MmaF16BF16Op(cute.Float16, cute.Float32, (16, 8, 16)), "gfx942"),
    ],
)
def test_the_other_vendors_atom_is_refused(op, arch):
    def kernel(x):
        mma = cute.make_tiled_mma(op)
        mine = mma.get_slice(0)
        a, b = mma.make_fragment_A(mine.partition_A(x)), mma.make_fragment_B(mine.partition_B(x))
        c = mma.make_fragment_C(mine.partition_C(x))
        cute.gemm(mma, c, a, b, c)

    with refused(cute.ArchitectureError, f"the target is {arch}"):
        compile_kernel(kernel, fake((16, 16)), arch=arch)
