"""Kernels must give bitwise identical results beside another kernel that keeps shared memory busy.

That delays a warp's loads from shared memory for long enough to expose a missing fence or barrier.
"""

import time
from functools import partial

import pytest
import torch

import cute
from cute import arch, kernels, pipeline, tile
from cute.nvgpu import cpasync
from tests.fuzz import tiles

pytestmark = pytest.mark.gpu
DEVICE, SECONDS, RUNS_IN_A_BATCH = "cuda", 0.3, 50
BLOCKS, STEPS = 1056, 256
"""Of the two plain loops."""


@cute.kernel
def bank_conflicts(sink):
    shared = cute.utils.SmemAllocator().allocate_tensor(cute.Int32, 1024)
    at = arch.thread_idx()[0] % 32 * 32
    shared[at] = at
    total = cute.Int32(0)
    for _ in range(2000):
        total += arch.inline_ptx(
            "ld.volatile.shared.b32 {$w0}, [{$r0}];",
            write_only_types=[cute.Int32],
            read_only_args=[shared.iterator + at],
        )
    sink[0] = total


@cute.jit
def saturate(sink):
    blocks = cute.utils.HardwareInfo().get_device_multiprocessor_count()
    bank_conflicts(sink).launch(grid=blocks, block=256)


def bits(results):
    listed = results if isinstance(results, list | tuple) else [results]
    return [each.detach().contiguous().view(-1).view(torch.uint8) for each in listed]


def assert_deterministic(run):
    sink, wrong, side = integers(1, 1), integers(1, 1), torch.cuda.Stream()
    first = [each.clone() for each in bits(run())]
    saturate(sink), torch.cuda.synchronize()
    runs, end = 0, time.monotonic() + SECONDS
    while not runs or time.monotonic() < end:
        with torch.cuda.stream(side):
            for _ in range(10):
                saturate(sink)
        for _ in range(RUNS_IN_A_BATCH):
            pairs = zip(bits(run()), first, strict=True)
            wrong += torch.stack([(again != once).any() for again, once in pairs]).any()
        runs += RUNS_IN_A_BATCH
        torch.cuda.synchronize()
    assert wrong.item() == 0, f"{wrong.item()} of {runs} runs differ from the first"


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def integers(high, *shape):
    return torch.randint(high, shape, dtype=torch.int32, device=DEVICE)


def backward(function, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    result = function(*inputs)
    return partial(torch.autograd.grad, result, inputs, torch.randn_like(result), retain_graph=True)


def gemm(m, n, k, dtype=torch.bfloat16):
    return partial(kernels.gemm, normal(m, k, dtype=dtype), normal(k, n, dtype=dtype))


def gemm_int4(m):
    return partial(kernels.gemm_int4, normal(m, 4096), kernels.pack_int4(normal(4096, 8192)))


def mla_decode(*heads):
    table = torch.randperm(512, device=DEVICE).int().view(16, 32)
    q, cache = normal(16, *heads, 576), normal(512, 64, 576)
    return partial(kernels.mla_decode, q, cache, table, integers(2048, 16))


def paged_attention(page_size, dtype=torch.bfloat16):
    """One request is empty, and the last page of each other one ends with NaNs."""
    table = torch.randperm(6 * 4096 // page_size, device=DEVICE).int().view(6, -1)
    caches, lengths = normal(2, table.numel(), page_size, 2, 128), integers(4096, 6)
    lengths[0], ends = 0, table.gather(1, lengths[:, None].long() // page_size)[:, 0]
    for page, length in zip(ends.tolist(), lengths.tolist(), strict=True):
        caches[:, page, length % page_size :] = torch.nan
    return partial(kernels.paged_attention, normal(6, 1, 8, 128), *caches.to(dtype), table, lengths)


def attention_varlen():
    ends = torch.tensor([0, 0, 700, 701, 1500, 2000], dtype=torch.int32, device=DEVICE)
    return partial(kernels.attention_varlen, cu_seqlens_q=ends, cu_seqlens_k=ends, causal=True)


def attention_with_options():
    documents = torch.arange(1024, device=DEVICE) // 300
    return partial(
        kernels.attention,
        key_starts=integers(500, 2),
        softcap=5.0,
        sinks=normal(8),
        dropout=0.1,
        seed=1,
        mask_mod=lambda b, h, i, j: documents[i] == documents[j],
    )


def selected_blocks():
    function = partial(kernels.native_sparse_attention, block_indices=integers(16, 1, 1, 1024, 4))
    return function, *(normal(1, heads, 1024, 128) for heads in (16, 1, 1))


def qkv():
    return [normal(2, 8, 1024, 64) for _ in range(3)]


def cross_entropy():
    return partial(kernels.cross_entropy, target=integers(32768, 256).long())


def rows():
    return normal(256, 32768)


def weight():
    return normal(32768)


LIBRARY = {
    "gemm": lambda: gemm(2048, 2048, 2048),
    "gemm-16-rows": lambda: gemm(16, 8192, 4096),
    "gemm-float32": lambda: gemm(1024, 1024, 1024, torch.float32),
    "gemm_int4-16-rows": lambda: gemm_int4(16),
    "gemm_int4-128-rows": lambda: gemm_int4(128),
    "grouped_gemm": lambda: partial(
        kernels.grouped_gemm, normal(2048, 1024), normal(8, 1024, 1024), integers(256, 8)
    ),
    "block_sparse_gemm": lambda: partial(
        kernels.block_sparse_gemm, normal(2048, 2048), normal(2048, 1024), integers(2, 16, 16) > 0
    ),
    "attention": lambda: partial(kernels.attention, *qkv(), causal=True),
    "attention-backward": lambda: backward(kernels.attention, *qkv()),
    "block_sparse_attention": lambda: partial(
        kernels.block_sparse_attention, *qkv(), integers(2, 8, 8) > 0
    ),
    "block_sparse_attention-backward": lambda: backward(
        partial(kernels.block_sparse_attention, block_mask=integers(2, 8, 8) > 0), *qkv()
    ),
    "native_sparse_attention": lambda: partial(*selected_blocks()),
    "native_sparse_attention-backward": lambda: backward(*selected_blocks()),
    "attention-options": lambda: partial(attention_with_options(), *qkv()),
    "attention-options-backward": lambda: backward(attention_with_options(), *qkv()),
    "attention-decode": lambda: partial(
        kernels.attention, normal(2, 8, 1, 128), *normal(2, 2, 2, 5000, 128)
    ),
    "attention_varlen": lambda: partial(attention_varlen(), *normal(3, 2048, 8, 128)),
    "attention_varlen-backward": lambda: backward(attention_varlen(), *normal(3, 2048, 8, 128)),
    "paged_attention-pages-of-16": lambda: paged_attention(16),
    "paged_attention-pages-of-128": lambda: paged_attention(128),
    "paged_attention-fp8": lambda: paged_attention(16, torch.float8_e4m3fn),
    "mla_decode-2-queries": lambda: mla_decode(2, 64),
    "mla_decode-16-heads": lambda: mla_decode(16),
    "mla_decode-128-heads": lambda: mla_decode(128),
    "select_blocks": lambda: partial(kernels.select_blocks, normal(4096, 128), 16),
    "softmax": lambda: partial(kernels.softmax, rows()),
    "softmax-backward": lambda: backward(kernels.softmax, rows()),
    "rmsnorm": lambda: partial(kernels.rmsnorm, rows(), weight()),
    "rmsnorm-backward": lambda: backward(kernels.rmsnorm, rows(), weight()),
    "layernorm": lambda: partial(kernels.layernorm, rows(), weight(), weight()),
    "layernorm-backward": lambda: backward(kernels.layernorm, rows(), weight(), weight()),
    "cross_entropy": lambda: partial(cross_entropy(), rows()),
    "cross_entropy-backward": lambda: backward(cross_entropy(), rows()),
    "argmax": lambda: partial(kernels.argmax, rows()),
    "transpose": lambda: partial(kernels.transpose, rows()),
}


@pytest.mark.parametrize("name", LIBRARY)
def test_library(name):
    torch.manual_seed(0)
    assert_deterministic(LIBRARY[name]())


@cute.kernel
def tile_loop(x, y):
    total, last = tile.zeros((32, 32), cute.Int32), tile.zeros((32, 32), cute.Int32)
    for k in tile.pipelined(x.shape[0] // 32, stages=2):
        total = total * 3 + last
        last = tile.load(x, (k * 32, 0), (32, 32)) + 0
    tile.store(y, total + last, (arch.block_idx()[0] * 32, 0))


@cute.jit
def launch_tile_loop(x, y):
    tile_loop(tile.aligned(x), y).launch(grid=BLOCKS, block=128)


@cute.kernel
def thread_loop(atom, coordinates, y):
    """The first warp loads tiles with TMA, and each of four others reads 8 of their rows."""
    warp, lane = arch.warp_idx(), arch.lane_idx()
    layout = cute.Layout((32, 32, 2), (32, 1, 1024))
    stages = cute.utils.SmemAllocator().allocate_tensor(cute.Int32, layout, 128)
    producer, consumer = pipeline.PipelineTmaAsync.create(
        num_stages=2,
        producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread),
        consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, 4),
        tx_count=4096,
    ).make_participants()
    boxes = cute.local_tile(coordinates, (32, 32), (None, 0))
    to, source = cpasync.tma_partition(
        atom, 0, cute.make_layout(1), cute.group_modes(stages, 0, 2), cute.group_modes(boxes, 0, 2)
    )
    if warp == 0:
        for k in range(STEPS):
            stage = producer.acquire_and_advance()
            cute.copy(atom, source[None, k], to[None, stage.index], tma_bar_ptr=stage.barrier)
            stage.commit()
        producer.tail()
    else:
        # What an iteration loads is first used in the next, after its stage has been released.
        totals, last = (cute.make_rmem_tensor(8, cute.Int32) for _ in range(2))
        totals.fill(0), last.fill(0)
        for _ in range(STEPS):
            totals.store(totals.load() * 3 + last.load())
            stage = consumer.wait_and_advance()
            for row in cute.range_constexpr(8):
                last[row] = stages[8 * (warp - 1) + row, lane, stage.index]
            stage.release()
        for row in cute.range_constexpr(8):
            y[arch.block_idx()[0] * 32 + 8 * (warp - 1) + row, lane] = totals[row] + last[row]


@cute.jit
def launch_thread_loop(x, y):
    operation, box = cpasync.CopyBulkTensorTileG2SOp(), cute.Layout((32, 32), (32, 1))
    described = cpasync.make_tiled_tma_atom(operation, x, box, box.shape)
    thread_loop(*described, y).launch(grid=BLOCKS, block=160)


@pytest.mark.parametrize("level", ["tile", "thread"])
def test_pipelined_loop(level):
    x, y = integers(1 << 20, STEPS * 32, 32), integers(1, BLOCKS * 32, 32)
    if level == "tile":
        run = partial(launch_tile_loop, x, y)
    elif DEVICE == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs TMA")
    else:
        run = partial(launch_thread_loop, cute.runtime.from_dlpack(x, assumed_align=16), y)
    assert_deterministic(lambda: (run(), y)[1])
    *earlier, last = x.view(STEPS, 32, 32)
    total = torch.zeros_like(last)
    for each in earlier:
        total = total * 3 + each
    assert torch.equal(y, (total + last).repeat(BLOCKS, 1))


@pytest.mark.parametrize("seed", range(20))
def test_random_tile_program(seed):
    program = tiles.program_for(seed, DEVICE)
    initial = tiles.stored(program, tiles.inputs(program, seed), DEVICE)
    buffers = [each.clone() for each in initial]
    try:
        compiled, arguments = tiles.compiled_for(program, buffers, tiles._target(program, DEVICE))
    except cute.CuteError as error:
        if not any(each in str(error) for each in tiles.DOCUMENTED_REFUSALS):
            raise
        pytest.skip("its tiles do not fit")

    def run():
        for buffer, values in zip(buffers, initial, strict=True):
            buffer.copy_(values)
        compiled(*arguments)
        return buffers

    assert_deterministic(run)
