"""Dense, latent and sparse attention beside PyTorch's kernels, on random bfloat16 data.

    python benchmarks/attention.py [--rounds 5] [--only TEXT ...] [--clean] [--cpu]
                                   [--json FILE] [--plot FILE]

The method is that of `gemm.py`. The ratio is the peer's time over ours; for `mla_decode`, which has
no peer in PyTorch, it is our rate over a device copy's or cuBLAS's. A rate counts only the scores
that are seen, and a backward pass as 2.5 forward ones. Every head of each result is checked against
float64, and so are the peers'. A case or a peer that fails is reported, and the others go on.
Autograd runs in the calling thread, as waking its own can take longer than a short backward pass.
FlashAttention-4 is a further peer if `flash_attn.cute` can be imported; our compiler builds it.
With `--cpu` the sizes are tiny, and PyTorch's math backend stands in for cuDNN.
"""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from statistics import median
from typing import NamedTuple

import measuring
import torch
from measuring import Panel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from cute import compat, kernels

TOLERANCE = 1e-2
PAGE, KEY_DIM, VALUE_DIM = 64, 576, 512
MASKED_BLOCK, SELECTED_BLOCK, SELECTING_HEADS = 128, 64, 16


class Bench(NamedTuple):
    """Where the cases run, and how large. A dense batch has `tokens` in all."""

    device: str
    calls: int
    tokens: int
    heads: int
    lengths: tuple[int, ...]
    vision: tuple[int, int, int]
    requests: tuple[int, ...]
    cached: tuple[int, ...]
    copied_bytes: int
    gemm_size: int
    key_heads: int
    selected: tuple[int, ...]
    keys: tuple[int, ...]

    def random(self, *shape):
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)

    def permutations(self, *shape):
        return torch.rand(shape, device=self.device).argsort(-1)

    def operands(self, length, head_dim, count=3):
        return [
            self.random(self.tokens // length, self.heads, length, head_dim) for _ in range(count)
        ]


GPU = Bench(
    device="cuda",
    calls=10,
    tokens=16384,
    heads=16,
    lengths=(512, 2048, 8192),
    vision=(64, 12, 197),
    requests=(128, 4, 1),
    cached=(4096, 8192),
    copied_bytes=512 << 20,
    gemm_size=8192,
    key_heads=4,
    selected=(4, 8, 16, 32),
    keys=(4096, 16384, 65536),
)
CPU = Bench(
    device="cpu",
    calls=1,
    tokens=512,
    heads=2,
    lengths=(256, 512),
    vision=(2, 2, 197),
    requests=(3,),
    cached=(100,),
    copied_bytes=1 << 20,
    gemm_size=64,
    key_heads=2,
    selected=(1, 2),
    keys=(256, 512),
)


class Peer(NamedTuple):
    """`prepare` returns the function to time. A roofline reference has `work` of its own."""

    name: str
    prepare: Callable
    work: float | None = None
    is_checked: bool = True


class Case(NamedTuple):
    """`exact` is what `ours` should return. The first peer gives the ratio."""

    ours: Callable
    peers: list[Peer]
    exact: torch.Tensor
    work: float
    unit: str = "TFLOP/s"


def exact_head(q, k, v, visible=None):
    scores = q.double() @ k.double().T / math.sqrt(q.shape[1])
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    return scores.softmax(1) @ v.double()


def by_heads(function, q):
    """``function(batch, head)`` for each head of `q` in turn, as all the scores would not fit."""
    results = [function(*at) for at in product(*map(range, q.shape[:2]))]
    return torch.stack(results).unflatten(0, q.shape[:2])


def error_of(result, exact):
    """The greatest relative error of any head, or request. A NaN wins."""
    result = torch.stack(result, 2) if isinstance(result, tuple) else result
    norm = partial(torch.linalg.vector_norm, dim=(-2, -1))
    return float((norm(result - exact) / norm(exact)).max())


def pytorch(backend, q, k, v, causal=False):
    if backend == SDPBackend.CUDNN_ATTENTION and q.is_cpu:
        backend = SDPBackend.MATH
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def flash_attention_4(q, k, v, causal=False):
    """Its package must be installed. It runs through the `cutlass` alias."""
    compat.install()
    function = import_module("flash_attn.cute.interface").flash_attn_func
    return function(*(x.transpose(1, 2) for x in (q, k, v)), causal=causal)[0].transpose(1, 2)


BACKENDS = {"cuDNN": partial(pytorch, SDPBackend.CUDNN_ATTENTION)}
if find_spec("flash_attn"):
    BACKENDS["FlashAttention-4"] = flash_attention_4


def triangle(q, causal):
    return q.new_ones(q.shape[2], q.shape[2], dtype=torch.bool).tril() if causal else None


def forward(bench, head_dim, length, causal, shape=None):
    q, k, v = bench.random(3, *shape, head_dim) if shape else bench.operands(length, head_dim)
    visible = triangle(q, causal)

    def prepare(function):
        return partial(function, q, k, v, causal)

    return Case(
        prepare(kernels.attention),
        [Peer(name, partial(prepare, function)) for name, function in BACKENDS.items()],
        by_heads(lambda *at: exact_head(q[at], k[at], v[at], visible), q),
        4 * q.numel() * length / (1 + causal),
    )


def backward(bench, head_dim, length, causal, deterministic=True):
    *inputs, grad_out = bench.operands(length, head_dim, 4)
    visible = triangle(grad_out, causal)

    def prepare(function):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = function(*leaves, causal)
        return partial(torch.autograd.grad, out, leaves, grad_out, retain_graph=True)

    def gradients(*at):
        leaves = [x[at].double().requires_grad_() for x in inputs]
        out = exact_head(*leaves, visible)
        return torch.stack(torch.autograd.grad(out, leaves, grad_out[at].double()))

    return Case(
        prepare(partial(kernels.attention, deterministic=deterministic)),
        [Peer(name, partial(prepare, function)) for name, function in BACKENDS.items()],
        by_heads(gradients, grad_out),
        10 * grad_out.numel() * length / (1 + causal),
    )


def device_copy(bench):
    def prepare():
        x = bench.random(bench.copied_bytes // 2)
        return partial(torch.empty_like(x).copy_, x)

    return Peer("copy", prepare, 2 * bench.copied_bytes, is_checked=False)


def cublas(bench):
    def prepare():
        a, b, c = bench.random(3, bench.gemm_size, bench.gemm_size)
        return partial(torch.mm, a, b, out=c)

    return Peer("cuBLAS", prepare, 2 * bench.gemm_size**3, is_checked=False)


def mla(bench, heads, batch, mean):
    """Lengths differ by up to three times. What lies past them is NaN."""
    spread = torch.rand(batch) + 0.5
    lengths = (spread / spread.mean() * mean).round().int()
    counts = [-(-length // PAGE) for length in lengths.tolist()]
    q, cache = bench.random(batch, heads, KEY_DIM), bench.random(sum(counts), PAGE, KEY_DIM)
    table, exact = q.new_full((batch, max(counts)), -1, dtype=torch.int32), []
    owned = bench.permutations(len(cache)).split(counts)
    for request, (pages, length) in enumerate(zip(owned, lengths.tolist(), strict=True)):
        table[request, : len(pages)] = pages
        cache[int(pages[-1]), (length - 1) % PAGE + 1 :] = math.nan
        keys = cache[pages].flatten(0, 1)[:length]
        exact.append(exact_head(q[request], keys, keys[:, :VALUE_DIM]))

    ours = partial(kernels.mla_decode, q, cache, table, lengths.to(bench.device))
    total, exact = int(lengths.sum()), torch.stack(exact)
    if heads > 64:
        return Case(ours, [cublas(bench)], exact, 2 * heads * total * (KEY_DIM + VALUE_DIM))
    moved = q.element_size() * (total * KEY_DIM + q.numel() + exact.numel())
    return Case(ours, [device_copy(bench)], exact, moved, "TB/s")


def flex(q, k, v, mask):
    """All the kept blocks are listed as full ones, in which it evaluates no mask."""
    counts = mask.sum(-1, dtype=torch.int32)
    columns = mask.int().argsort(dim=-1, descending=True, stable=True).int()
    no_blocks = torch.zeros_like(counts), torch.zeros_like(columns)
    blocks = BlockMask.from_kv_blocks(*no_blocks, counts, columns, BLOCK_SIZE=MASKED_BLOCK)
    return partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=blocks)


def block_sparse(bench, length):
    """Each row of blocks keeps a quarter, of its own choice."""
    (q, k, v), count = bench.operands(length, 128), length // MASKED_BLOCK
    mask = bench.permutations(*q.shape[:2], count, count) < count // 4

    def exact(*at):
        visible = mask[at].repeat_interleave(MASKED_BLOCK, 0).repeat_interleave(MASKED_BLOCK, 1)
        return exact_head(q[at], k[at], v[at], visible)

    return Case(
        partial(kernels.block_sparse_attention, q, k, v, mask, block=MASKED_BLOCK),
        [Peer("FlexAttention", partial(flex, q, k, v, mask))],
        by_heads(exact, q),
        q.numel() * length,
    )


def native_sparse(bench, queries, keys, blocks):
    """It is not causal, so that each query has all its blocks, which it draws at random."""
    q = bench.random(1, bench.key_heads * SELECTING_HEADS, queries, 128)
    k, v = bench.random(2, 1, bench.key_heads, keys, 128)
    order = bench.permutations(1, bench.key_heads, queries, keys // SELECTED_BLOCK)
    indices, mask = order[..., :blocks].sort().values.int(), order.argsort(-1) < blocks

    def exact(batch, head):
        at = batch, head // SELECTING_HEADS
        visible = mask[at].repeat_interleave(SELECTED_BLOCK, 1)
        return exact_head(q[batch, head], k[at], v[at], visible)

    dense = partial(BACKENDS["cuDNN"], q.view(1, bench.key_heads, -1, 128), k, v)
    return Case(
        partial(kernels.native_sparse_attention, q, k, v, indices, False, block=SELECTED_BLOCK),
        [Peer("cuDNN on all keys", lambda: dense, is_checked=False)],
        by_heads(exact, q),
        4 * q.numel() * blocks * SELECTED_BLOCK,
    )


def dense_shapes(bench):
    for length, causal in product(bench.lengths, (False, True)):
        yield f"{bench.tokens // length} x {length}" + ", causal" * causal, (length, causal)


def dense_cases(bench, head_dim):
    for make, (shape, arguments) in product((forward, backward), dense_shapes(bench)):
        yield f"{make.__name__}, dim {head_dim}", shape, make, (head_dim, *arguments)
    for shape, arguments in dense_shapes(bench) if head_dim <= 128 else ():
        yield (
            f"backward with atomics, dim {head_dim}",
            shape,
            backward,
            (head_dim, *arguments, False),
        )
    if head_dim == 64:
        shape = "{} x {} heads x {}".format(*bench.vision)
        yield "forward, dim 64", shape, forward, (64, bench.vision[2], False, bench.vision)


def cases(bench):
    """Each is a title, a shape in words, a function that makes the case, and its arguments."""
    yield from dense_cases(bench, 128)
    for batch, heads, mean in product(bench.requests, (16, 128), bench.cached):
        yield f"MLA, {heads} heads", f"{batch} x about {mean}", mla, (heads, batch, mean)
    length, usual = bench.lengths[-1], bench.selected[-2]
    yield "block-sparse", f"{bench.tokens // length} x {length}, a quarter", block_sparse, (length,)
    sweeps = {
        "NSA, by blocks": [(length, length, blocks) for blocks in bench.selected],
        "NSA, by keys": [(length // 8, keys, usual) for keys in bench.keys],
    }
    for title, shapes in sweeps.items():
        for shape in shapes:
            yield title, "{} queries, {} keys, {} blocks".format(*shape), native_sparse, shape
    for head_dim in (64, 256):
        yield from dense_cases(bench, head_dim)


def checked(function, exact):
    if not (error := error_of(function(), exact)) < TOLERANCE:
        raise ArithmeticError(f"the relative error is {error:.1e}")
    return error


def working_peers(case):
    """Their functions by name. A backend may lack a head dimension, or fail to compile."""
    functions = {}
    for peer in case.peers:
        try:
            function = peer.prepare()
            function()
            if peer.is_checked:
                checked(function, case.exact)
            functions[peer.name] = function
        except Exception as error:
            print(f"{peer.name} is left out: {measuring.summary_of(error)}", file=sys.stderr)
    return functions


def compare(bench, case, rounds, clean=False):
    error, functions = checked(case.ours, case.exact), working_peers(case)
    contenders = [case.ours, *functions.values()]
    times = measuring.time_rounds(contenders, bench.calls, rounds, clean, bench.device)
    ours, *theirs = zip(*times, strict=True)
    theirs = dict(zip(functions, theirs, strict=True))

    def figures(work, seconds):
        return {"microseconds": median(seconds) * 1e6, "rate": work / median(seconds) / 1e12}

    def beside(peer):
        if not (seconds := theirs.get(peer.name)):
            return {"name": peer.name}
        work = peer.work or case.work
        ratios = [case.work / own * other / work for own, other in zip(ours, seconds, strict=True)]
        found = {"name": peer.name, **figures(work, seconds), "ratio": median(ratios)}
        return found | {"ratios": ratios, "is_roofline": peer.work is not None}

    peers = list(map(beside, case.peers))
    return {**figures(case.work, ours), "unit": case.unit, "peers": peers, "error": error}


def measure(bench, make, arguments, rounds, clean):
    torch.manual_seed(0)
    with torch.autograd.set_multithreading_enabled(False):
        return compare(bench, make(bench, *arguments), rounds, clean)


def print_result(row):
    def described(peer):
        if "ratio" not in peer:
            return f"{peer['name']} failed"
        if peer["is_roofline"]:
            return f"{peer['name']}, {peer['rate']:.3g} {row['unit']}"
        return f"{peer['name']}, {peer['microseconds']:.1f} µs"

    if "failure" in row:
        measuring.print_row(row["case"], row["shape"], *[""] * 6, row["failure"])
        return
    first, *others = row["peers"]
    measuring.print_row(
        row["case"],
        row["shape"],
        f"{row['microseconds']:.1f}",
        f"{row['rate']:.3g} {row['unit']}",
        described(first),
        *(measuring.ratio_cells(first["ratios"]) if "ratio" in first else ("", "")),
        "; ".join(described(x) + (f": {x['ratio']:.2f}" if "ratio" in x else "") for x in others),
        f"{row['error']:.1e}",
    )


def ratios_of(rows):
    """Each row that has a ratio, with the peer that gives it."""
    return [(row, row["peers"][0]) for row in rows if "ratio" in row.get("peers", [{}])[0]]


def print_means(rows):
    """For each title and each peer."""
    pairs = ((row, peer) for row in rows for peer in row.get("peers", ()) if "ratio" in peer)
    measuring.print_means([(f"{row['case']}, beside {x['name']}", x["ratio"]) for row, x in pairs])


def is_chosen(options, title, shape):
    return any(text in f"{title}: {shape}" for text in options.only)


def panels(rows):
    bars = {}
    for row, peer in ratios_of(rows):
        title = f"our rate over that of {peer['name']}"
        title = title if peer["is_roofline"] else f"the time of {peer['name']} over ours"
        bars.setdefault(title, []).append((f"{row['case']}: {row['shape']}", peer["ratio"]))
    yield from (Panel(*each) for each in bars.items())
    for title in dict.fromkeys(row["case"] for row in rows if row["case"].startswith("NSA")):
        own = [row for row in rows if row["case"] == title and "failure" not in row]
        times = [(row["shape"], row["microseconds"]) for row in own]
        yield Panel(f"{title}, in microseconds", times, of_ratios=False)


def add_options(parser, rounds, patience):
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--cpu", action="store_true", help="run tiny cases on the CPU")
    parser.add_argument("--patience", type=float, default=patience, help="seconds for each row")
    measuring.add_files(parser)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of 'title: shape' to run")
    parser.add_argument("--clean", action="store_true", help="leave L2 nothing to write back")
    add_options(parser, rounds=5, patience=90)
    options = parser.parse_args()
    bench = CPU if options.cpu else GPU
    chosen = [case for case in cases(bench) if is_chosen(options, *case[:2])]
    if not chosen:
        parser.error("the titles are " + "; ".join(dict.fromkeys(x[0] for x in cases(bench))))
    card, rows, hung = measuring.card_of(bench.device), [], set()
    heads = "Case", "Shape", "µs", "Rate", "Peer", "Ratio", "Range", "Also", "Error"
    measuring.print_head(card, *heads)
    with measuring.Worker(bench.device, options.patience) as worker:
        for title, shape, make, arguments in chosen:
            try:
                if title in hung:
                    raise measuring.Failure("not run, as one like it hung")
                found = worker(measure, bench, make, arguments, options.rounds, options.clean)
            except measuring.Failure as failure:
                found = {"failure": str(failure)}
                if isinstance(failure, measuring.Hang):
                    hung.add(title)
            rows.append({"case": title, "shape": shape, **found})
            print_result(rows[-1])
            measuring.write_files(options, card, rows, panels(rows))
    # The other cases sweep a size, so their means would say nothing.
    print_means(row for row in rows if row["case"].startswith(("forward", "backward")))
    if failures := sum("failure" in row for row in rows):
        raise SystemExit(f"{failures} of {len(rows)} cases failed")


if __name__ == "__main__":
    main()
