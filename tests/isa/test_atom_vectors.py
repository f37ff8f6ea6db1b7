import re

import pytest

import cute
from cute.core.notation import parse
from cute.nvgpu import CopyUniversalOp, warp, warpgroup
from cute.nvgpu.warpgroup import OperandMajorMode, OperandSource, SmemLayoutAtomKind
from tests import vectors
from tests.helpers import compile_kernel

TYPES = {
    "F16": cute.Float16,
    "BF16": cute.BFloat16,
    "TF32": cute.TFloat32,
    "F32": cute.Float32,
    "F64": cute.Float64,
    "S8": cute.Int8,
    "U8": cute.Uint8,
    "S32": cute.Int32,
    "E4M3": cute.Float8E4M3FN,
    "E5M2": cute.Float8E5M2,
}
OF_WIDTH = {8: cute.Int8, 16: cute.Float16, 32: cute.Float32, 64: cute.Float64}


def rows(op):
    return pytest.mark.parametrize("row", vectors.load("atoms.jsonl", op))


def assert_agrees(row, **got):
    wanted = {name: vectors.canonical(row[name]) for name in got}
    assert {name: vectors.canonical(value) for name, value in got.items()} == wanted


def mma_op(name, major="K"):
    generation, shape, types, *source = name.split("_")
    c, a, b = (TYPES[each] for each in re.findall("|".join(TYPES), types)[:3])
    mnk = tuple(map(int, shape.split("x")))
    if generation != "SM90":
        return warp.MmaOp(a, b, c, mnk)
    a_src = OperandSource.RMEM if source[0] == "RS" else OperandSource.SMEM
    return warpgroup.MmaOp(a, b, c, mnk, a_src, OperandMajorMode[major], OperandMajorMode[major])


def tiled_mma(row):
    permutation = row["permutation_mnk"] and tuple(
        each and parse(each) for each in row["permutation_mnk"]
    )
    return cute.make_tiled_mma(mma_op(row["atom"]), parse(row["atom_layout_mnk"]), permutation)


def matrix_atom(name, bits):
    element, count, kind, form = re.fullmatch(r"SM\d+_U(\d+)x(\d)_(\w+)_(\w)", name).groups()
    op = warp.LdMatrix8x8x16bOp if kind == "LDSM" else warp.StMatrix8x8x16bOp
    return cute.make_copy_atom(op(form == "T", int(element) * int(count) // 32), OF_WIDTH[bits])


def partitions(row, tiled, method):
    offsets = cute.make_tensor(0, parse(row["tensor"]))
    parts = [getattr(tiled.get_slice(thread), method)(offsets) for thread in row["thread_indices"]]
    return parts[0].layout, [part.iterator for part in parts]


def assert_tiled_copy_agrees(row, tiled):
    names = ("tiler_mn", "layout_tv_tiled", "layout_src_tv_tiled", "layout_dst_tv_tiled")
    assert_agrees(row, **{name: getattr(tiled, name) for name in names})


@rows("mma_atom")
def test_mma_atom(row):
    atom = cute.make_mma_atom(mma_op(row["atom"]))
    names = ("shape_mnk", "thr_id", "tv_layout_A", "tv_layout_B", "tv_layout_C")
    assert_agrees(row, **{name: getattr(atom, name) for name in names})


@rows("copy_atom")
def test_copy_atom(row):
    atom = matrix_atom(row["atom"], row["bits"])
    names = ("thr_id", "layout_src_tv", "layout_dst_tv", "layout_ref_tv")
    assert_agrees(row, **{name: getattr(atom, name) for name in names})
    source, destination = atom.type.record.layouts
    assert_agrees(row, layout_src_tv_bits=source, layout_dst_tv_bits=destination)


def smem_atom(row):
    kind = SmemLayoutAtomKind[f"{row['major']}_{row['mode']}"]
    return warpgroup.make_smem_layout_atom(kind, OF_WIDTH[row["bits"]])


@rows("smem_atom")
def test_smem_atom(row):
    atom = smem_atom(row)
    assert_agrees(row, layout=atom.outer)
    assert atom.inner == cute.make_swizzle(*row["swizzle_bytes"])
    assert list(map(atom, row["indices"])) == row["offsets"]


@rows("tiled_mma")
def test_tiled_mma(row):
    mma = tiled_mma(row)
    names = ("thr_layout_vmnk", "tv_layout_A_tiled", "tv_layout_B_tiled", "tv_layout_C_tiled")
    assert_agrees(row, **{name: getattr(mma, name) for name in names})
    assert_agrees(row, tile_mnk=tuple(map(mma.get_tile_size, range(3))))
    assert cute.size(mma) == row["threads"]


@rows("mma_partition")
def test_mma_partition(row):
    layout, offsets = partitions(row, tiled_mma(row), f"partition_{row['operand']}")
    assert_agrees(row, partition=layout)
    assert offsets == row["offsets"]


@rows("tiled_copy")
def test_tiled_copy(row):
    dtype = OF_WIDTH[row["bits"]]
    atom = cute.make_copy_atom(CopyUniversalOp(), dtype, num_bits_per_copy=row["copy_bits"])
    tiled = cute.make_tiled_copy_tv(atom, parse(row["thr_layout"]), parse(row["val_layout"]))
    assert_tiled_copy_agrees(row, tiled)
    for side in "SD":
        layout, offsets = partitions(row, tiled, f"partition_{side}")
        assert_agrees(row, **{f"partition_{side}": layout})
        assert offsets == row[f"offsets_{side}"]


@rows("mma_copy")
def test_mma_copy(row):
    mma, operand = tiled_mma(row), row["operand"]
    make = getattr(cute, f"make_tiled_copy_{operand}")
    tiled = make(matrix_atom(row["copy_atom"], row["bits"]), mma)
    assert_tiled_copy_agrees(row, tiled)
    layout, offsets = partitions(row, tiled, "partition_D" if operand == "C" else "partition_S")
    assert offsets == row["offsets"]

    def body():
        partition_of = getattr(mma.get_slice(0), f"partition_{operand}")
        partition = partition_of(cute.make_tensor(0, parse(row["tensor"])))
        fragment = getattr(mma, f"make_fragment_{operand}")(partition)
        retiled = tiled.retile(fragment)
        assert_agrees(row, partition=layout, fragment=fragment.layout, retiled=retiled.layout)

    compile_kernel(body)


@rows("wgmma_desc")
def test_wgmma_descriptor(row):
    mma, operand = cute.make_tiled_mma(mma_op(row["atom"], row["major"])), row["operand"]
    layout = cute.tile_to_shape(smem_atom(row), parse(row["tile"]))

    def body():
        dtype = mma.type.record.a
        shared = cute.utils.SmemAllocator().allocate_tensor(dtype, layout)
        partition = getattr(mma.get_slice(0), f"partition_{operand}")(shared)
        fragment = getattr(mma, f"make_fragment_{operand}")(partition)
        assert_agrees(
            row,
            smem_layout=shared.layout,
            partition=partition.layout,
            descriptor_steps=fragment.layout,
        )
        form = fragment.iterator.type
        for name in ("leading_byte_offset", "stride_byte_offset", "layout_type"):
            assert getattr(form, name) == row[name]
        assert form.descriptor == int(row["descriptor"], 16)

    compile_kernel(body)
