"""Bundles of several variants: which one a call runs, and what is refused."""

import platform
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm_ffi

import cute
from cute.export import load, save
from cute.runtime import make_fake_compact_tensor, make_fake_tensor
from tests.export.support import c_program, fake_driver, fill, needs_cc, python, run
from tests.helpers import refused

pytestmark = needs_cc
F32, F64 = cute.Float32, cute.Float64


def compact(dtype, *shape, align=None):
    order = range(len(shape))[::-1]
    return make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=align)


@cute.jit
def mark(x, y, number: cute.Constexpr):
    y[0] = y.element_type(number)


def marking_variants():
    """Each writes its own index. The general ones come first, as the order must not decide."""
    m, n, fours = cute.sym_int(), cute.sym_int(), cute.sym_int(divisibility=4)
    pairs = [
        (make_fake_tensor(F32, (m, n), (cute.sym_int64(), 1)), compact(F32, m)),
        (compact(F32, m, n), compact(F32, m)),
        (compact(F32, m, m), compact(F32, m)),
        (compact(F32, m, fours, align=16), compact(F32, m)),
        (compact(F32, m, 12), compact(F32, m)),
        (compact(F64, n), compact(cute.Int32, n // 2 + 1)),
    ]
    return [cute.compile(mark, x, y, at, out_idx="y") for at, (x, y) in enumerate(pairs)]


def check_marks(function):
    flat = torch.zeros(100)
    for x, expected in [
        (torch.zeros(3, 9)[:, :5], 0),
        (torch.zeros(3, 5), 1),
        (torch.zeros(5, 5), 2),
        (flat[:24].view(3, 8), 3),
        (flat[1:25].view(3, 8), 1),
        (torch.zeros(3, 12), 4),
        (torch.zeros(9).double(), 5),
    ]:
        for given in (x, x, x, x.numpy()):  # Later calls with torch take the fast path.
            y = function(given)
            assert y[0] == expected and len(y) == (5 if x.ndim == 1 else len(x))
    assert y.dtype == np.int32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    save(marking_variants(), folder, "mark", device="cpu")
    return folder


def test_a_call_runs_the_most_specific_variant_that_fits(folder):
    check_marks(load(folder, "mark"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle is for x86-64")
def test_a_bundle_of_format_version_2_still_runs():
    """It was exported once, from `marking_variants`, and must never be replaced."""
    check_marks(load(Path(__file__).with_name("version_2"), "mark"))


def test_a_missing_variant_is_an_error_that_lists_those_present(folder):
    function, x = load(folder, "mark"), torch.zeros(2, 3).half()
    phrases = "no variant of mark takes x: Float16 (2,3):(3,1)", "Float64 (?):(1)", "(?,12):(12,1)"
    for call in (lambda: function(x), lambda: function.tvm_ffi(x, torch.zeros(2))):
        with refused(cute.ArgumentError, *phrases):
            call()
    with refused(cute.ArgumentError, "x: no tensor"):
        function.tvm_ffi(1, x)
    with refused(cute.ArgumentError, "takes 2 arguments"):
        function.tvm_ffi(x)
    with refused(cute.ArgumentError, "has the extent 9", "gives 3"):
        function.tvm_ffi(torch.zeros(4).double(), torch.zeros(9).int())


def test_the_fast_path_checks_tensors_and_bumps_versions(tmp_path):
    x, y = torch.zeros(4), torch.zeros(4)
    save(cute.compile(mark, x, y, 7), tmp_path, "f")
    function = load(tmp_path, "f")
    for calls in (1, 2, 3):
        assert function(x, y) is None and (x._version, y._version) == (0, calls)
    (freed := torch.zeros(8)[4:]).untyped_storage().resize_(0)
    for wrong, phrase in [(x._neg_view(), "negated"), (freed, "no memory"), (x.int(), "Int32")]:
        with refused(cute.ArgumentError, phrase, at="function("):
            function(wrong, y)
    with refused(cute.ArgumentError):
        function(x.to_sparse(), y)


def test_c_passes_dltensors(folder, tmp_path):
    source = """
        #include <stdio.h>
        #include <dlpack/dlpack.h>
        #include "mark.h"
        int main(void) {
            double x[2];
            int y[2];
            int64_t two = 2;
            DLTensor a = {x, {kDLCPU, 0}, 1, {kDLFloat, 64, 1}, &two};
            DLTensor b = {y, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, &two};
            if (mark_launch(&a, &b) || !mark_launch(&a, 0)) return 1;
            printf("%d %s", y[0], mark_last_error());
        }
    """
    flags = f"-I{Path(tvm_ffi.__file__).parent}/include", f"-I{folder}", folder / "mark.o"
    assert re.match("5 .* no variant .* y: no tensor", run(c_program(tmp_path, source, *flags)))


def test_variants_that_no_call_could_choose_among_are_refused(tmp_path):
    x = compact(F32, 4)
    for second, phrase in [
        (cute.compile(mark, x, x, 1, out_idx="y"), "no call could choose"),
        (cute.compile(mark, x, compact(F64, 4), 1, out_idx="y"), "no call could choose"),
        (cute.compile(mark, compact(F64, 4), x, 1), "differ in their outputs"),
    ]:
        with refused(cute.ArgumentError, phrase):
            save([cute.compile(mark, x, x, 0, out_idx="y"), second], tmp_path, "f")


@pytest.mark.slow
def test_one_bundle_serves_the_cpu_and_several_gpus_and_needs_only_an_old_glibc(tmp_path):
    builds = [cute.compile(fill, np.zeros(4, kind)) for kind in (np.float32, np.float16)]
    for arch, dtype in [("sm_80", F32), ("sm_90a", F32), ("sm_90a", F64)]:
        builds.append(cute.compile[cute.GPUArch(arch)](fill, compact(dtype, cute.sym_int())))
    save(builds, tmp_path, "f")
    for kind in (np.float32, np.float16):  # There is no driver here.
        load(tmp_path, "f")(x := np.zeros(40, kind), 3)
        assert x.tolist() == [3] * 40
    script = """if True:
        import cute, numpy as np
        from tests.fake_gpu import OnGpu
        function = cute.export.load(".", "f")
        for gpu, kind in [(0, "f4"), (1, "f4"), (1, "f8"), (0, "f8")]:
            try:
                function(OnGpu(np.zeros(70, kind), gpu))
            except cute.ArgumentError as error:
                print(error.message)
    """
    options = {"LD_LIBRARY_PATH": fake_driver(tmp_path), "FAKE_GPU0": 80, "FAKE_GPU1": 90}
    said = python(script, cwd=tmp_path, **options)
    assert re.findall(r"sm_\d+ on GPU \d", said) == ["sm_80 on GPU 0", *["sm_90 on GPU 1"] * 2]
    assert "no variant of f takes x: Float64" in said and "align=8 on sm_90a" in said
    symbols = run("objdump", "-T", tmp_path / "f.so")
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", symbols))) <= 28 and "GCC_" not in symbols
