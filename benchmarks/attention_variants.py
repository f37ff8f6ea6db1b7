"""Decoding, packed sequences and FlexAttention's functions, beside PyTorch's kernels.

    python benchmarks/attention_variants.py [--rounds 5] [--only TEXT ...] [--cpu]

The method and the columns are those of `attention.py`. A ratio is the peer's time over ours,
on random bfloat16 data, and every result is checked against float64. A decoding peer reads a cache
that is not paged. FlexAttention is given a block mask that was built beforehand, whereas our time
includes finding the masked blocks. The last line is the host's time for a call on a growing cache.
"""

import argparse
import math
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, pairwise, product
from statistics import median

import attention
import measuring
import torch
from attention import Case, Peer, by_heads
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from cute import compat, kernels

HEAD_DIM, HEADS, KEY_HEADS, SOFTCAP = 128, 32, 8, 30.0
DECODED = {"cuda": ((1, 8192), (1, 65536), (16, 4096), (128, 2048)), "cpu": ((2, 256),)}
CACHES = {
    "decode": None,
    "decode, pages of 16": (16, torch.bfloat16),
    "decode, pages of 256": (256, torch.bfloat16),
    "decode, fp8 pages of 16": (16, torch.float8_e4m3fn),
}
WAYS = {"forward": (False,), "backward": (True,), "backward with atomics": (True, False)}


def exact_head(q, k, v, modify=None):
    scores = q.double() @ k.double().T / math.sqrt(q.shape[1])
    return (modify(scores) if modify else scores).softmax(1) @ v.double()


def sdpa(q, k, v, backend=None):
    if backend is None:
        return scaled_dot_product_attention(q, k, v, enable_gqa=True)
    with sdpa_kernel(backend):
        return sdpa(q, k, v)


def decode(bench, batch, keys, pages):
    """`pages` is the size and the type of the cache's pages, which lie in a random order."""
    q, (k, v) = (
        bench.random(batch, HEADS, 1, HEAD_DIM),
        bench.random(2, batch, KEY_HEADS, keys, 128),
    )
    ours, (size, dtype) = partial(kernels.attention, q, k, v), pages or (None, k.dtype)
    if pages:
        k, v = (x.to(dtype).to(q.dtype) for x in (k, v))
        order = bench.permutations(batch * keys // size)
        caches = [x.transpose(1, 2).reshape(-1, size, KEY_HEADS, HEAD_DIM)[order] for x in (k, v)]
        table = order.argsort().int().view(batch, -1)
        given = q.transpose(1, 2), *(x.to(dtype) for x in caches), table, table[:, 0] * 0 + keys

        def ours():
            return kernels.paged_attention(*given).transpose(1, 2)

    grouped = q.view(batch, KEY_HEADS, -1, HEAD_DIM).double()
    exact = [
        (x @ y.double().mT / math.sqrt(HEAD_DIM)).softmax(-1) @ z.double()
        for x, y, z in zip(grouped, k, v, strict=True)
    ]
    backends = {"SDPA": None, "flash": SDPBackend.FLASH_ATTENTION}
    peers = [Peer(name, partial(partial, sdpa, q, k, v, each)) for name, each in backends.items()]
    return Case(
        ours, peers, torch.stack(exact).view(q.shape), 2 * k.numel() * dtype.itemsize, "TB/s"
    )


def mixed_lengths(bench, longest):
    """Random lengths from 1 to `longest`, the last of which is cut to fill `bench.tokens`."""
    ends = accumulate(torch.randint(1, longest + 1, (bench.tokens,)).tolist())
    return [0, *(end for end in ends if end < bench.tokens), bench.tokens]


def differentiated(function, inputs, grad_out):
    """What to time: the forward pass or, if there is a `grad_out`, the backward pass alone."""
    if grad_out is None:
        return partial(function, *inputs)
    leaves = [x.detach().requires_grad_() for x in inputs]
    return partial(torch.autograd.grad, function(*leaves), leaves, grad_out, retain_graph=True)


def exact_of(function, inputs, grad_out):
    """`function` takes a batch, a head, and that head's Q, K and V."""

    def of_head(*at):
        own = [x[at].double() for x in inputs]
        upstream = None if grad_out is None else grad_out[at].double()
        found = differentiated(partial(function, *at), own, upstream)()
        return found if grad_out is None else torch.stack(found)

    return by_heads(of_head, inputs[0])


def causally(scores):
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)


def in_documents(ends, _, __, *head):
    parts = ([x[first:end] for x in head] for first, end in pairwise(ends))
    return torch.cat([exact_head(*each, causally) for each in parts])


def causal_work(bench, ends, is_backward):
    pairs = sum((end - first) ** 2 for first, end in pairwise(ends)) / 2
    return (10 if is_backward else 4) * pairs * bench.heads * HEAD_DIM


def packed(bench, longest, is_backward, deterministic=True):
    """Causal. The arrays are (tokens, heads, dim) in memory, and are checked as one long batch."""
    ends = mixed_lengths(bench, longest)
    *inputs, grad_out = bench.random(4, 1, bench.tokens, bench.heads, HEAD_DIM).transpose(2, 3)
    offsets, grad_out = (
        grad_out.new_tensor(ends, dtype=torch.int32),
        grad_out if is_backward else None,
    )

    def prepare(function):
        def on_views(*arrays):
            return function(*(x.squeeze(0).transpose(0, 1) for x in arrays)).transpose(0, 1)[None]

        return differentiated(on_views, inputs, grad_out)

    def ours(*arrays):
        return kernels.attention_varlen(
            *arrays, offsets, offsets, True, deterministic=deterministic
        )

    def flash_2(*arrays):
        from torch.nn.attention.varlen import varlen_attn

        return varlen_attn(*arrays, offsets, offsets, longest, longest, window_size=(-1, 0))

    def flash_4(*arrays):
        """It runs through our own compiler, if its package `flash_attn.cute` is installed."""
        compat.install()
        from flash_attn.cute.interface import flash_attn_varlen_func

        lengths = {"max_seqlen_q": longest, "max_seqlen_k": longest}
        options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": True}
        return flash_attn_varlen_func(*arrays, **lengths, **options)[0]

    peers = {"FlashAttention-4": flash_4} if find_spec("flash_attn") else {}
    peers["PyTorch's varlen_attn"] = flash_2
    return Case(
        prepare(ours),
        [Peer(name, partial(prepare, each)) for name, each in peers.items()],
        exact_of(partial(in_documents, ends), inputs, grad_out),
        causal_work(bench, ends, is_backward),
    )


def flexible(bench, kind, is_backward):
    """All are causal. The documents fill one sequence, and the others have a batch of several."""
    length = bench.tokens if kind == "documents" else bench.tokens // 4
    *inputs, grad_out = bench.operands(length, HEAD_DIM, 4)
    grad_out, positions = (
        grad_out if is_backward else None,
        torch.arange(length, device=bench.device),
    )
    ends = (
        mixed_lengths(bench, length // 4) if kind == "documents" else range(0, 5 * length, length)
    )
    documents = torch.bucketize(positions, positions.new_tensor(ends[1:]), right=True).int()
    slopes = torch.exp2(-8 * (positions[: bench.heads] + 1) / bench.heads)
    score_mod = {
        "ALiBi": lambda score, b, h, i, j: score + slopes[h] * (j - i),
        "soft cap": lambda score, b, h, i, j: SOFTCAP * torch.tanh(score / SOFTCAP),
    }.get(kind)

    def same_document(b, h, i, j):
        return documents[i] == documents[j]

    def is_visible(b, h, i, j):
        return (j <= i) & same_document(b, h, i, j) if kind == "documents" else j <= i

    def theirs():
        import_module("torch._functorch.config").donated_buffer = False  # The graph is retained.
        blocks = create_block_mask(is_visible, None, None, length, length, bench.device)
        compiled = (
            torch.compile(flex_attention, dynamic=False)
            if blocks.kv_indices.is_cuda
            else flex_attention
        )
        return differentiated(
            partial(compiled, score_mod=score_mod, block_mask=blocks), inputs, grad_out
        )

    def modified(b, h, *head):
        return exact_head(
            *head, lambda x: causally(score_mod(x, b, h, positions[:, None], positions))
        )

    options = {"score_mod": score_mod} if score_mod else {"mask_mod": same_document}
    return Case(
        differentiated(partial(kernels.attention, causal=True, **options), inputs, grad_out),
        [Peer("FlexAttention", theirs)],
        exact_of(modified if score_mod else partial(in_documents, ends), inputs, grad_out),
        causal_work(bench, ends, is_backward),
    )


def cases(bench):
    """Each is a title, a shape in words, a function that makes the case, and its arguments."""
    for (title, pages), shape in product(CACHES.items(), DECODED[bench.device]):
        yield title, "{} x {}".format(*shape), decode, (*shape, pages)
    for way, options in WAYS.items():
        for longest in (bench.tokens // 32, bench.tokens // 8, bench.tokens // 2):
            yield f"packed, {way}", f"lengths up to {longest}", packed, (longest, *options)
    for way, kind in product(("forward", "backward"), ("ALiBi", "soft cap", "documents")):
        yield f"functions, {way}", kind, flexible, (kind, *WAYS[way])


def host_microseconds(bench):
    """Of a call whose cache has one key more than the last, and of a `torch.add` for comparison."""
    q, first = bench.random(1, HEADS, 1, HEAD_DIM), bench.cached[0]
    cache, times = bench.random(2, 1, KEY_HEADS, first + 30 * bench.calls, HEAD_DIM), ([], [])
    views = [cache[..., :length, :].unbind() for length in range(first, cache.shape[3])]
    for own, function in zip(
        times, (kernels.attention, lambda q, *_: torch.add(q, q)), strict=True
    ):
        for k, v in views:
            start = time.perf_counter()
            function(q, k, v)
            own.append(time.perf_counter() - start)
    return [median(each) * 1e6 for each in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of 'title: shape' to run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="run tiny cases on the CPU")
    measuring.add_files(parser)
    options = parser.parse_args()
    bench, rows = attention.CPU if options.cpu else attention.GPU, []
    heads = "Case", "Shape", "µs", "Rate", "Peer", "Ratio", "Range", "Also", "Error"
    measuring.print_head(card := measuring.card_of(bench.device), *heads)
    for title, shape, make, arguments in cases(bench):
        if attention.is_chosen(options, title, shape):
            row = attention.measure(bench, make, arguments, options.rounds, clean=True)
            rows.append({"case": title, "shape": shape, **row})
            attention.print_result(rows[-1])
    attention.print_means(rows)
    measuring.write_files(options, card, rows, attention.panels(rows))
    ours, add = host_microseconds(bench)
    print(f"\nA call on a growing cache costs the host {ours:.1f} µs, and torch.add {add:.1f} µs.")


if __name__ == "__main__":
    main()
