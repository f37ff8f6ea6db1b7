"""What `explain` and the pictures say of Blackwell's atoms."""

import pytest

import cute
from cute.nvgpu import tcgen05
from tests.blackwell.gemms import Gemm
from tests.helpers import fake
from tests.pictures.test_pictures import tables


@pytest.mark.slow
def test_explain_names_the_mma_and_the_copies():
    gemm = Gemm(tile=(256, 32, 64), blocks=2, a_in_tmem=True)
    arguments = fake((256, 32), cute.Float32), *[fake((1 << 16,), cute.Uint8)] * 2
    report = cute.compile[cute.GPUArch("sm_100a")](gemm, *arguments).explain()
    (kernel,) = report.kernels
    assert {(each.instruction, each.notes) for each in kernel.mmas} == {
        (
            "tcgen05.mma.cta_group::2.kind::f16",
            (
                "M = 256 and N = 32, accumulated in tensor memory",
                "A from tensor memory; B from shared memory with the 128-byte swizzle",
            ),
        )
    }
    for name in (
        "tcgen05.cp.cta_group::2.128x256b",
        "tcgen05.ld.sync.aligned.32x32b.x32",
        ".2d.cta",
    ):
        assert name in str(report)


def test_an_accumulator_is_drawn_by_lane_and_column():
    op = tcgen05.MmaF16BF16Op(cute.Float16, cute.Float32, (64, 8, 16))
    (cells,) = tables(cute.picture(cute.make_mma_atom(op)))
    assert [cells[at][:2] for at in ((1, 2), (16, 7))] == [("L1", "C2"), ("L32", "C7")]


def test_a_load_is_drawn_by_its_registers():
    (cells,) = tables(cute.picture(cute.make_copy_atom(tcgen05.Ld16x256bOp(), cute.Float32)))
    assert [cells[at][:2] for at in ((1, 3), (9, 2))] == [("T5", "V1"), ("T5", "V2")]


def test_a_copy_is_drawn_by_where_it_writes():
    (cells,) = tables(cute.picture(cute.make_copy_atom(tcgen05.Cp4x32x128bOp(), cute.Uint8)))
    assert cells[5, 9][:2] == ("L5", "C2")
