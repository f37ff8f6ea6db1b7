"""Warp roles that the user writes. They must change no result."""

import re

import pytest
import torch

import cute
from cute import tile
from tests.tile.support import compiled, instructions, numbers, run

pytestmark = pytest.mark.usefixtures("checked")
slow = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def chain(stages=1, **options):
    """Both roles read the keys, and the scores pass from one to the other."""

    def kernel(q, k, out):
        queries, acc, top = tile.load(q, shape=(64, 64)), tile.zeros((64, 64)), tile.zeros((64, 1))
        for step in tile.pipelined(k.shape[0] // 64):
            keys = tile.load(k, (step * 64, 0), (64, 64))
            with tile.role("scores", stages=stages, **options):
                scores = tile.gemm(queries, keys.T)
                top = tile.maximum(top, scores.max(1, keepdims=True))
                signs = tile.where(scores > 0, 1.0, -1.0).to(keys.dtype)
            acc = tile.gemm(signs, keys, acc)
        tile.store(out, acc + top)

    return kernel


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("stages", "options"),
    [
        (1, {}),
        pytest.param(2, {"block": 256, "persistent": 1}, marks=slow),
        pytest.param(1, {"aligned": False}, marks=slow),
        pytest.param(1, {"cluster": 2, "grid": 2}, marks=slow),
    ],
)
def test_tiles_pass_between_roles(device, stages, options):
    q, k = numbers(64, 64), numbers(320, 64, seed=1)
    outs = torch.full((options.get("grid", 1), 64, 64), torch.nan)
    body = chain(stages)

    def kernel(q, k, outs):
        cute.jit(body)(q, k, outs[cute.arch.block_idx()[0], None, None])

    function = run(kernel, q, k, outs, device=device, **options)
    scores = q.float() @ k.float().T
    wanted = torch.where(scores > 0, 1.0, -1.0) @ k.float() + scores.amax(1, True).clamp(min=0)
    assert torch.equal(outs, wanted.expand_as(outs))
    assert instructions(function)["setmaxnreg"] == (3 if options.get("aligned", True) else 0)


@slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_100a", "gfx942"])
def test_other_targets_run_the_sequential_program(arch):
    q, k, out = numbers(64, 64), numbers(128, 64, seed=1), torch.zeros(64, 64)
    run(chain(), q, k, out, arch=arch)
    scores = q.float() @ k.float().T
    wanted = torch.where(scores > 0, 1.0, -1.0) @ k.float() + scores.amax(1, True).clamp(min=0)
    assert torch.equal(out, wanted)


@slow
def test_roles_with_no_producer_warp_on_sm_120():
    def kernel(x, out):
        value = tile.load(x, shape=(32, 32))
        with tile.role("doubling"):
            doubled = value * 2
        tile.store(out, doubled)

    run(kernel, torch.ones(32, 32), out := torch.zeros(32, 32), arch="sm_120a")
    assert (out == 2).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_tile_can_go_there_and_back_in_each_iteration(device):
    def kernel(x, out):
        value, other = tile.load(x, shape=(32, 32)), tile.role("doubling", warps=8)
        for _ in range(x.shape[0]):
            with other:
                doubled = value * 2
                if doubled.max() > 20:
                    doubled = doubled % 7
            value = doubled.T + 1
        with other:
            tile.store(out, value)

    x, out = numbers(32, 32, dtype=torch.int32).abs(), torch.zeros(32, 32, dtype=torch.int32)
    run(kernel, x, out, device=device)
    for _ in range(32):
        x = (2 * x % 7 if 2 * x.max() > 20 else 2 * x).T + 1
    assert torch.equal(out, x)


@slow
def test_a_loaded_tile_can_index_a_load_that_goes_back():
    def kernel(rows, x, out):
        other = tile.role("other", stages=2)
        with other:
            index = tile.load(rows, 0, 4)
        gathered = tile.load(x, (index, 0), (4, 4))
        tile.store(out, gathered, (0, 0))
        with other:
            twice = gathered * 2 + index[:, None]
        tile.store(out, twice, (4, 0))

    rows, x = torch.tensor([2, 0, 3, 1], dtype=torch.int32), numbers(4, 4, dtype=torch.int32)
    run(kernel, rows, x, out := torch.zeros(8, 4, dtype=torch.int32), block=256)
    assert torch.equal(out, torch.cat([x[rows], 2 * x[rows] + rows[:, None]]))


def test_a_role_gets_the_registers_that_it_asks_for():
    arrays = numbers(64, 64), numbers(128, 64), torch.zeros(64, 64)
    ptx = compiled(chain(registers=96), *arrays).ptx
    assert "setmaxnreg.dec.sync.aligned.u32 96" in ptx
    assert "setmaxnreg.inc.sync.aligned.u32 256" in ptx


def relay(**options):
    """As MLA: the queries borrow the stages of the keys, and a result those of the signs."""

    def kernel(q, k, counts, out):
        scoring, block = tile.role("scores", stages=2), cute.arch.block_idx()[0]
        for request in tile.pipelined(counts.shape[0]):
            with scoring:
                queries = tile.in_registers(tile.load(q, (block, request, 0, 0), (64, 64)))
                top = tile.zeros((64, 64))
            acc = tile.zeros((64, 64))
            for step in tile.pipelined(counts[request], stages=3, **options):
                keys = tile.load(k, (step * 64, 0), (64, 64))
                extra = tile.load(k, (step * 64, 64), (64, 64), stages=1)
                with scoring:
                    scores = tile.gemm(queries, extra.T, tile.gemm(queries, keys.T))
                    signs = tile.where(scores > 0, 1.0, -1.0).to(keys.dtype)
                    top = tile.maximum(top, scores)
                acc = tile.gemm(signs, keys, acc)
            with scoring:
                passed = top.to(q.element_type)
            tile.store(out, acc + passed, (block, request, 0, 0))

    return kernel


def relay_arrays():
    q, k = numbers(2, 4, 64, 64), numbers(320, 128, seed=1)
    return q, k, torch.tensor([5, 0, 1, 2], dtype=torch.int32), torch.zeros(q.shape)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("overlap", "cluster"), [(True, 2), pytest.param(False, 1, marks=slow)])
def test_tiles_outside_a_loop_borrow_its_stages(device, overlap, cluster):
    q, k, counts, out = arrays = relay_arrays()
    function = run(relay(overlap=overlap), *arrays, device=device, grid=2, cluster=cluster)
    for request, count in enumerate(counts):
        keys, extra = k[: 64 * count].float().split(64, 1)
        scores = q[:, request].float() @ (keys + extra).T
        tops = torch.cat([torch.zeros(2, 64, 64), scores], 2).unflatten(2, (-1, 64)).amax(2)
        assert torch.equal(out[:, request], torch.where(scores > 0, 1.0, -1.0) @ keys + tops)
    tiles = int(re.search(r"shared_bytes = (\d+)", function.mlir)[1]) // (2 * 64 * 64)
    assert tiles == 3 + 1 + 2  # The keys, the other columns and the signs.


def test_overlap_passes_an_operand_on_after_the_next_gemm_has_started():
    def events(**options):
        ptx = compiled(relay(**options), *relay_arrays()).ptx
        return " ".join(re.findall(r"wgmma\.(?:commit|wait)|mbarrier\.arrive", ptx))

    early_commit = "wgmma.commit wgmma.commit mbarrier.arrive wgmma.wait"
    assert early_commit in events(overlap=True) and early_commit not in events()


def scalar_of_another_role(x, out):
    with tile.role("other"):
        total = tile.load(x, shape=(32, 32)).sum()
    tile.store(out, tile.load(x, shape=(32, 32)) + total)


def one_tensor_in_two_roles(x, out):
    with tile.role("other"):
        tile.store(out, tile.load(x, shape=(32, 32)))
    tile.store(x, tile.load(out, shape=(32, 32)) + 1)


def one_shared_tile_in_two_roles(x, out):
    held = tile.shared((32, 32), x.element_type)
    with tile.role("other"):
        held.store(tile.load(x, shape=(32, 32)) + 1)
    tile.store(out, held.load())


def nested(x, out):
    with tile.role("outer"), tile.role("inner"):
        tile.store(out, tile.load(x, shape=(32, 32)))


def described_twice(x, out):
    with tile.role("other", warps=4):
        value = tile.load(x, shape=(32, 32)) + 1
    with tile.role("other", warps=8):
        tile.store(out, value)


def reserved(x, out):
    with tile.role("load"):
        tile.store(out, tile.load(x, shape=(32, 32)))


def part_of_a_warpgroup(x, out):
    with tile.role("other", warps=3):
        tile.store(out, tile.load(x, shape=(32, 32)))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (scalar_of_another_role, "needs this scalar"),
        (one_tensor_in_two_roles, "another role may access"),
        (one_shared_tile_in_two_roles, "all use one `tile.shared`"),
        (nested, "is inside"),
        (described_twice, "described in two ways"),
        (reserved, "uses the role 'load' itself"),
        (part_of_a_warpgroup, "`warps`"),
    ],
)
def test_misuse_is_refused_at_the_users_line(kernel, message):
    with pytest.raises(cute.CuteError, match=message) as caught:
        compiled(kernel, torch.zeros(32, 32), torch.zeros(32, 32)).ptx  # noqa: B018
    assert "test_roles.py" in str(caught.value)


def test_a_call_is_refused_if_one_role_would_write_what_another_reads():
    def kernel(x, out):
        with tile.role("other"):
            value = tile.load(x, shape=(32, 32)) + 1
        tile.store(out, value)

    x = torch.zeros(32, 32)
    with pytest.raises(cute.ArgumentError, match="overlaps"):
        compiled(kernel, x, x.clone())(x, x)
