"""What tile ops mean, how they meet threads, and what is refused."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import cute
from cute import tile
from cute.cli import main
from cute.tile.backends.nvidia.tma_loads import Descriptor
from tests.helpers import refused
from tests.tile.support import TARGETS, compiled, numbers, run

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def test_the_examples_are_right_for_ampere(checked):
    def example(file, name, *arguments):
        function = runpy.run_path(str(EXAMPLES / file))[name]
        made = cute.compile[cute.GPUArch("sm_80")](function, *arguments)
        made(*arguments)
        assert made.cubin

    a, b, c = numbers(130, 200), numbers(200, 264, seed=1), torch.zeros(130, 264).half()
    example("13_tile_gemm.py", "matmul", a, b, c)
    assert torch.equal(c.float(), a.float() @ b.float())
    q, k, v, out = torch.randn(4, 1, 1, 200, 128).half()
    example("14_tile_attention.py", "attention", q, k, v, out, 128, True)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(out, expected, atol=3e-3, rtol=3e-3)
    example(
        "12_tile_softmax.py", "softmax", x := torch.randn(3, 100), y := torch.zeros(3, 100), 128
    )
    torch.testing.assert_close(y, x.softmax(1))


@pytest.mark.slow
def test_the_attention_examples_with_huge_scores(checked):
    q, k, v = torch.randn(3, 1, 1, 256, 64, generator=torch.Generator().manual_seed(0))
    q, k, v = (q * 1e5).bfloat16(), (k * 1e5).bfloat16(), v.bfloat16()
    attention = runpy.run_path(str(EXAMPLES / "14_tile_attention.py"))["attention"]
    attention(q, k, v, out := torch.empty_like(q), 64)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
    torch.testing.assert_close(out.double(), expected, atol=0.02, rtol=0.02)

    # All the scores are equal, and the two splits have 64 and 16 keys.
    q, cache = torch.zeros(1, 64, 576).bfloat16(), torch.randn(2, 64, 576).bfloat16()
    q[..., -1], cache[..., -1] = 3e6, 7e6
    table, lengths = torch.tensor([[0, 1]]).int(), torch.tensor([80]).int()
    scratch = (torch.empty(1, 2, 64, size) for size in (512, 2))
    decode = runpy.run_path(str(EXAMPLES / "17_mla_decode.py"))["mla_decode"]
    decode(q, cache, table, lengths, *scratch, out := q.new_empty(1, 64, 512), 2)
    expected = cache.flatten(0, 1)[:80, :512].float().mean(0).expand(1, 64, 512)
    torch.testing.assert_close(out.float(), expected, atol=0.01, rtol=0.01)


def test_symbolic_shapes_and_an_allocated_result(device):
    matmul = runpy.run_path(str(EXAMPLES / "13_tile_gemm.py"))["matmul"]
    m, n, k = (cute.sym_int() for _ in range(3))
    fakes = [
        cute.runtime.make_fake_compact_tensor(cute.Float16, shape, stride_order=(1, 0))
        for shape in [(m, k), (k, n), (m, n)]
    ]
    function = cute.compile(matmul, *fakes, out_idx=[2])
    for rows, depth in [(5, 72), (140, 8), (3, 0), (0, 8)]:
        a, b = numbers(rows, depth).to(device), numbers(depth, 24, seed=1).to(device)
        assert torch.equal(function(a, b).float(), a.float() @ b.float())


def adds_two_tiles(x, out):
    acc = tile.full((8, 32), 1.0)
    for k in tile.pipelined(2):
        acc += tile.load(x, (8 * k, 0), (8, 32))
    tile.store(out, acc)


def test_all_of_an_empty_tensor_is_outside_it(device):
    run(adds_two_tiles, torch.zeros(0, 32), out := torch.zeros(8, 32), device=device)
    assert (out == 1).all()


def test_the_executor_faults_as_a_gpu_does_if_tma_is_sent_to_one(checked, monkeypatch):
    monkeypatch.setenv("CUTE_CACHE_MB", "0")
    monkeypatch.setattr(Descriptor, "has_elements", cute.Boolean(True))
    with pytest.raises(cute.MemoryAccessError, match="address is null"):
        run(adds_two_tiles, torch.zeros(0, 32), torch.zeros(8, 32))


def test_nan_propagates_and_argmax_takes_the_first_of_equals(device):
    def kernel(x, top, where):
        rows = tile.load(x, shape=(4, 512), fill=-math.inf)
        tile.store(top, tile.maximum(rows.max(1), 0))
        tile.store(where, rows.argmax(1))

    x, top, where = -torch.ones(4, 500), torch.zeros(4), torch.zeros(4).int()
    x[0, [300, 499]], x[1, [7, 400]], x[1, 3], x[2] = 2, math.nan, math.inf, -math.inf
    run(kernel, x, top, where, device=device)
    np.testing.assert_array_equal(top, [2, math.nan, 0, 0])
    assert where.tolist() == [300, 7, 0, 0]


def test_atomics_act_once_and_return_what_was_there(device):
    def kernel(counts, values, tickets):
        bins = tile.load(values, 0, (64,))
        tile.atomic_add(counts, 1, (bins,), (64,), mask=tile.iota(64) < 50)
        tile.store(tickets, 1, tile.atomic_add(counts, 1, 7))

    counts, values, tickets = torch.zeros(8).int(), torch.arange(64).int() % 7, torch.zeros(4).int()
    run(kernel, counts, values, tickets, device=device, grid=3)
    assert counts.tolist() == [24, *[21] * 6, 3] and tickets.tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("arch", TARGETS)
def test_a_gather_takes_the_shape_of_its_indices(device, arch):
    def kernel(flat, rows, picks, counts, transposed, picked):
        chosen = tile.load(picks, 0, 8)
        tile.atomic_add(counts, 1, chosen)
        offsets = tile.iota(8)[:, None] + tile.iota(16) * 8
        tile.store(transposed, tile.load(flat, offsets))
        for _ in tile.pipelined(2):
            tile.store(picked, tile.load(rows, (chosen.reshape(2, 4, 1), 0), (2, 4, 16)))

    x, picks = numbers(128), torch.tensor([3, 0, 3, 7, 1, 1, 3, 2])
    outputs = torch.zeros(8).int(), torch.zeros(8, 16).half(), torch.zeros(2, 4, 16).half()
    run(kernel, x, x.view(8, 16), picks, *outputs, device=device, arch=arch)
    expected = picks.bincount().int(), x.view(16, 8).T, x.view(8, 16)[picks.view(2, 4)]
    assert all(map(torch.equal, outputs, expected))


def test_shared_tiles_multiply_as_they_are(device):
    def kernel(x, out):
        staged = tile.shared((64, 32), cute.Float16)
        staged.store(tile.load(x, shape=staged.shape))
        tile.store(out, staged @ staged.T)

    run(kernel, x := numbers(64, 32), out := torch.zeros(64, 64), device=device)
    assert torch.equal(out, x.float() @ x.float().T)


def test_a_shared_tile_can_be_made_on_some_paths(device):
    def kernel(x):
        for row in range(x.shape[0]):
            if row == 2:
                break
            staged = tile.shared(8, cute.Float32)
            staged.store(tile.load(x, (row, 0), 8))
            tile.store(x, tile.load(staged, row + 1, 8), (row, 0))

    run(kernel, x := torch.ones(4, 8), device=device)
    assert x.sum(1).tolist() == [7, 6, 8, 8]


def test_ceil_div_takes_a_tile_by_its_elements(device):
    def kernel(out):
        tile.store(out, cute.ceil_div(tile.iota(8) - 3, 3))

    run(kernel, out := torch.zeros(8).int(), device=device)
    assert out.tolist() == [-1, 0, 0, 0, 1, 1, 1, 2]


def test_atomics_keep_their_order(device):
    def kernel(x, seen):
        backwards = 127 - tile.iota(128)
        tile.atomic_add(x, 1, 0, 128)
        tile.atomic_max(x, 5, backwards, 128)
        first = tile.atomic_add(x, 1, 0, 128)
        tile.store(seen, 10 * first + tile.atomic_add(x, 1, backwards, 128))

    run(kernel, torch.zeros(128).int(), seen := torch.zeros(128).int(), device=device)
    assert (seen == 56).all()


def test_barriers_are_placed_between_the_levels(device):
    def kernel(x, out):
        thread = cute.arch.thread_idx()[0]
        theirs = cute.utils.SmemAllocator().allocate_tensor(cute.Float32, 128)
        acc = tile.zeros(128)
        for k in tile.pipelined(3, stages=2):
            tile.store(theirs, tile.load(x, (k, 0), (128,)))
            mine = theirs[127 - thread]
            cute.arch.sync_threads()
            theirs[thread] = mine * thread
            acc += tile.load(theirs)[::-1]
        tile.store(out, acc)

    x, out = numbers(3, 128, dtype=torch.float32), torch.zeros(128)
    run(kernel, x, out, device=device)
    assert torch.equal(out, (x.flip(1) * torch.arange(128)).flip(1).sum(0))


def test_a_barrier_follows_the_wait_for_a_copy_that_threads_started(device):
    def kernel(x, out):
        theirs = cute.utils.SmemAllocator().allocate_tensor(cute.Float32, 128)
        atom = cute.make_copy_atom(
            cute.nvgpu.cpasync.CopyG2SOp(), cute.Float32, num_bits_per_copy=32
        )
        thread = cute.arch.thread_idx()[0]
        cute.copy(atom, *(cute.local_tile(each, (1,), (thread,)) for each in (x, theirs)))
        cute.arch.cp_async_commit_group()
        top = tile.load(x, 0, 128).max()
        cute.arch.cp_async_wait_group(0)
        tile.store(out, tile.load(theirs, 127 - tile.iota(128)) + top)

    run(kernel, x := torch.randn(128), out := torch.zeros(128), device=device)
    assert torch.equal(out, x.flip(0) + x.max())


def test_printing(capfd, checked):
    def kernel(x):
        part = tile.load(x, shape=(2, 3))
        tile.print(part.T, "50% {}")
        tile.print(part.sum())

    run(kernel, torch.arange(8).view(2, 4).int())
    lines = [" ".join(line.split()) for line in capfd.readouterr().out.splitlines()]
    assert lines == ["50% {}: 3x2 tile of Int32", "0 4", "1 5", "2 6", "18"]


def test_the_text_of_the_tile_dialect_is_the_whole_program(tmp_path):
    x = numbers(64, 64)
    matmul = runpy.run_path(str(EXAMPLES / "13_tile_gemm.py"))["matmul"]
    function = cute.compile(matmul, x, x, x)
    assert '"tile.gemm"' in function.tile_mlir and "!tile." not in function.mlir
    (tmp_path / "in").write_text(function.tile_mlir)
    assert main(["opt", str(tmp_path / "in"), "-o", str(tmp_path / "out")]) == 0
    assert (tmp_path / "out").read_text() == function.ptx


def test_aligned_is_checked_at_each_call():
    def kernel(x):
        tile.store(x, tile.load(x, shape=(4, 8)) + 1)

    whole = torch.zeros(8, 16)
    function = compiled(kernel, whole)
    for wrong in (whole[:, 1:9], whole[:, :7], whole.view(-1)[:72].view(8, 9)[:, :8]):
        with pytest.raises(cute.AlignmentError, match="16-byte"):
            function(wrong)
    assert not whole.any()


def test_a_read_only_array_can_be_loaded(checked):
    def kernel(x, out):
        acc = tile.zeros((8, 32))
        for k in tile.pipelined(2):
            acc += tile.load(x, (8 * k, 0), (8, 32))
        tile.store(out, acc)

    x, out = torch.ones(16, 32).numpy(), torch.zeros(8, 32).numpy()
    x.flags.writeable = False
    compiled(kernel, x, out)(x, out)
    assert (out == 2).all()


def too_many_stages(x):
    acc = tile.zeros((128, 128))
    for k in tile.pipelined(4, stages=8):
        wide = tile.load(x, (0, 128 * k), (128, 128))
        acc = tile.gemm(wide, wide, acc)
    tile.store(x, acc.to(cute.Float16))


def too_many_registers(x):
    large = tile.load(x, shape=(512, 256))
    tile.store(x, large + 1)


def divergent(x):
    if cute.arch.thread_idx()[0] < 64:
        tile.store(x, 0, shape=(8, 8))


def own_offset(x):
    rows = tile.load(x, (cute.arch.lane_idx(), 0), (8, 8))
    tile.store(x, rows)


def changing_shape(x):
    acc = tile.zeros(8)
    for _ in range(x.shape[0]):
        acc = acc + tile.zeros((8, 8))
    tile.store(x, acc.to(cute.Float16))


def in_place_gemm(x):
    acc, square = tile.zeros((64, 64)), tile.load(x, shape=(64, 64))
    for _ in tile.pipelined(2):
        tile.gemm(square, square, acc)
    tile.store(x, acc.to(cute.Float16))


@pytest.mark.parametrize(
    ("body", "kind", "phrases", "at"),
    [
        (too_many_stages, cute.ArchitectureError, ["8 stages of", "`wide`", "fewer"], "wide = "),
        (too_many_registers, cute.ArchitectureError, ["512x256", "`large`"], "large = "),
        (divergent, cute.TraceError, ["whether it is reached"], "tile.store"),
        (own_offset, cute.TraceError, ["`rows`", "thread to thread"], "rows = "),
        (in_place_gemm, cute.TraceError, ["acc = tile.gemm"], "tile.gemm(square"),
        (changing_shape, cute.TraceError, ["`acc`", "8x8"], None),
    ],
)
def test_what_does_not_fit_names_the_tile(body, kind, phrases, at):
    with refused(kind, *phrases, at=at):
        compiled(body, numbers(64, 64))


@pytest.mark.parametrize(
    ("mistake", "phrase"),
    [
        (lambda x, t: tile.load(x), "run-time shape"),
        (lambda x, t: tile.load(x, 0, (8, 8)), "2 modes"),
        (lambda x, t: tile.load(x, (0.5, 0), (8, 8)), "not an integer"),
        (lambda x, t: tile.load(x, (slice(8), 0)), "extents in `shape`"),
        (lambda x, t: tile.load(x, (t > 0, 0), (16, 8)), "as `mask`"),
        (lambda x, t: tile.load(x, (0, 0), (16, 8), fill=t), "`fill` must be a scalar"),
        (lambda x, t: tile.store(x, (0, 0), t), "a tile or a scalar"),
        (lambda x, t: t.transpose(-2, -1), "`x.T`"),
        (lambda x, t: t == tile.shared((16, 8), t.dtype), "x.load()"),
        (lambda x, t: tile.shared(8, t.dtype)[0], "x.load()"),
        (lambda x, t: cute.full(8, 1, t.dtype) + t, "from_threads"),
        (lambda x, t: tile.load(t), "cannot load"),
        (lambda x, t: tile.store(x, t), "cannot write the 16x8 tile of Float32"),
        (lambda x, t: t @ t, "cannot multiply"),
        (lambda x, t: t @ t.T.to(cute.Float16), "Float32 by Float16"),
        (lambda x, t: tile.gemm(t, t.T, warps=(3, 1)), "4 warps"),
        (lambda x, t: t + t.T, "(16, 8) and (8, 16)"),
        (lambda x, t: t.sum(2), "no axes"),
        (lambda x, t: t[x.shape[0]], "run-time value"),
        (lambda x, t: t[16], "takes nothing"),
        (lambda x, t: t.reshape(5, -1), "cannot reshape"),
        (lambda x, t: bool(t), "not one number"),
        (lambda x, t: tile.zeros((1 << 20, 4)), "no tile can have"),
        (
            lambda x, t: tile.pin(t, cute.make_layout((128, 1), stride=(2, 0))),
            "does not distribute",
        ),
        (lambda x, t: tile.pipelined(4, stages=0), "stages"),
        (lambda x, t: tile.atomic_max(tile.shared(4, cute.Int8), 1, 0), "no atomic_max"),
    ],
)
def test_mistakes(mistake, phrase):
    def kernel(x):
        mistake(x, tile.zeros((16, 8)))

    with refused(cute.CuteError, phrase, at="lambda x, t"):
        compiled(kernel, numbers(64, 64))


def test_a_block_must_be_whole_warps():
    with refused(cute.LayoutError, "block=128"):
        compiled(too_many_registers, numbers(64, 64), block=48)


@pytest.mark.parametrize("axis", [0, 1])
def test_halves_of_a_word_are_shifted_together_if_they_can_be(device, axis):
    def kernel(x, out):
        counts = tile.iota(32).to(cute.Uint16)
        shifted = tile.load(x, (0, 0), (32, 32)).bitcast(cute.Uint16) >> (
            counts if axis else counts[:, None]
        )
        tile.store(out, shifted.bitcast(cute.Int16))

    x = torch.randint(-(1 << 15), 1 << 15, (32, 32), dtype=torch.int16)
    function = run(kernel, x, out := torch.zeros_like(x), device=device)
    counts = torch.arange(32).unsqueeze(1 - axis)
    assert torch.equal(out, ((x.long() & 0xFFFF) >> counts).short())
    assert ("shr.u16" in function.ptx) == bool(axis)


@pytest.mark.parametrize("block", [96, 128])
def test_quotients_of_an_iota(device, block):
    def kernel(out, by):
        for row, divisor in enumerate((8, 5, -3, by[0])):
            tile.store(out, (tile.iota(1536) // divisor)[::-1], (row, 0))

    out, by = torch.zeros(4, 1536, dtype=torch.int32), torch.full((4,), 7, dtype=torch.int32)
    run(kernel, out, by, device=device, block=block)
    assert out.tolist() == [[x // d for x in range(1536)][::-1] for d in (8, 5, -3, 7)]
