import math
from functools import partial

import numpy as np
import pytest
import torch

import cute
from cute import Float32, Int32, arch
from cute.core.numeric import DTYPES, select
from cute.runtime import from_dlpack
from tests.executor.instructions import FLOATS, GROUPS, numbers, width_of
from tests.helpers import compile_kernel, fake, refused
from tests.language.case import launching
from tests.language.descriptor_cases import moving_windows

ptx = arch.inline_ptx


def random_operand(generator, kind, count):
    """Any bits; numbers that are near each other; and those at the edges."""
    width = width_of(kind)
    if kind.endswith("x2"):
        low, high = (random_operand(generator, kind[:-2], count) for _ in range(2))
        return high << np.uint64(width // 2) | low
    bits = generator.integers(2**width, size=count, dtype=np.uint64)
    if kind in FLOATS:
        usual = generator.normal(size=count) * 2.0 ** generator.integers(-4, 9, count)
        edges = generator.choice([0, -0.0, 0.5, 1, -1, 2.5, np.inf, -np.inf, np.nan], count)
        others = [x.astype(FLOATS[kind]).view(f"u{width // 8}") for x in (usual, edges)]
    else:
        edges = generator.choice(np.array([0, 2 ** (width - 1), 2**width - 1], np.uint64), count)
        others = [generator.integers(70, size=count, dtype=np.uint64), edges]
    return np.choose(generator.choice(3, count, p=(0.35, 0.45, 0.2)), [bits, *others])


def agree(got, wanted, case):
    if isinstance(got, tuple):
        return all(agree(x, y, case) for x, y in zip(got, wanted, strict=True))
    if isinstance(got, int):
        return (got - wanted) % 2 ** width_of(case.types[0].removesuffix("x2")) == 0
    if case.error and math.isfinite(wanted):
        return abs(got - wanted) <= case.error * max(abs(wanted), 1)
    return repr(got) == repr(float(wanted))


@pytest.mark.parametrize("group", GROUPS)
def test_instructions_that_only_compute(group, device):
    cases, count = GROUPS[group], 256 if device == "cpu" else 2048
    generator, bits = np.random.default_rng(0), np.zeros((len(cases), 5, count), np.uint64)
    for own, case in zip(bits, cases, strict=True):
        for at, kind in enumerate(case.types[1:], 1):
            own[at] = random_operand(generator, kind, count)

    @cute.kernel
    def compute(x):
        i = arch.block_idx()[0] * 256 + arch.thread_idx()[0]
        for number in cute.range_constexpr(len(cases)):
            result, *types = (DTYPES[f"u{width_of(each)}"] for each in cases[number].types)
            given = [dtype(x[number, at, i]) for at, dtype in enumerate(types, 1)]
            found = ptx(cases[number].text, write_only_types=[result], read_only_args=given)
            x[number, 0, i] = cute.Int64(found)

    x = torch.from_numpy(bits.view(np.int64)).to(device)
    launching(compute, 256, grid=count // 256)(from_dlpack(x))
    wrong = {}
    for own, case in zip(x.cpu().numpy().view(np.uint64), cases, strict=True):
        for got, *given in zip(*map(numbers, own, case.types), strict=True):
            if (wanted := case.meaning(*given)) is not None and not agree(got, wanted, case):
                wrong[case.text] = f"{given} gives {got}, not {wanted}"
    assert not wrong, "\n".join(map(" ".join, wrong.items()))


def run(body, values, device="cpu", threads=32, **launch):
    x = torch.as_tensor(values, dtype=getattr(values, "dtype", torch.int32)).to(device, copy=True)
    launching(cute.kernel(body), threads, **launch)(from_dlpack(x, assumed_align=16))
    return x.tolist()


def thread():
    return arch.thread_idx()[0]


def shared(count, dtype=Int32):
    return cute.utils.SmemAllocator().allocate_tensor(dtype, count, byte_alignment=16)


def integer(text, *operands):
    return ptx(text, write_only_types=[Int32], read_only_args=operands)


def do(text, *operands):
    ptx(text, read_only_args=operands)


def test_scopes_predicates_and_loops(device):
    collatz = """{
        .reg .b32 r<2>; .reg .pred odd, done;  // r0 is the number; r1 counts its steps
        mov.b32 r0, {$r0}; mov.b32 r1, 0;
    again:
        setp.eq.s32 done, r0, 1;
        @done bra end;
        { .reg .b32 r1; and.b32 r1, r0, 0b1; setp.ne.b32 odd, r1, 0U; }
        @odd mad.lo.s32 r0, r0, 3, 1;  /* else; */
        @!odd shr.u32 r0, r0, 1;
        add.s32 r1, r1, 010;
        bra again;
    end: mov.b32 {$w0}, r1;
    }"""

    def body(x):
        x[thread()] = integer(collatz, x[thread()])

    assert run(body, [1, 6, 7, 27], device, threads=4) == [0, 8 * 8, 8 * 16, 8 * 111]


SPELLINGS = {
    ".reg .b32 r5; mov.b32 r5, 7; { .reg .b32 r<2>; mov.b32 {$w0}, r5; }": 7,
    ".reg .b32 r<9>; mov.b32 r5, 7; { .reg .b32 r<5>; mov.b32 {$w0}, r05; }": 7,
    ".reg .b32 r; mov.b32 r, 7; { .reg .b32 r<2>; mov.b32 {$w0}, r; }": 7,
    ".reg .v2 .b32 v<2>; mov.v2.b32 v1, {3, 4}; sub.s32 {$w0}, v1.x, v1.g;": -1,
    ".reg.b32 %t; mov.b32%t,4; add .s32\n{$w0} , %t , +2 ;": 6,
    "mov.b32 {$w0}, 1|2;": 3,
    "mov.b32 {$w0}, WARP_SZ - 1 + 7 / 2 * (010 % 5U);": 40,
    "mov.b32 {$w0}, ~1 << 1 + 1 | 8 >> 1 & 12 ^ 1;": -3,
    "lop3.b32 {$w0}, 0x35, 0xF, 0x40, (0xf0 & 0xcc) | 0xaa;": 0x45,
}


def test_names_spacing_and_constant_expressions(device):
    def body(x):
        for at, text in enumerate(SPELLINGS):
            x[at] = integer(f"{{ {text} }}")

    assert run(body, [0] * len(SPELLINGS), device, threads=1) == list(SPELLINGS.values())


def test_a_long_run_of_spaces_is_read_at_once():
    with refused(cute.TraceError, "no model of `mov.b32 a, b [;`"):
        run(lambda x: do("mov.b32 a, b [;".replace(" ", " " * 10_000)), [0])


def test_a_warps_instructions(device):
    scan = "".join(
        f"shfl.sync.up.b32 r|p, {{$w0}}, {step}, 0, -1; @p add.s32 {{$w0}}, {{$w0}}, r;"
        for step in (1, 2, 4, 8, 16)
    )
    rank = (
        "{ .reg .pred p; .reg .b32 all, below;"
        "setp.gt.s32 p, {$r0}, 2; mov.u32 below, %lanemask_lt;"
        "vote.sync.ballot.b32 all, p, 0xffffffff; and.b32 all, all, below; popc.b32 {$w0}, all; }"
    )

    def body(x):
        own = x[0, thread()]
        x[0, thread()] = integer(
            f"{{ .reg .b32 r; .reg .pred p; mov.b32 {{$w0}}, {{$r0}}; {scan} }}", own
        )
        x[1, thread()] = integer(rank, own)
        x[2, thread()] = integer("redux.sync.min.s32 {$w0}, {$r0}, -1;", own)

    values = [at * 7 % 11 - 3 for at in range(32)]
    ranks = [sum(x > 2 for x in values[:at]) for at in range(32)]
    assert run(body, [values] * 3, device) == [np.cumsum(values).tolist(), ranks, [-3] * 32]


REVERSE = """{
    .reg .v4 .b32 row; .reg .b32 own; .reg .b64 place;
    ld.global.nc.L1::no_allocate.v4.b32 row, [{$r0}];
    mad.lo.s32 own, {$r2}, 16, {$r1};
    st.shared.v4.b32 [own], {row.w, row.z, row.y, row.x};
    bar.sync 0;
    mad.lo.s32 own, {$r2}, -16, {$r1};
    add.s32 own, own, 1008;
    cvt.u64.u32 place, own; cvta.shared.u64 place, place;
    ld.v2.b32 {row.x, row.y}, [place];
    ld.shared.v2.b32 {row.z, row.w}, [own+8];
    st.global.v4.b32 [{$r0}], row;
}"""


def reverse(text, step=4):
    return lambda x: do(text, x.iterator + step * thread(), shared(256).iterator, thread())


def test_loads_and_stores(device):
    assert run(reverse(REVERSE), range(256), device, threads=64) == list(range(256))[::-1]


def test_its_accesses_are_checked(checked):
    with refused(cute.MemoryAccessError, "nothing has written it"):
        run(reverse(REVERSE.replace("bar.sync 0;", "")), range(256), threads=64)
    with refused(cute.MemoryAccessError, "out of bounds", "element offset 252"):
        run(reverse(REVERSE), range(252), threads=64)
    with refused(cute.MemoryAccessError, "misaligned"):
        run(reverse(REVERSE, step=2), range(256), threads=64)


@pytest.mark.parametrize(
    "statement",
    [
        "ld.volatile.v2.b32 {a, a}, [{$r0}+4]",
        "st.relaxed.gpu.v2.b32 [{$r0}+4], {a, a}",
        "red.global.add.noftz.f16x2 [{$r0}+2], a",
    ],
)
def test_a_vector_of_atomics_is_aligned_as_a_whole(statement):
    with refused(cute.MemoryAccessError, "misaligned"):
        run(lambda x: do(f"{{ .reg .b32 a; {statement}; }}", x.iterator), range(4))


def test_narrow_loads_extend_and_atomics_combine(device):
    def body(x):
        do("red.release.gpu.global.add.s32 [{$r0}+4], {$r1};", x.iterator, thread())
        do("{ .reg .b32 old; atom.global.cas.b32 old, [{$r0}+8], 5, 9; }", x.iterator)
        do("red.global.add.noftz.f16x2 [{$r0}+12], {$r1};", x.iterator, Int32(0x3C00_4000))
        if thread() == 0:
            x[4] = integer("ld.global.s8 {$w0}, [{$r0}+1];", x.iterator)
            x[5] = integer("ld.acquire.gpu.u16 {$w0}, [{$r0}+-2];", x.iterator + 1)

    assert run(body, [-300, 1, 5, 0, 0, 0], device) == [-300, 497, 9, 0x5000_5400, -2, 0xFFFF]


WAIT = """{ .reg .pred done;
    wait: mbarrier.try_wait.parity.shared::cta.b64 done, [{$r0}], 0; @!done bra wait; }"""


@cute.jit
def barrier_expecting(size):
    barrier = shared(1, cute.Int64).iterator
    if thread() == 0:
        do("mbarrier.init.shared.b64 [{$r0}], 1; fence.mbarrier_init.release.cluster;", barrier)
        do("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{$r0}], {$r1};", barrier, size)
    do("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")
    return barrier


def test_blocks_of_a_cluster_swap_values(device):
    def body(x):
        smem, barrier = shared(64), barrier_expecting(256)
        rank = integer("mov.u32 {$w0}, %cluster_ctarank;")
        place = Int32(arch.map_dsmem_ptr(smem.iterator + 2 * thread(), 1 - rank).toint())
        signal = integer("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", barrier, 1 - rank)
        do(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 "
            "[{$r0}], {{$r2}, {$r3}}, [{$r1}];",
            *(place, signal, x[rank, thread()], 1000),
        )
        do(WAIT, barrier)
        x[rank, thread()] = smem[2 * thread()] + smem[2 * thread() + 1]
        do("barrier.cluster.arrive; barrier.cluster.wait;")

    x = torch.arange(64, dtype=torch.int32).view(2, 32)
    assert run(body, x, device, grid=2, cluster=2) == (x.flip(0) + 1000).tolist()


def test_asynchronous_copies(device):
    def body(x):
        smem, barrier = shared(256), barrier_expecting(512)
        do(
            "cp.async.cg.shared.global [{$r0}], [{$r1}], 16, {$r2}; cp.async.wait_all;"
            "fence.proxy.async; bar.sync 1, 32;",
            *(smem.iterator + 4 * thread(), x.iterator + 4 * thread(), 16 * (thread() % 2)),
        )
        if thread() == 0:
            load = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
            do(load + " [{$r0}+512], [{$r1}], 512, [{$r2}];", smem.iterator, x.iterator, barrier)
            do(WAIT, barrier)
            do(
                "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [{$r0}], [{$r1}], 1024;"
                "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
                *(x.iterator, smem.iterator),
            )

    added = [at * (at // 4 % 2) for at in range(128)] + list(range(128))
    assert run(body, range(256), device) == [at + x for at, x in enumerate(added)]


@pytest.mark.parametrize(("ignores", "kept"), [("odd", 0), ("!odd", 1)])
def test_a_predicate_makes_a_copy_write_zeros(ignores, kept, device):
    def body(x):
        smem = shared(32)
        do(
            "{ .reg .pred odd; setp.ne.s32 odd, {$r2}, 0;"
            f"cp.async.ca.shared.global [{{$r0}}], [{{$r1}}], 4, {ignores}; cp.async.wait_all; }}",
            *(smem.iterator + thread(), x.iterator + thread(), thread() % 2),
        )
        x[thread()] = smem[thread()]

    assert run(body, [7] * 32, device) == [7 * (at % 2 == kept) for at in range(32)]


def test_tensor_cores(device):
    def body(x):
        s = cute.make_tensor(
            shared(256, cute.Float16).iterator, cute.make_layout((16, 16), (16, 1))
        )
        for at in range(thread(), 256, 32):
            s[at] = cute.Float16(x[at])
        arch.sync_warp()
        sums = ptx(
            """{ .reg .b32 a<4>, b<2>;
            ldmatrix.sync.aligned.m8n8.x4.shared.b16 {a0, a1, a2, a3}, [{$r0}];
            ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {b0, b1}, [{$r0}];
            mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {{$w0}, {$w1}, {$w2}, {$w3}},
                {a0, a1, a2, a3}, {b0, b1}, {0f00000000, 0f00000000, 0f00000000, 0f00000000}; }""",
            write_only_types=[Float32] * 4,
            read_only_args=[s.iterator + (thread() % 16 * 16 + thread() // 16 * 8)],
        )
        for at in cute.range_constexpr(4):
            x[thread() // 4 + at // 2 * 8, thread() % 4 * 2 + at % 2] = sums[at]

    x = torch.randint(-4, 5, (16, 16), generator=torch.Generator().manual_seed(0)).float()
    assert run(body, x, device) == torch.cat([x @ x[:, :8], x[:, 8:]], 1).tolist()


def test_an_integer_mma_saturates(device):
    def body(x):
        x[thread()] = integer(
            "{ .reg .b32 d<4>; mma.sync.aligned.m16n8k16.row.col.satfinite.s32.s8.s8.s32"
            "{{$w0}, d1, d2, d3}, {{$r0}, {$r0}}, {{$r1}}, {{$r2}, {$r2}, {$r2}, {$r2}}; }",
            *(select(thread() < 16, Int32(0x01010101), -1), 0x02020202, x[thread()]),
        )

    top = 2**31 - 1
    starts = [top - 5, 7] * 8 + [5 - top, 7] * 8
    assert run(body, starts, device) == [top, 39] * 8 + [-top - 1, -25] * 8


def test_movmatrix_transposes(device):
    def body(x):
        x[thread()] = integer("movmatrix.sync.aligned.m8n8.trans.b16 {$w0}, {$r0};", x[thread()])

    matrix = torch.arange(64, dtype=torch.int16).view(8, 8)
    given, wanted = (x.flatten().view(torch.int32) for x in (matrix, matrix.T))
    assert run(body, given, device) == wanted.tolist()


def test_an_election_names_its_lane(device):
    def body(x):
        x[thread()] = integer(
            "{ .reg .pred p; elect.sync {$w0}|p, {$r0}; @p add.s32 {$w0}, {$w0}, 100; }",
            x[thread()],
        )

    found = run(body, [-1] * 32, device)
    assert found == [min(found) + 100 * (lane == min(found)) for lane in range(32)]


def test_an_arrival_counts_for_several(device):
    def body(x):
        barrier = shared(1, cute.Int64).iterator
        do("mbarrier.init.shared.b64 [{$r0}], 5;", barrier)
        for at in range(2):
            x[at] = integer(
                "{ .reg .pred p; mbarrier.arrive.shared.b64 _, [{$r0}], {$r1};"
                "mbarrier.test_wait.parity.shared.b64 p, [{$r0}], 0; selp.b32 {$w0}, 1, 0, p; }",
                *(barrier, x[at]),
            )
        do("mbarrier.inval.shared.b64 [{$r0}];", barrier)

    assert run(body, [3, 2], device, threads=1) == [0, 1]


def test_an_invalidated_mbarrier_cannot_be_used():
    text = "mbarrier.inval.shared.b64 [{$r0}]; mbarrier.arrive.shared.b64 _, [{$r0}];"
    with refused(cute.BarrierError, "written over"):
        run(lambda x: do(text, barrier_expecting(16)), [0], threads=1)


MAP_FENCES = {
    "fence_tma_desc_release": "fence.proxy.tensormap::generic.release.gpu;",
    "fence_tma_desc_acquire": "fence.proxy.tensormap::generic.acquire.gpu [{$r0}], 128;",
    "cp_fence_tma_desc_release": "bar.warp.sync -1; tensormap.cp_fenceproxy.global.shared::cta"
    ".tensormap::generic.release.gpu.sync.aligned [{$r0}], [{$r1}], 128;",
}


@pytest.mark.parametrize("mode", cute.utils.TensorMapUpdateMode)
def test_the_fences_of_descriptors(mode, checked, monkeypatch):
    for name, text in MAP_FENCES.items():
        monkeypatch.setattr(cute.nvgpu.cpasync, name, partial(do, text))
    case = moving_windows(mode)
    assert torch.equal(case.run("cpu"), case.expected)


def test_a_wait_that_cannot_end_is_a_deadlock():
    with refused(cute.DeadlockError):
        run(lambda x: do(WAIT, barrier_expecting(16)), [0])


def test_trap():
    with refused(cute.RunTimeCheckError, "trap"):
        run(lambda x: do("{ .reg .pred p; setp.eq.s32 p, {$r0}, 3; @p trap; }", x[0]), [3])


@pytest.mark.parametrize(
    "statement",
    [
        "mov.u32 {$w0}, %clock",
        "add.cc.u32 {$w0}, {$r0}, 1",
        "prmt.b32.f4e {$w0}, {$r0}, 0, 1",
        "and.b32 {$w0}, {$r0}, ~0 >> 60",
        "add.s32 {$w0}, {$r0}, !0",
        "cvt.rzi.s32.f64 {$w0}, 0f3F800000",
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {{$w0}, {$r0}}, {{$r0}}, {{$r0}}, {0, 0}",
        "match.any.sync.b32 {$w0}, {$r0}, -1",
    ],
)
def test_what_has_no_model_compiles_but_is_refused_on_the_cpu(statement):
    def body(x):
        x[0] = ptx(
            f"mov.b32 {{$w0}}, 0; {statement};", write_only_types=[Int32], read_only_args=[1]
        )

    compiled = compile_kernel(body, fake((1,), Int32))
    assert compiled.cubin
    with refused(cute.TraceError, f"no model of `{statement.split()[0]} ", at="ptx("):
        compiled(torch.zeros(1, dtype=torch.int32))
