"""Each form of Blackwell's instructions lowers to PTX that ptxas accepts."""

from itertools import product

import pytest

import cute
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import from_elements
from cute.isa.nvidia.blackwell import REGISTERS_PER_REPEAT
from tests.helpers import compile_kernel, fake, refused


def emit(name, result=None, **arguments):
    return current().emit(f"isa.{name}", result, **arguments)


def word(dtype=cute.Int32):
    return value_of(dtype(cute.arch.block_idx()[0]), dtype)


def words(count, dtype=cute.Int32):
    return from_elements([word(dtype)] * count)


def keep(value):
    """Give a pure result a use."""
    text = "i32" if value.type in ("i1", "i16") else None
    value = current().pure("arith.extui", text, value) if text else value
    count = value.lanes or 1
    value = current().pure("llvm.bitcast", f"vector<{count}xi32>", value)
    emit("tcgen05_st" if current().target.generation < 120 else "stmatrix_bytes", address=word(),
         dst=word(), words=value, access_shape="32x32b")  # fmt: skip


def assembled(body, arch):
    compiled = compile_kernel(lambda x: body(), fake((1,)), arch=arch)
    assert compiled.cubin
    return compiled.ptx


def mma(kind, group, in_tmem, is_sparse, **more):
    a = {"a_tmem": word()} if in_tmem else {"a": word(cute.Int64)}
    scales = dict.fromkeys(("scale_a", "scale_b") * kind.startswith("mx"), word())
    emit("tcgen05_mma", d=word(), b=word(cute.Int64), descriptor=word(), kind=kind, cta_group=group,
         accumulate=word(cute.Boolean), metadata=word() if is_sparse else None,
         **a, **scales, **more)  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "group"), [("sm_100a", 1), ("sm_110a", 2)])
def test_every_mma(arch, group):
    def body():
        kinds = ("f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4")
        for kind, in_tmem, is_sparse in product(kinds, (False, True), (False, True)):
            mma(kind, group, in_tmem, is_sparse)
        mma("mxf4nvf4", group, False, False, scale_block=16, collector="a::fill")
        mma("f16", group, True, False, disabled_lanes=[word()] * 4 * group, ashift=True)
        if group == 1:
            mma("f16", 1, False, False, input_scale=3)
            mask = word(cute.Int64)
            mma("i8", 1, True, True, weight_stationary=True, collector="b2::use", zero_columns=mask)

    assert assembled(body, arch).count("tcgen05.mma.") == 34 - 2 * group


@pytest.mark.parametrize("arch", ["sm_100f", pytest.param("sm_103a", marks=pytest.mark.slow)])
def test_tensor_memory_and_the_rest(arch):
    def body():
        emit("tcgen05_alloc", dst=word(), columns=value_of(32, cute.Int32), cta_group=1)
        for (shape, count), packed in product(REGISTERS_PER_REPEAT.items(), (False, True)):
            access = {"access_shape": shape, "packed": packed, "half_offset": 8}
            loaded = emit("tcgen05_ld", f"vector<{2 * count}xi32>", address=word(), **access)
            emit("tcgen05_st", address=word(), words=loaded, **access)
        for shape, warps, packing in [("128x256b", "", "b6x16_p32"), ("32x128b", "warpx4", "")]:
            form = {"copy_shape": shape, "warps": warps, "packing": packing, "cta_group": 1}
            emit("tcgen05_cp", address=word(), source=word(cute.Int64), **form)
        for flag in (False, True):
            blocks = word(cute.Int16) if flag else None
            emit("tcgen05_commit", barrier=word(), blocks=blocks, cta_group=1)
            emit("tcgen05_wait", stores=flag)
            emit("tcgen05_fence", after=flag)
            emit("try_cancel", dst=word(), barrier=word(), multicast=flag)
        keep(emit("query_cancel", "i1", response=words(4), query="is_canceled"))
        keep(emit("query_cancel", "i32", response=words(4), query="y"))
        pair, x = words(2, cute.Float32), word(cute.Float32)
        keep(emit("packed_f32", "vector<2xf32>", a=pair, b=pair, c=pair, arithmetic="fma"))
        keep(emit("min_max3", "f32", a=x, b=x, c=x, operation="max", absolute=True))
        for name in ("e2m1", "e2m3", "e3m2"):
            packed = emit("pack_narrow", "i16", low=x, high=x, narrow_format=name)
            keep(emit("unpack_narrow", "i32", pair=packed, narrow_format=name))
        packed = emit("pack_ue8m0", "i16", low=x, high=x, rounding="rp", saturate=True)
        keep(emit("unpack_ue8m0", "i32", pair=packed))
        if arch == "sm_103a":
            emit("tcgen05_shift", address=word(), cta_group=1)
            form = {"access_shape": "32x32b", "operation": "max", "element": "f32"}
            emit("tcgen05_ld_reduce", "vector<3xi32>", address=word(), **form)
        emit("tcgen05_relinquish", cta_group=1)
        emit("tcgen05_dealloc", address=word(), columns=value_of(32, cute.Int32), cta_group=1)

    assert "tcgen05.ld.sync.aligned.16x256b.x2.pack::16b.b32" in assembled(body, arch)


@pytest.mark.slow
def test_narrow_mma_sync_and_its_loads():
    def body():
        for kind, a, scale, block in [
            ("f8f6f4", "e3m2", "", 32),
            ("mxf8f6f4", "e4m3", "ue8m0", 32),
            ("mxf4", "e2m1", "ue8m0", 32),
            ("mxf4nvf4", "e2m1", "ue4m3", 16),
            ("mxf4nvf4", "e2m1", "ue8m0", 16),
        ]:
            operands = {
                "a": emit("ldmatrix_bytes", "vector<4xi32>", src=word(), matrix_shape="m16n16"),
                "b": emit("ldmatrix_bytes", "vector<2xi32>", src=word(), matrix_shape="m8n16",
                          packing="b4x16_p64"),
                "c": words(4, cute.Float32),
                **dict.fromkeys(("scale_a", "scale_b") * bool(scale), word()),
            }  # fmt: skip
            form = {"kind": kind, "a_format": a, "scale_format": scale, "scale_block": block}
            keep(emit("mma_narrow", "vector<4xf32>", b_format="e2m1", **form, **operands))

    assert ".version 9.1" in assembled(body, "sm_120a")


def test_a_kernel_may_not_mix_cta_groups():
    def body():
        emit("tcgen05_relinquish", cta_group=1)
        emit("tcgen05_commit", barrier=word(), cta_group=2)

    with pytest.raises(cute.ArgumentError, match="has cta_group::2, but the one at"):
        assembled(body, "sm_100a")


def test_integer_mmas_need_their_own_targets():
    with refused(cute.ArchitectureError, "sm_100a or sm_110a"):
        assembled(lambda: mma("i8", 1, False, False), "sm_103a")
