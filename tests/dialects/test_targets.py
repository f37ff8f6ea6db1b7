"""What differs between GPU architectures, and what ptxas and the driver insist on."""

import re
from functools import cache

import numpy as np
import pytest
import torch

import cute
from cute import arch, tile
from cute.dialects.targets.nvidia import nvptx
from cute.isa.nvidia.targets import DEFAULT
from cute.runtime import driver
from tests.fake_gpu import OnGpu
from tests.helpers import compile_kernel, fake, refused


def set_one(x):
    x[0] = 1


@pytest.mark.parametrize("generation, name", [(88, "sm_88"), (107, "sm_107a"), (110, "sm_110a")])
def test_gpus_that_need_a_newer_ptx(gpu, monkeypatch, generation, name):
    monkeypatch.setattr(
        driver, "device", cache(lambda _: driver.Device("GPU", generation, 20, 1 << 20))
    )
    x, kernel = OnGpu(np.zeros(4, np.float32)), cute.kernel(set_one)
    compiled = cute.compile(cute.jit(lambda x: kernel(x).launch()), x)
    compiled(x)
    assert f".target {name}\n" in compiled.ptx and len(gpu.launches) == 1


def test_setmaxnreg_needs_an_architecture_specific_target():
    def body(x):
        arch.setmaxregister_decrease(40)

    for name in ("sm_100a", "sm_107a", "sm_120a"):
        compiled = compile_kernel(body, fake((8,)), arch=name)
        assert "setmaxnreg" in compiled.ptx and "ignored" not in compiled.ptxas_report
    with refused(cute.ArchitectureError, "needs sm_90a, ", "or sm_121a, but"):
        compile_kernel(body, fake((8,)), arch="sm_120")


def test_tma_loads_on_sm_120_do_not_call_the_driver():
    def body(x, y):
        total = tile.zeros((32, 32), cute.Float32)
        for k in tile.pipelined(64, stages=2):
            total += tile.load(x, (k * 32, 0), (32, 32))
        tile.store(y, total, (0, 0))

    x, y = fake((2048, 32), cute.Float32), fake((32, 32), cute.Float32, 4)
    compiled = compile_kernel(body, x, y, arch="sm_120a")
    assert "cp.async.bulk.tensor" in compiled.ptx and b"__cuda_syscall" not in compiled.cubin


@pytest.mark.parametrize("file", ['/a"b/c"d.py', "/a\\b\\.py", "/a\nb.py", "/é/\udcff字.py"])
def test_line_info_from_any_path(file):
    kernel = cute.kernel(eval(compile("lambda x: x.fill(1)", file, "eval")))
    compiled = cute.compile[cute.GenerateLineInfo](
        cute.jit(lambda x: kernel(x).launch()), fake((1,))
    )
    assert re.search(r'\.file.*\?.*py"', compiled.ptx) and b".debug_line" in compiled.cubin


def with_static_shared_memory(dynamic_words):
    def body(x):
        dynamic = cute.utils.SmemAllocator().allocate_tensor(cute.Int32, dynamic_words)
        dynamic[x[0]] = arch.inline_ptx(
            "{ .shared .b32 own[64]; st.volatile.shared.b32 [own], 7;"
            "ld.volatile.shared.b32 {$w0}, [own]; }",
            write_only_types=[cute.Int32],
        )
        x[2] = dynamic[x[1]]

    kernel = cute.kernel(body)
    return cute.compile(cute.jit(lambda x: kernel(x).launch()), fake((4,), cute.Int32, 4))


def test_static_shared_memory_counts_towards_the_limits(gpu):
    compiled, x = with_static_shared_memory(48 * 256), OnGpu(np.zeros(4, np.int32))
    compiled(x)
    static = int(re.search(r"(\d+) bytes smem", compiled.ptxas_report)[1])
    assert gpu.shared_limits == [(0, gpu.shared_bytes - static)]
    with refused(cute.LaunchError, f"declares {static} bytes more"):
        with_static_shared_memory(227 * 256)(x)


@pytest.mark.gpu
@pytest.mark.parametrize("kibibytes", [48, 64])
def test_static_and_dynamic_shared_memory_launch_together(kibibytes):
    with_static_shared_memory(kibibytes * 256)(x := torch.zeros(4, dtype=torch.int32).cuda())
    assert x[2].item() == 7


@pytest.mark.parametrize(
    "ops",
    [
        "%m = vector.from_elements {a}, {b} : vector<2xf32>\n"
        "{sum} = vector.reduction <add>, %m : vector<2xf32> into f32",
        "%m = vector.from_elements {a}, {b}, {a}, {a} : vector<2x2xf32>\n"
        "%u = arith.addf %m, %m : vector<2x2xf32>\n"
        "%e:4 = vector.to_elements %u : vector<2x2xf32>\n"
        "{sum} = arith.addf %e#1, %e#2 : f32",
    ],
)
def test_vector_ops_that_the_compiler_itself_never_builds(ops):
    def add(x):
        x[0] = x[1] + x[2]

    text = compile_kernel(add, fake((4,), cute.Float32)).mlir
    found = re.search(r"(?P<sum>%\w+) = arith.addf (?P<a>%\w+), (?P<b>%\w+) : f32", text)
    edited = text.replace(found[0], ops.format_map(found.groupdict()))
    assert "add.rn.f32" in nvptx.to_ptx(edited, DEFAULT)
