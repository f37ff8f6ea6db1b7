import re

import pytest

import cute
from cute.core.notation import parse
from cute.core.numeric import DTYPES
from cute.isa.nvidia import tcgen05 as records
from cute.nvgpu import tcgen05, warp
from cute.nvgpu.tcgen05 import CtaGroup, OperandMajorMode, OperandSource, SmemLayoutAtomKind
from cute.utils import blackwell_helpers, blockscaled_layout
from tests import vectors
from tests.helpers import compile_kernel
from tests.isa.test_atom_vectors import assert_agrees

TYPES = DTYPES | {
    "s8": cute.Int8,
    "s32": cute.Int32,
    "ue8m0": cute.Float8E8M0FNU,
    "ue4m3": cute.Float8E4M3FN,
}
OF_WIDTH = {4: cute.Float4E2M1FN, 8: cute.Float8E4M3FN, 16: cute.Float16, 32: cute.TFloat32}
ATOM_LAYOUTS = ("shape_mnk", "thr_id", "tv_layout_A", "tv_layout_B", "tv_layout_C")


def rows(op):
    return pytest.mark.parametrize("row", vectors.load("blackwell.jsonl", op))


def in_kernel(body):
    compile_kernel(body, arch="sm_100a")


def mma_of(dtype, row, acc=cute.Float32, major="K"):
    source = OperandSource(row.get("a_source", "smem"))
    rest = ((*row["mma_mn"], 256 // dtype.width), CtaGroup(row["cta_group"]), source)
    if dtype.width == 4:
        return cute.make_tiled_mma(tcgen05.MmaMXF4Op(*rest))
    majors = [OperandMajorMode[major]] * 2
    return cute.make_tiled_mma(tcgen05.MmaOp(dtype, dtype, acc, *rest, *majors))


def in_tmem(dtype, layout):
    return cute.make_tensor(cute.make_ptr(dtype, 0, cute.AddressSpace.tmem), layout)


@rows("umma_atom")
def test_mma_atom(row):
    types = [TYPES[row[operand]] for operand in "abc"]
    rest = (parse(row["shape_mnk"]), CtaGroup(row["cta_group"]), OperandSource(row["a_source"]))
    if "sf" in row:
        op = tcgen05.BlockScaledMmaOp(*types, TYPES[row["sf"]], row["sf_vec"], *rest)
    else:
        op = tcgen05.MmaOp(*types, *rest)
    atom = cute.make_mma_atom(op)
    assert_agrees(row, **{name: getattr(atom, name) for name in ATOM_LAYOUTS})
    assert row["kind"].startswith(op.record.kind)  # MXFP4 has a kind of its own, too.
    assert op.record.descriptor == int(row["idesc"], 16)


@pytest.mark.parametrize(
    "row",
    vectors.load("blackwell.jsonl", "instr_desc")
    + vectors.load("blackwell.jsonl", "instr_desc_scaled"),
)
def test_instruction_descriptor(row):
    bits = records.instruction_descriptor(
        row["kind"],
        (TYPES[row["a"]], TYPES[row["b"]], TYPES[row.get("c", "f32")]),
        (row["m"], row["n"]),
        (row["a_major"], row["b_major"]),
        scale=TYPES.get(row.get("sf")),
        saturate=bool(row.get("saturate")),
    )
    (negate_a, negate_b), (byte_a, byte_b) = row["negate"], row.get("sf_id", (0, 0))
    bits |= negate_a * records.NEGATE_A | negate_b * records.NEGATE_B
    bits |= byte_a << records.SCALE_A_SHIFT | byte_b << records.SCALE_B_SHIFT
    assert bits == int(row["idesc"], 16)


@rows("umma_desc")
def test_shared_memory_descriptor(row):
    dtype, operand, (count, depth, stages) = OF_WIDTH[row["bits"]], row["operand"], row["tile"]
    mma = mma_of(dtype, row, major=row["major"])
    atom = tcgen05.make_smem_layout_atom(SmemLayoutAtomKind[f"{row['major']}_{row['mode']}"], dtype)
    shape = getattr(mma, f"partition_shape_{operand}")((count, depth))
    order = (0, 1, 2) if row["major"] == "K" else (1, 0, 2)
    layout = tcgen05.tile_to_mma_shape(atom, (*shape, stages), order)
    assert atom.inner == cute.make_swizzle(*row["swizzle_bytes"])
    assert_agrees(row, smem_atom=atom.outer, smem_layout=layout.outer)

    @in_kernel
    def body():
        shared = cute.utils.SmemAllocator().allocate_tensor(dtype, layout)
        fragment = getattr(mma, f"make_fragment_{operand}")(shared)
        assert_agrees(row, descriptor_steps=fragment.layout)
        form = fragment.iterator.type
        for name in ("leading_byte_offset", "stride_byte_offset", "layout_type"):
            assert getattr(form, name) == row[name]
        assert form.descriptor == int(row["descriptor"], 16)


@rows("tmem_fragment")
def test_tensor_memory_fragment(row):
    dtype, operand = TYPES[row["type"]], row["operand"]
    mma = mma_of(cute.Float16, row, dtype) if operand == "C" else mma_of(dtype, row)
    shape = (*getattr(mma, f"partition_shape_{operand}")(tuple(row["tile"])), row["stages"])

    @in_kernel
    def body():
        fragment = getattr(mma, f"make_fragment_{operand}")(shape)
        assert_agrees(row, partition_shape=shape, layout=fragment.layout)


def tmem_op(name):
    if found := re.fullmatch(r"SM100_UTCCP_(\w+)dp(\d+)bit(?:lw(\d+))?_(\d)cta", name):
        lanes, bits, warps, blocks = found.groups("")
        return getattr(tcgen05, f"Cp{lanes}x{bits}b{warps}Op")(CtaGroup(int(blocks)))
    pattern = r"SM100_TMEM_(LOAD|STORE)_(\d+)dp(\d+)b(\d+)x(_16b)?"
    direction, lanes, bits, repeat, packed = re.fullmatch(pattern, name).groups()
    shape = f"{lanes}x{bits}b{'x2' * ((lanes, bits) == ('16', '32'))}"
    prefix, packing = ("Ld", tcgen05.Pack) if direction == "LOAD" else ("St", tcgen05.Unpack)
    op = getattr(tcgen05, f"{prefix}{shape}Op")
    return op(tcgen05.Repetition(int(repeat)), packing(bool(packed)))


def assert_copy_atom_agrees(row, op):
    atom = cute.make_copy_atom(op, cute.Uint8)
    source, destination = atom.type.record.layouts
    assert_agrees(
        row, thr_id=atom.thr_id, layout_src_tv_bits=source, layout_dst_tv_bits=destination
    )
    return atom.type.record


@rows("tmem_atom")
def test_tensor_memory_atom(row):
    assert_agrees(row, val_id_bits=assert_copy_atom_agrees(row, tmem_op(row["atom"])).offsets)


@rows("tmem_copy")
def test_tensor_memory_copy(row):
    dtype, layout = TYPES[row["type"]], parse(row["tmem_layout"])
    atom = cute.make_copy_atom(tmem_op(row["atom"]), dtype)
    sides = "SD" if tcgen05.is_tmem_load(atom) else "DS"

    @in_kernel
    def body():
        tiled = tcgen05.make_tmem_copy(atom, in_tmem(dtype, layout))
        assert_agrees(row, tiler=tiled.tiler_mn, layout_tv=tiled.layout_tv_tiled)
        slices = [tiled.get_slice(thread) for thread in row["thread_indices"]]
        for side, name, whole in zip(
            sides, ("tmem", "tensor"), (layout, parse(row["tensor"])), strict=True
        ):
            offsets = cute.make_tensor(0, whole)
            parts = [getattr(each, f"partition_{side}")(offsets) for each in slices]
            assert_agrees(row, **{f"partition_{name}": parts[0].layout})
            assert [part.iterator for part in parts] == row[f"{name}_offsets"]


@rows("sf_gmem")
def test_scale_factors_in_global_memory(row):
    layout = blockscaled_layout.tile_atom_to_shape_SF(tuple(row["shape"]), row["sf_vec"])
    assert_agrees(row, layout=layout)


@rows("sf_layouts")
def test_scale_factors_of_a_tile(row):
    tile, block, scale = tuple(row["tile_mnk"]), row["sf_vec"], TYPES[row["sf"]]
    dtype, group = OF_WIDTH[8 if row["kind"] == "mxf8f6f4" else 4], CtaGroup(row["cta_group"])
    mma = blackwell_helpers.make_blockscaled_trivial_tiled_mma(
        dtype, dtype, OperandMajorMode.K, OperandMajorMode.K, scale, block, group, tile[:2]
    )

    def check(name):
        staged = getattr(blockscaled_layout, f"make_smem_layout_{name.lower()}")(
            mma, tile, block, 1
        )
        smem = cute.slice_(staged, (None, None, None, 0))
        tmem = getattr(blockscaled_layout, f"make_tmem_layout_{name.lower()}")(
            mma, tile, block, smem
        )
        source = cute.filter_zeros(cute.utils.SmemAllocator().allocate_tensor(scale, smem))
        destination = cute.filter_zeros(in_tmem(scale, tmem))
        atom = cute.make_copy_atom(tcgen05.Cp4x32x128bOp(group), scale)
        copy = tcgen05.make_s2t_copy(atom, destination).get_slice(0)
        descriptors = tcgen05.get_s2t_smem_desc_tensor(copy, copy.partition_S(source))
        found = {
            "smem": smem,
            "tmem": tmem,
            "cp_src": copy.partition_S(source).layout,
            "cp_dst": copy.partition_D(destination).layout,
            "cp_steps": descriptors.layout,
        }
        assert_agrees(row, **{f"{key}_{name}": layout for key, layout in found.items()})
        assert descriptors.iterator.type.descriptor == int(row[f"cp_descriptor_{name}"], 16)

    @in_kernel
    def body():
        check("SFA")
        check("SFB")


@rows("sm120_atom")
def test_sm120_mma_atom(row):
    a, b, c = (TYPES[row[operand]] for operand in "abc")
    if row["kind"] == "f8f6f4":
        op = warp.MmaF8F6F4Op(a, b, c)
    elif row["kind"] == "mxf8f6f4":
        op = warp.MmaMXF8F6F4Op(a, b, c, TYPES[row["sf"]])
    else:
        op = {16: warp.MmaMXF4NVF4Op, 32: warp.MmaMXF4Op}[row["sf_vec"]](a, c, TYPES[row["sf"]])
    atom = cute.make_mma_atom(op)
    assert_agrees(row, **{name: getattr(atom, name) for name in ATOM_LAYOUTS})
    if "sf" in row:
        for_a, for_b = op.record.scale_layouts
        assert_agrees(row, tv_layout_SFA=for_a, tv_layout_SFB=for_b)


@rows("copy_atom")
def test_byte_matrix_atom(row):
    if found := re.fullmatch(r"SM100_SU(\d)_DU8x16_x(\d)_LDSM_N", row["atom"]):
        op = warp.LdMatrix8x16x8bOp(num_matrices=int(found[2]), unpack_bits=int(found[1]))
    else:
        count, kind = re.fullmatch(r"SM100_U8x(\d+)_(\w+)_T", row["atom"]).groups()
        family = warp.LdMatrix16x8x8bOp if kind == "LDSM" else warp.StMatrix16x8x8bOp
        op = family(num_matrices=int(count) // 4)
    assert_copy_atom_agrees(row, op)
