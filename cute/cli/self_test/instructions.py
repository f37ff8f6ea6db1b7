"""Small kernels that each use a few instructions.

Each runs on the executor under the checker, and its result is compared with NumPy's. On a GPU, the
hardware's result is then compared with the executor's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import cute
from cute import arch, tile
from cute.cli.self_test.checks import Check, Machine, compare, from_gpu, random, to_gpu
from cute.core.numeric import DTYPES
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import current
from cute.dialects.ir.vectors import TensorSSA
from cute.isa.amd.instructions import FNUZ_TYPES, MFMA_OPCODES
from cute.isa.target import Feature
from cute.nvgpu import warp
from cute.runtime.dlpack import numpy_dtype

_THREADS = 256
_FP8_TYPES = (cute.Float8E4M3FN, cute.Float8E5M2)


def _run(
    machine: Machine,
    body: Callable[..., None],
    inputs: Sequence[Any],
    expected: Any,
    tolerance: float = 0,
    *,
    has_reference: bool = True,
    **launch: Any,
) -> str:
    """Run ``body(*inputs, output)`` as a kernel. The output is like `expected`, and starts as 0."""
    kernel, model, found = cute.kernel(body), np.zeros_like(expected), []

    @cute.jit
    def host(*tensors: Any) -> None:
        kernel(*tensors).launch(**{"block": _THREADS, **launch})

    def call(*arrays: Any) -> None:
        tensors = [cute.runtime.from_dlpack(each, assumed_align=16) for each in arrays]
        cute.compile[cute.GPUArch(machine.arch)](host, *tensors)(*tensors)

    with cute.testing.checked():
        call(*inputs, model)
    if has_reference:
        found.append(compare(model, expected, tolerance, "model and NumPy"))
    if machine.has_gpu:
        call(*map(to_gpu, inputs), hardware := to_gpu(np.zeros_like(expected)))
        found.append(compare(from_gpu(hardware), model, tolerance, "GPU and model"))
    return "; ".join(found) or "the model ran, with no GPU to compare"


def _thread() -> Any:
    return arch.block_idx()[0] * _THREADS + arch.thread_idx()[0]


def _shuffles_and_votes(machine: Machine) -> str:
    lanes = machine.target.warp_size

    def body(x: Any, out: Any) -> None:
        own = x[_thread()]
        results = [
            *(arch.shuffle_sync(own, lanes - 1), arch.shuffle_sync_bfly(own, lanes // 2 + 1)),
            *(arch.shuffle_sync_up(own, 3), arch.shuffle_sync_down(own, 5)),
            *(arch.warp_reduction_sum(own), arch.vote_ballot_sync(own > 0)),
            *(arch.vote_any_sync(own > 65), arch.vote_all_sync(own > -65)),
        ]
        for index, result in enumerate(results):
            out[index, _thread()] = cute.Int64(result)

    x, lane = random((_THREADS // lanes, lanes), cute.Int32), np.arange(lanes)
    ballots = np.packbits(x > 0, axis=1, bitorder="little").view(f"i{lanes // 8}")
    expected = np.broadcast_arrays(
        *(x[:, -1:], x[:, lane ^ lanes // 2 + 1], x[:, np.where(lane >= 3, lane - 3, lane)]),
        *(x[:, np.where(lane + 5 < lanes, lane + 5, lane)], x.sum(1, keepdims=True), ballots),
        *((x > 65).any(1, keepdims=True), (x > -65).all(1, keepdims=True)),
    )
    return _run(machine, body, [x.ravel()], np.array(expected, np.int64).reshape(-1, _THREADS))


def _barriers_and_atomics(machine: Machine) -> str:
    def body(x: Any, out: Any) -> None:
        thread = arch.thread_idx()[0]
        counts = cute.utils.SmemAllocator().allocate_tensor(cute.Int32, _THREADS)
        counts[thread] = 0
        arch.sync_threads()
        arch.atomic_add(counts.iterator + x[_thread()] % _THREADS, 1)
        arch.sync_threads()
        arch.atomic_add(out.iterator + thread, cute.Float32(counts[thread]))

    x = random((64 * _THREADS,), cute.Int32)
    expected = np.bincount(x % _THREADS, minlength=_THREADS).astype(np.float32)
    return _run(machine, body, [x], expected, grid=64)


def _division(machine: Machine) -> str:
    def body(a: Any, b: Any, out: Any) -> None:
        x, y = a[_thread()], b[_thread()]
        quotient = (cute.Float32(x) / cute.Float32(y)).bitcast(cute.Int32)
        for index, result in enumerate((x // y, x % y, quotient)):
            out[index, _thread()] = result

    a, b = (random((16 * _THREADS,), cute.Int32, seed) for seed in (0, 1))
    a, b = a * 1_000_003, b | 1
    quotients = (a.astype(np.float32) / b.astype(np.float32)).view(np.int32)
    return _run(machine, body, [a, b], np.array([a // b, a % b, quotients]), grid=16)


def _conversion(machine: Machine, name: str) -> str:
    """To the type and back: every Float16 value, and as many of Float32's bit patterns."""
    dtype: Any = DTYPES[name]

    def body(x: Any, out: Any) -> None:
        for i in range(_thread(), x.shape[0], 8 * _THREADS):
            out[i] = x[i].to(dtype).to(cute.Float32)

    patterns = np.random.default_rng(0).integers(1 << 32, size=1 << 16, dtype=np.uint32)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        x = np.concatenate([halves.astype(np.float32), patterns.view(np.float32)])
        narrow = np.clip(x, -dtype.largest, dtype.largest).astype(numpy_dtype(dtype))
        return _run(machine, body, [x], narrow.astype(np.float32), grid=8)


def _math(machine: Machine, fastmath: bool) -> str:
    names = ("exp", "exp2", "log", "log2", "sqrt", "sin", "cos", "tanh")

    def body(x: Any, out: Any) -> None:
        for index, name in enumerate(names):
            out[index, _thread()] = getattr(cute.math, name)(x[_thread()], fastmath=fastmath)

    x = np.linspace(0.1, 1.5, 4 * _THREADS, dtype=np.float32)
    expected = np.array([getattr(np, name)(x.astype(float)) for name in names], np.float32)
    return _run(machine, body, [x], expected, 2e-4 if fastmath else 5e-7, grid=4)


def _accumulator_for(dtype: Any) -> Any:
    return {cute.Int8: cute.Int32, cute.Float64: cute.Float64}.get(dtype, cute.Float32)


def _gemm_tolerance(dtype: Any) -> float:
    """NVIDIA's tensor cores keep fewer bits in a sum of fp8 products."""
    return 2e-3 if dtype in _FP8_TYPES else {cute.Int8: 0, cute.Float64: 1e-14}.get(dtype, 1e-5)


def _gemm_operands(dtype: Any, m: int, n: int, k: int) -> tuple[list[Any], Any]:
    """A of M x K and B of N x K, and their product."""
    a, b = random((m, k), dtype), random((n, k), dtype, seed=1)
    if dtype is cute.TFloat32:
        a, b = (x.astype(np.float16).astype(np.float32) for x in (a, b))
    exact = a.astype(np.float64) @ b.astype(np.float64).T
    return [a, b], exact.astype(numpy_dtype(_accumulator_for(dtype)))


def _mma_sync(machine: Machine, name: str) -> str:
    dtype = DTYPES[name]
    shape = (8, 8, 4) if dtype is cute.Float64 else (16, 8, 256 // dtype.width)
    op = warp.MmaOp(dtype, dtype, _accumulator_for(dtype), shape)

    def body(a: Any, b: Any, c: Any) -> None:
        mma = cute.make_tiled_mma(op, (2, 4, 1))
        thr_mma = mma.get_slice(_thread())
        tCgA = thr_mma.partition_A(cute.recast_tensor(a, dtype))
        tCgB = thr_mma.partition_B(cute.recast_tensor(b, dtype))
        tCrA, tCrB = mma.make_fragment_A(tCgA), mma.make_fragment_B(tCgB)
        cute.autovec_copy(tCgA, tCrA)
        cute.autovec_copy(tCgB, tCrB)
        accumulator = mma.make_fragment_C(thr_mma.partition_C(c))
        accumulator.fill(0)
        cute.gemm(mma, accumulator, tCrA, tCrB, accumulator)
        cute.autovec_copy(accumulator, thr_mma.partition_C(c))

    return _run(machine, body, *_gemm_operands(dtype, 32, 32, 2 * shape[2]), _gemm_tolerance(dtype))


def _mfma(machine: Machine, name: str) -> str:
    """Random registers go in. So this tests the model's layouts with no atom in between."""
    opcode, lanes = MFMA_OPCODES[name], machine.target.warp_size

    def body(a: Any, b: Any, c: Any, d: Any) -> None:
        left, right, addend = (each[_thread(), None].load() for each in (a, b, c))
        operands = {"a": left.value, "b": right.value, "c": addend.value}
        result = current().emit("isa.mfma", addend.value.type, opcode=name, **operands)
        d[_thread(), None].store(TensorSSA(result, addend.type))

    shape = lanes, opcode.inputs_per_lane
    c = random((lanes, opcode.outputs_per_lane), opcode.c, seed=2)
    inputs = random(shape, opcode.a), random(shape, opcode.b, seed=1), c
    tolerance = _gemm_tolerance(opcode.a)
    return _run(machine, body, inputs, c, tolerance, has_reference=False, block=lanes)


def _buffer_access(machine: Machine) -> str:
    """Both buffers end inside a thread's four dwords."""
    loaded, stored = 301, 502

    def buffer(tensor: Any, words: int) -> dict[str, Any]:
        bytes, offset = (value_of(each, cute.Int32) for each in (4 * words, 16 * _thread()))
        return {"base": tensor.iterator.value, "bytes": bytes, "offset": offset}

    def body(x: Any, out: Any) -> None:
        for i in range(_thread(), out.shape[0], _THREADS):
            out[i] = -1
        arch.sync_threads()
        words = current().emit("isa.buffer_load", "vector<4xi32>", **buffer(x, loaded))
        current().emit("isa.buffer_store", value=words, **buffer(out, stored))

    x = np.arange(1, 4 * _THREADS + 1, dtype=np.int32)
    return _run(machine, body, [x], np.select([x <= loaded, x <= stored], [x, 0 * x], -1))


def _tile_gemm(machine: Machine, name: str) -> str:
    """This takes the target's own copies, pipeline and tensor-core instruction, on ragged tiles."""
    dtype = DTYPES[name]
    depth, accumulator = 512 // dtype.width, _accumulator_for(dtype)

    def body(a: Any, b: Any, c: Any) -> None:
        i, j, _ = arch.block_idx()
        a, b = (cute.recast_tensor(each, dtype) for each in (a, b))
        acc = tile.zeros((128, 64), accumulator)
        for k in tile.pipelined(cute.ceil_div(a.shape[1], depth), stages=2):
            left = tile.load(a, (i * 128, k * depth), (128, depth))
            acc = tile.gemm(left, tile.load(b, (j * 64, k * depth), (64, depth)).T, acc)
        tile.store(c, acc, (i * 128, j * 64))

    operands = _gemm_operands(dtype, 200, 104, 9 * depth // 2)
    return _run(machine, body, *operands, _gemm_tolerance(dtype), grid=(2, 2))


def _tile_reductions(machine: Machine) -> str:
    def body(x: Any, out: Any) -> None:
        values = tile.load(x, (0, 0), (64, 64))
        centred = values - values.max(1, keepdims=True) + values.sum(0, keepdims=True)
        tile.store(out, centred.T, (0, 0))

    x = random((64, 64), cute.Int32)
    expected = x - x.max(1, keepdims=True) + x.sum(0, keepdims=True)
    return _run(machine, body, [x], np.ascontiguousarray(expected.T, np.int32))


def checks(machine: Machine) -> Iterator[Check]:
    has = machine.target.has
    fp8 = [*_FP8_TYPES * has(Feature.FP8), *FNUZ_TYPES * has(Feature.FNUZ_FP8)]
    narrow = ["f16", "bf16", *(each.short_name for each in fp8)]
    multiplied = [*narrow, "tf32", "i8", "f64"]
    yield Check("shuffles and votes", _shuffles_and_votes, is_quick=True)
    yield Check("barriers and atomics", _barriers_and_atomics, is_quick=True)
    yield Check("division", _division)
    yield Check("math", _math, (False,))
    yield Check("fast math", _math, (True,), is_quick=True)
    for name in narrow:
        yield Check(f"conversion to {name}", _conversion, (name,), name == narrow[-1])
    for name in multiplied * has(Feature.MMA_SYNC):
        yield Check(f"mma.sync of {name}", _mma_sync, (name,), name == "f16")
    for name in list(MFMA_OPCODES) * has(Feature.MFMA):
        yield Check(f"v_mfma_{name}", _mfma, (name,), name == "f32_32x32x8_f16")
    if has(Feature.BUFFER_ACCESS):
        yield Check("buffer loads and stores", _buffer_access, is_quick=True)
    yield Check("tile reductions and transpose", _tile_reductions, is_quick=True)
    for name in multiplied:
        yield Check(f"tile GEMM of {name}", _tile_gemm, (name,), name == "bf16")
