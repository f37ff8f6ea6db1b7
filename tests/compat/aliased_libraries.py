"""What libraries rely on: their own types, caches and operators. test_run.py runs this."""

import ctypes
import struct
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import cuda.bindings.driver as cuda
import cuda.bindings.runtime as cudart
import cutlass
import pytest
import torch
from cutlass import Float32, Float64, Int32, cute, pipeline
from cutlass._mlir import ir
from cutlass._mlir.extras import types
from cutlass.base_dsl.typing import FloatMeta
from cutlass.cute.nvgpu import cpasync
from cutlass.experimental import primitives

from cute.compiler.program import Runner
from cute.runtime import dlpack, driver, versions
from tests.helpers import fake, refused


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


@pytest.mark.parametrize(
    ("shape", "leading"), [((1, 4), 1), ((4, 1), 0), ((1, 1), None), ((2, 2), None)]
)
def test_the_leading_mode_is_not_guessed(shape, leading):
    x = cute.runtime.from_dlpack(torch.empty_strided(shape, (1, 1)))
    if leading is None:
        with refused(RuntimeError, "deduce the leading dimension"):
            x.mark_layout_dynamic()
    else:
        assert x.mark_layout_dynamic().leading_dim == leading


@pytest.mark.parametrize("rows", [2, 1])
def test_tma_gives_every_batch_a_matrix_of_stride_0_and_zeros_past_its_rows(rows):
    """The consumer also releases the stage as a subclass of the pipeline would."""
    tile = cute.make_layout((2, 4), stride=(4, 1))

    @cute.kernel
    def kernel(atom, coordinates, out):
        batch, group = (
            cute.arch.block_idx()[0],
            partial(pipeline.CooperativeGroup, pipeline.Agent.Thread),
        )
        shared = cutlass.utils.SmemAllocator().allocate_tensor(Float32, tile, 128)
        stages = pipeline.PipelineTmaAsync.create(
            num_stages=1, producer_group=group(1), consumer_group=group(32), tx_count=32
        )
        filling = pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, 1)
        draining = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, 1)
        source = cute.local_tile(coordinates[None, None, batch], (2, 4), (0, 0))
        grouped = (cute.group_modes(x, 0, 2) for x in (shared, source))
        to, source = cpasync.tma_partition(atom, 0, cute.make_layout(1), *grouped)
        stages.producer_acquire(filling)
        cute.copy(atom, source, to, tma_bar_ptr=stages.producer_get_barrier(filling))
        stages.consumer_wait(draining)
        if stages.is_signalling_thread:
            out[batch, None, None].store(shared.load())
        stages.sync_object_empty.arrive(draining.index, stages.consumer_mask)
        filling.advance()
        stages.producer_tail(filling)

    @cute.jit
    def host(x, out):
        batched = cute.make_layout((rows, 4, 1), stride=(4 * (rows - 1), 1, 0))
        made = cpasync.make_tiled_tma_atom(
            cpasync.CopyBulkTensorTileG2SOp(), cute.make_tensor(x.iterator, batched), tile, (2, 4)
        )
        kernel(*made, out).launch(grid=3, block=32)

    x, out = torch.arange(1.0, 9).cuda(), torch.zeros(3, 2, 4).cuda()
    host(*map(cute.runtime.from_dlpack, (x, out)))
    assert out.tolist() == [[[1, 2, 3, 4], [5, 6, 7, 8] if rows == 2 else [0] * 4]] * 3


def test_an_mbarrier_passes_data_to_another_block():
    @cute.kernel
    def kernel(x):
        barrier, rank = cute.arch.alloc_smem(cutlass.Int64, 1), cute.arch.block_idx_in_cluster()
        primitives.mbarrier_init(barrier, 1)
        primitives.fence_mbarrier_init()
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        x[rank] = rank + 5
        primitives.fence_sync_restrict(primitives.MemOrder.RELEASE)
        primitives.mbarrier_arrive(
            primitives.mapa(barrier, 1 - rank), scope="cluster", relaxed=True
        )
        scope, order = primitives.MBarrierScope.CLUSTER, primitives.MemOrder.ACQUIRE
        while not primitives.mbarrier_wait_parity(barrier, 0, "test", scope=scope, order=order):
            pass
        x[2 + rank] = x[1 - rank]

    x = torch.zeros(4, dtype=torch.int32).cuda()
    with cute.testing.checked():
        cute.jit(lambda x: kernel(x).launch(grid=2, cluster=(2, 1, 1)))(cute.runtime.from_dlpack(x))
    assert x.tolist() == [5, 6, 6, 5]


def test_the_version_follows_the_source(tmp_path, monkeypatch):
    """Else a library's cache would keep an older opencute's kernels after an upgrade."""
    assert cutlass.__version__ == f"4.9.0+opencute.{versions.of_source()[:12]}"
    monkeypatch.setattr(versions.errors, "__file__", str(source := tmp_path / "errors.py"))
    digests = []
    for text in ("a", "b", "a"):
        source.write_text(text)
        digests.append(versions.of_source.__wrapped__())
    assert digests[0] == digests[2] != digests[1]


def test_a_worker_that_sees_no_gpu_compiles_for_the_chosen_one(monkeypatch):
    def arch(compile=cute.compile, **options):
        return compile(cute.jit(lambda x: None), fake((4,)), **options).arch

    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_80")
    assert arch() == "sm_90a"
    monkeypatch.setattr(driver, "_hidden", False)
    assert arch() == arch(cute.compile[cute.OptLevel(1)]) == "sm_80"
    assert arch(cute.compile[cute.GPUArch("sm_89")]) == arch(options="--gpu-arch sm_89") == "sm_89"
    dsl = cutlass.CuTeDSL._get_dsl()
    monkeypatch.setattr(dsl.envar, "_arch", None)
    dsl.envar.arch = "sm_100a"
    assert arch() == dsl.get_arch_enum().name == "sm_100a"


def test_a_cooperative_launch_on_memory_from_the_runtime():
    @cute.kernel
    def count(total):
        cute.arch.atomic_add(total, 1)

    @cute.jit
    def launch(total, blocks):
        count(total).launch(grid=blocks, block=1024, cooperative=True)

    (status, address), invalid = cudart.cudaMalloc(4), (cudart.cudaError_t.cudaErrorInvalidValue,)
    assert cudart.cudaMemset(address, 1, 4) == (status,) and not status and address % 256 == 0
    assert cudart.cudaMemset(address, 0, 5) == invalid
    total = cute.runtime.make_ptr(Int32, address, cute.AddressSpace.gmem)
    launch(total, 2)
    with pytest.raises(cutlass.DSLCudaRuntimeError, match="cooperative") as caught:
        launch(total, 2 * 132 + 1)
    assert caught.value.error_code == cudart.cudaError_t.cudaErrorCooperativeLaunchTooLarge
    assert ctypes.c_int32.from_address(address).value == 0x01010101 + 2048
    assert cudart.cudaFree(address) == (status,) and cudart.cudaFree(address) == invalid


def test_a_launch_records_its_event_after_the_kernel(monkeypatch):
    @cute.kernel
    def mark(x):
        x[0] = 1

    @cute.jit
    def launch(x, stream, event):
        mark(x).launch(stream=stream, programmatic_event=event, programmatic_event_flags=0)

    x, stream = torch.zeros(1).cuda(), cuda.CUstream(0)
    compiled = cute.compile(launch, x, stream, cuda.CUevent(8))
    compiled(x, stream, cudart.cudaEvent_t(16))
    assert x.item() == 1
    for wrong in ((None, cuda.CUevent(8)), (stream, 8)):
        with refused(cute.LaunchError, "cannot record"):
            launch(x, *wrong)
    monkeypatch.setattr(driver, "_hidden", False)
    for_gpu = cute.compile[cute.GPUArch("sm_90a")](launch, fake((1,)), stream, cuda.CUevent(8))
    assert 0 < for_gpu.mlir.index("gpu.launch_func") < for_gpu.mlir.index("cuEventRecord")
    assert for_gpu._program.host_object(Runner(dlpack.CUDA)).foreign
