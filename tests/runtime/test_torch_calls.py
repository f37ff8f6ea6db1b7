"""Every call path must bump torch's version counters, and check its tensors' storage."""

import gc
import sys
import weakref

import pytest
import torch
import torch.autograd.forward_ad as forward_ad

import cute
from cute import arch, kernels
from cute.compiler import torch_calls
from cute.runtime import from_dlpack, imports
from tests.export.support import needs_cc
from tests.helpers import compile_kernel, fake, refused


@cute.jit
def copy(x, y):
    y[0] = x[0]


@cute.jit
def copy_some(x, y, count: cute.Constexpr):
    for i in range(count):
        y[i] = x[0]


def compiled():
    return cute.compile(copy, torch.ones(2), torch.ones(2))


def loaded(folder):
    cute.export.save(compiled(), folder, "copy")
    return cute.export.load(folder, "copy")


WAYS = {
    "jit": lambda _: copy,
    "keywords": lambda _: lambda x, y: copy(y=y, x=x),
    "compiled": lambda _: compiled(),
    "wrapped": lambda _: lambda x, y: copy(from_dlpack(x), from_dlpack(y)),
    "tuned": lambda _: cute.autotune({"count": [2]})(copy_some),
    "loaded": loaded,
}


@pytest.fixture(
    scope="module", params=[pytest.param(x, marks=[needs_cc] * (x == "loaded")) for x in WAYS]
)
def call(request, tmp_path_factory):
    return WAYS[request.param](tmp_path_factory.mktemp("bundle"))


def test_autograd_refuses_a_saved_tensor_that_was_overwritten(call):
    weights, x, y = torch.ones(2, requires_grad=True), torch.zeros(2), torch.ones(2)
    for _ in range(3):
        of_x, of_y = (weights * x).sum(), (weights * y).sum()
        call(x, y)
        of_x.backward()
        with pytest.raises(RuntimeError, match="inplace"):
            of_y.backward()


def test_inference_tensors_have_no_version_to_bump(call):
    with torch.inference_mode():
        x, y = torch.ones(2), torch.zeros(2)
        call(x, y)
    call(x + 1, y)
    assert y[0] == 2


@pytest.mark.parametrize("start", [0, 1024])
@pytest.mark.parametrize("freed", [0, 1])
def test_freed_storage_is_refused_after_a_similar_call(call, freed, start):
    arguments = [torch.ones(2048)[start : start + 2] for _ in range(2)]
    call(*arguments), call(*arguments)
    arguments[freed].untyped_storage().resize_(0)
    with refused(cute.ArgumentError, "has no memory"):
        call(*arguments)


def test_ordinary_tensors_take_the_fast_path_and_others_the_general_one():
    call = torch_calls.fast_path(lambda *_: "fast", lambda *_: "general", [True, False], [])
    x = torch.ones(2)
    assert [call(each, 1) for each in (x, torch.nn.Parameter(x))] == ["fast"] * 2
    others = x._neg_view(), x.to_sparse(), x.to("meta"), x.numpy(), None
    assert [call(each, 1) for each in others] == ["general"] * len(others)


def test_an_unknown_torch_takes_the_general_path(monkeypatch):
    monkeypatch.setattr(torch_calls, "_definition", lambda: None)
    function, x, y = compiled(), torch.ones(2), torch.zeros(2)
    function(x, y), function(x, y)
    assert (y[0], x._version, y._version) == (1, 0, 2)


def test_the_fast_path_keeps_nothing_alive():
    function, x = compiled(), torch.ones(2)
    function(x, x), function(x, x)
    references = weakref.ref(function), weakref.ref(x)
    del function, x
    gc.collect()
    assert [each() for each in references] == [None, None]


def test_an_address_that_is_only_read_through_does_not_count_as_written():
    def body(by_integer, by_ptx, integer_out, ptx_out, escaping, table):
        def through_integer(x):
            return cute.make_tensor(cute.make_ptr(cute.Int32, x.iterator.toint() + 4), 1)

        through_integer(integer_out)[0] = through_integer(by_integer)[0]
        value = arch.inline_ptx(
            "ld.global.b32 {$w0}, [{$r0}];",
            write_only_types=[cute.Int32],
            read_only_args=[by_ptx.iterator],
        )
        arch.inline_ptx("st.global.b32 [{$r0}], {$r1};", read_only_args=[ptx_out.iterator, value])
        table[0] = escaping.iterator.toint()

    arguments = *[fake((4,), cute.Int32)] * 5, fake((1,), cute.Int64)
    assert compile_kernel(body, *arguments)._program.written == [2, 3, 4, 5]


def with_a_dual(function, x, tangent):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, tangent))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", ["custom_op", "library", "registered"])
def test_forward_mode_is_refused(name):
    x = torch.ones(2)
    if name == "custom_op":
        allocating = cute.compile(copy, *[fake((2,), cute.Float32, 4)] * 2, out_idx=1)
        function = cute.pytorch.custom_op("torch_calls::copy", allocating)
    else:
        function = kernels.softmax if name == "library" else torch.ops.cute.transpose
        x = torch.ones(2, 2)
    for differentiate in (
        lambda: torch.func.jvp(function, (x,), (x,)),
        lambda: torch.func.jacfwd(function)(x),
        lambda: with_a_dual(function, x, x),
    ):
        with pytest.raises(cute.ArgumentError, match="no forward derivative"):
            differentiate()


def test_the_library_takes_meta_tensors():
    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, q, integers = meta(32, 128), meta(1, 2, 32, 64), meta(32, dtype=torch.int64)
    table, lengths = meta(1, 2, dtype=torch.int32), meta(1, dtype=torch.int32)
    for result, shape in [
        *((each(x), x.shape) for each in (kernels.softmax, kernels.rmsnorm, kernels.layernorm)),
        (kernels.argmax(x), (32,)),
        (kernels.transpose(x), (128, 32)),
        (kernels.cross_entropy(x, integers), ()),
        (kernels.gemm(x, x.T), (32, 32)),
        (kernels.gemm(x, x.T, meta(32, 32)), (32, 32)),
        (kernels.gemm_int4(x, kernels.pack_int4(meta(128, 128))), (32, 128)),
        (kernels.grouped_gemm(x, meta(32, 128, 16), integers), (32, 16)),
        (kernels.block_sparse_gemm(x, x.T, meta(1, 1, dtype=torch.bool)), (32, 32)),
        (kernels.attention(q, q, q), q.shape),
        (kernels.block_sparse_attention(q, q, q, meta(1, 1, dtype=torch.bool)), q.shape),
        (kernels.native_sparse_attention(q, q, q, meta(1, 2, 32, 1, dtype=torch.int32)), q.shape),
        (kernels.select_blocks(x, 2), x.shape),
        (kernels.mla_decode(meta(1, 16, 576), meta(2, 64, 576), table, lengths), (1, 16, 512)),
    ]:
        assert result.is_meta and result.shape == shape
    with refused(cute.ArgumentError, "on meta", "on cpu"):
        kernels.gemm(x, x.T, torch.empty(32, 32, dtype=x.dtype))


def test_an_action_waits_for_an_import(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("value = 5")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    for _ in range(2):
        imports.when_imported("awaited", lambda: seen.append(sys.modules["awaited"].value))
    assert not seen and "awaited" not in sys.modules
    __import__("awaited")
    imports.when_imported("awaited", lambda: seen.append("at once"))
    assert seen == [5, 5, "at once"] and sys.meta_path == finders
    del sys.modules["awaited"]
