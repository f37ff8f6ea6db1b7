"""A patched model beside eager PyTorch, `torch.compile` and Liger, through transformers.

    python benchmarks/models.py [--cases prefill train decode] [--peers eager compile liger]
                                [--rounds 3] [--profile] [--json FILE] [--plot FILE]

The model has Llama-3.2-1B's configuration, and random weights in bfloat16 that all the contenders
share. They alternate, as in `gemm.py`. `torch.compile` is applied to each decoder layer, the last
norm and the loss. Decoding is one step in a CUDA graph with a static cache; its peer is the eager
model, and its bandwidth counts the weights and the cache once. Results are checked against eager.
"""

import argparse
import copy
from collections import Counter
from functools import partial
from itertools import pairwise
from statistics import median
from unittest import mock

import measuring
import torch
import transformers
from transformers.models.llama import modeling_llama

import cute.transformers

CONFIG = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
DEVICE, BATCH, LENGTH, DECODE_BATCHES = "cuda", 4, 2048, (1, 32)
CALLS = {"prefill": 3, "train": 2, "decode": 8}
TOLERANCE = 0.08
"""Two runs in bfloat16 differ by a few percent after 16 layers."""


def with_compile(model):
    for module in (*model.model.layers, model.model.norm):
        module.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model


def with_liger(model):
    """Liger also replaces names in transformers, which must hold only while its model runs."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=model)
        rope = modeling_llama.apply_rotary_pos_emb
    model.forward = mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rope)(model.forward)
    return model


def with_ours(model):
    cute.transformers.patch(model)
    return model


CONTENDERS = {"ours": with_ours, "eager": lambda x: x, "compile": with_compile, "liger": with_liger}


def models_for(names):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = transformers.LlamaConfig(**CONFIG)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    shared = {id(each): each for each in model.parameters()}
    return {name: CONTENDERS[name](copy.deepcopy(model, dict(shared))) for name in names}


def tokens_of(*shape):
    generator = torch.Generator(DEVICE).manual_seed(1)
    return torch.randint(CONFIG["vocab_size"], shape, device=DEVICE, generator=generator)


def prefill(model):
    model.eval()
    forward = partial(model, input_ids=tokens_of(BATCH, LENGTH), logits_to_keep=1, use_cache=False)
    return torch.no_grad()(lambda: forward().logits)


def train(model):
    model.train()
    tokens = tokens_of(BATCH, LENGTH)

    def step():
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        gradient = model.model.layers[0].self_attn.v_proj.weight.grad
        model.zero_grad()
        return gradient

    return step


@torch.no_grad()
def decode(model, batch, steps):
    model.eval()
    cache, tokens = transformers.StaticCache(model.config, LENGTH + steps), tokens_of(batch, 1)
    shape = batch, CONFIG["num_key_value_heads"], LENGTH, CONFIG["head_dim"]
    torch.manual_seed(2)
    for layer in cache.layers:
        layer.update(*torch.randn(2, *shape, device=DEVICE, dtype=torch.bfloat16))
    step = torch.no_grad()(lambda: model(input_ids=tokens, past_key_values=cache).logits)
    if DEVICE != "cuda":
        return step
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()

    def replay(keeps_alive=step):
        graph.replay()
        return logits

    return replay


def streamed_bytes(model, batch):
    per_key = 2 * CONFIG["num_hidden_layers"] * CONFIG["num_key_value_heads"] * CONFIG["head_dim"]
    return sum(each.nbytes for each in model.parameters()) + 2 * batch * LENGTH * per_key


def copy_rate():
    source = torch.randn(1 << 28 if DEVICE == "cuda" else 1024, device=DEVICE)
    (seconds,) = measuring.time_round([partial(source.clone().copy_, source)], 9, device=DEVICE)
    return 2 * source.nbytes / seconds


def result_and_memory(step):
    """The first call may compile or tune, so it is the second whose memory counts."""
    result = step().float()
    if DEVICE != "cuda":
        return result, 0
    torch.cuda.reset_peak_memory_stats()
    step()
    return result, torch.cuda.max_memory_allocated() / 2**30


def print_profile(step):
    """A kernel may start before the last has ended, so each is charged from that end to its own."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels = [x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    spans, counts = Counter(), Counter()
    for last, each in pairwise(sorted(kernels, key=lambda x: x.time_range.end)):
        spans[each.name] += each.time_range.end - last.time_range.end
        counts[each.name] += 1
    for name, span in spans.most_common(16):
        print(f"{span:10.0f} µs {counts[name]:5} x {name[:100]}")


def measure(title, steps, calls, options, streamed=None):
    found = {name: result_and_memory(step) for name, step in steps.items()}
    exact = found["eager"][0]
    errors = {name: float((x - exact).norm() / exact.norm()) for name, (x, _) in found.items()}
    times = measuring.time_rounds(list(steps.values()), calls, options.rounds, device=DEVICE)
    rows, rate = [], streamed and copy_rate()
    for name, own in zip(steps, zip(*times, strict=True), strict=True):
        ratios = [theirs / each[0] for theirs, each in zip(own, times, strict=True)]
        seconds, memory = median(own), found[name][1]
        also = f"{streamed / seconds / rate:.2f} of a copy" if streamed else f"{memory:.1f} GiB"
        cells = f"{seconds * 1e3:.2f}", *measuring.ratio_cells(ratios), also, f"{errors[name]:.1e}"
        measuring.print_row(title, name, *cells)
        rows.append({"case": title, "model": name, "seconds": seconds, "ratio": median(ratios)})
    if options.profile:
        print_profile(steps["ours"])
    if not errors["ours"] < TOLERANCE:
        raise SystemExit(f"{title}: the relative error is {errors['ours']}")
    return rows


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--peers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also list our model's kernels")
    measuring.add_files(parser)
    options = parser.parse_args(arguments)
    models, rows = models_for(dict.fromkeys(["ours", "eager", *options.peers])), []
    card = measuring.card_of(DEVICE)
    measuring.print_head(card, "Case", "Model", "ms", "Over ours", "Range", "Also", "From eager")
    for case in options.cases:
        if case != "decode":
            steps = {name: globals()[case](model) for name, model in models.items()}
            rows += measure(case, steps, CALLS[case], options)
        for batch in DECODE_BATCHES if case == "decode" else ():
            count = CALLS[case] * (options.rounds + 2)
            steps = {name: decode(models[name], batch, count) for name in ("ours", "eager")}
            streamed = streamed_bytes(models["eager"], batch)
            rows += measure(f"decode, batch {batch}", steps, CALLS[case], options, streamed)
        del steps
    bars = [(f"{x['case']}, {x['model']}", x["ratio"]) for x in rows if x["model"] != "ours"]
    measuring.write_files(options, card, rows, [measuring.Panel("the peer's time over ours", bars)])


if __name__ == "__main__":
    main()
