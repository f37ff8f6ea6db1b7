"""What libraries rely on: their own types, caches and operators. test_run.py runs this."""

import struct
from types import SimpleNamespace
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cutlass
import torch
from cutlass import Float32, Float64, Int32, cute
from cutlass._mlir import ir
from cutlass._mlir.extras import types
from cutlass.base_dsl.typing import FloatMeta
from cutlass.experimental import primitives

from tests.helpers import refused


def run(body, x):
    kernel, x = cute.kernel(body), x.cuda()
    cute.jit(lambda x: kernel(x).launch())(cute.runtime.from_dlpack(x))
    return x.tolist()


class Pair(Float32, metaclass=FloatMeta, width=64, mlir_type=types.f64):
    """Two floats. It is made from its bits, or from a number that both are to be."""

    def __init__(self, x):
        if not isinstance(x, Pair | ir.Value):
            x = (cutlass.Uint64(Float32(x).bitcast(cutlass.Uint32)) * (2**32 + 1)).bitcast(Float64)
        cutlass.Numeric.__init__(self, x)


def test_a_numeric_type_of_the_programs_own():
    def body(x):
        pairs = cute.recast_tensor(x, Pair)
        pairs[1], pairs[2], pairs[3] = pairs[0], x[0], x[0].ir_value()
        assert type(pairs[0]) is Pair

    first = struct.unpack("2f", struct.pack("d", 1.5))
    found = torch.tensor(run(body, torch.full((4,), 1.5, dtype=torch.float64)), dtype=torch.float64)
    assert found.view(torch.float32).tolist() == [*first, *first, 1.5, 1.5, *first]
    assert isinstance(Pair, FloatMeta) and isinstance(Float32, FloatMeta)
    with refused(cute.TraceError, "Pair does not define `mul`"):
        Pair(1.0) * 2
    with refused(cute.ArgumentError, "32 bits in MLIR's f64"):
        FloatMeta("Wrong", (Float32,), {}, width=32, mlir_type=types.f64)


def test_select_and_the_types_of_vectors():
    def body(x):
        values = x.load()
        assert ir.VectorType(values.type).shape == [2]
        x.store(cutlass.select_(x[0] > 0, values + 1, values))

    assert [run(body, torch.tensor([first, 5])) for first in (0, 1)] == [[0, 5], [2, 6]]


def test_two_integers_saturate_into_one_word():
    def body(x):
        x[0] = primitives.convert_and_pack_integer(x[0], x[1], types.i16(), is_signed=True)

    assert run(body, torch.tensor([70_000, -2], dtype=torch.int32))[0] == 0x7FFF_FFFE


def test_an_attribute_that_one_branch_sets_and_nothing_reads():
    def body(x):
        holder = SimpleNamespace(part=None)
        if x[0] > 0:
            holder.part = x
            holder.part[0] = 3

    assert run(body, torch.ones(1)) == [3]


class Arguments(NamedTuple):
    x: cute.Tensor
    step: cutlass.Constexpr[int]
    bias: cute.Tensor | None
    start: Int32


def test_an_object_file_serves_as_a_cache(tmp_path):
    @cute.jit
    def fill(given):
        given.x[0] = given.start + given.step

    x, file = torch.zeros(1, dtype=torch.int32), tmp_path / "key.o.tmp"
    cute.compile(fill, Arguments(x, 2, None, 0)).export_to_c(
        object_file_path=str(file), function_name="func"
    )
    module = cute.runtime.load_module(file)
    module["func"](Arguments(x, None, None, 5))
    assert x.item() == 7 and module.func is module["func"]
    for wrong in (Arguments(x, 3, None, 5), Arguments(x, None, x, 5)):
        with refused(cute.ArgumentError, "was compiled as"):
            module.func(wrong)
    with cute.testing.checked(), refused(cute.ArgumentError, "cannot be checked"):
        cute.runtime.load_module(file)
    whole = file.read_bytes()
    for damaged in (whole[:100], whole[:-9], whole[1:]):
        file.write_bytes(damaged)
        with refused(cute.ArgumentError, "damaged"):
            cute.runtime.load_module(file)


def test_a_tensor_argument_tells_what_it_is_compiled_for():
    def key(x, **options):
        return cute.runtime.from_dlpack(x, **options).mark_layout_dynamic().__cache_key__

    x = torch.zeros(4, 4)
    assert key(x) == key(x[:2]) != key(x.t()) and key(x) != key(x, assumed_align=16)
    assert cute.runtime.from_dlpack(x, assumed_align=16)._assumed_align == 16


def test_the_driver_starts_and_describes_the_device():
    major = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    assert cuda.cuInit(0) == (cuda.CUresult.CUDA_SUCCESS,) and cuda.cuDeviceGetCount()[1] == 1
    assert cuda.cuDeviceGetAttribute(major, cuda.cuDeviceGet(0)[1])[1] == 9


def test_an_operator_for_the_gpu_runs():
    @torch.library.custom_op("mine::mark", mutates_args=["x"], device_types="cuda")
    def mark(x: torch.Tensor) -> None:
        x.fill_(x.is_cuda)

    mark(x := torch.zeros(1, device="cuda"))
    assert x.item() == 1


def test_a_layout_prints_as_latex(capsys):
    cutlass.utils.print_latex(cute.make_layout((2, 3), stride=(3, 1)))
    assert "at (1,2) {5};" in capsys.readouterr().out
    cutlass.utils.print_latex_tv(cute.make_layout((2, 3)), (2, 3))
    assert "at (1,2) {T1\\\\V2};" in capsys.readouterr().out
