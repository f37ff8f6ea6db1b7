"""Patched models beside stock ones. The reference is the stock model in float32."""

import copy
import inspect
import os
import pickle
from itertools import product
from statistics import median
from unittest import mock

import pytest
import torch

import cute
from tests.helpers import refused

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
BF16 = torch.bfloat16

TINY = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
"""Every token takes both experts, so that rounding cannot change its route."""
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.2, "query_pre_attn_scalar": 16},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 16},
    "mixtral": EXPERTS | {"num_local_experts": 2},
    "qwen2_moe": EXPERTS
    | {"num_experts": 2, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 96},
    "qwen3_moe": EXPERTS | {"num_experts": 2, "moe_intermediate_size": 96},
    "gpt_oss": MIXED | EXPERTS | {"num_local_experts": 2},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def pair(family="llama", **options):
    """The patched model in bfloat16, and the stock one with the same weights in float32."""
    config = transformers.AutoConfig.for_model(family, **TINY | FAMILIES[family] | options)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    exact = transformers.AutoModelForCausalLM.from_config(config, **eager)
    for each in exact.parameters():
        each.data = (each + torch.randn_like(each) * (0.3 if each.ndim == 1 else 0.06)).to(BF16)
    ours = copy.deepcopy(exact)
    report = cute.transformers.patch(ours)
    assert any(name.endswith("Attention") for name in report.patched)
    return ours, exact.float()


def batch_of(padding="left", rows=2):
    tokens, mask = torch.randint(1, 96, (rows, 12)), torch.ones(rows, 12, dtype=torch.long)
    mask[0, {"left": slice(3), "right": slice(9, None), "gap": slice(4, 6)}[padding]] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def error(found, exact):
    found, exact = (torch.cat([x.flatten().float() for x in each]) for each in (found, exact))
    return float((found - exact).norm() / exact.norm())


def gradients(model, batch):
    labels = batch["input_ids"]
    if "attention_mask" in batch:  # What a padding token predicts is not defined.
        is_real = batch["attention_mask"].bool()
        labels = labels.masked_fill(~(is_real & is_real.roll(1, 1)), -100)
    loss = model.train()(**batch, labels=labels, use_cache=False).loss
    return [
        loss.detach(),
        *torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad]),
    ]


def assert_trains_alike(ours, exact, batch):
    found, wanted = gradients(ours, batch), gradients(exact, batch)
    assert error(found[:1], wanted[:1]) < 0.005
    assert error(found[1:], wanted[1:]) < 0.04
    assert max(error([x], [y]) for x, y in zip(found, wanted, strict=True)) < 0.2


def assert_generates_alike(ours, exact, batch, **options):
    """Each step's logits are those that the stock model gives for the same tokens."""
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    found = ours.eval().generate(
        **batch, **options, output_logits=True, return_dict_in_generate=True, disable_compile=True
    )
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 3), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    wanted = exact.eval()(found.sequences, mask, positions).logits[:, -4:-1].detach()
    assert error(found.logits, wanted.unbind(1)) < 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_families(device, family):
    ours, exact = pair(family)
    assert_trains_alike(ours, exact, batch_of())
    ours.config.output_router_logits = False
    for cache, rows in product(("dynamic", "static"), (1, 2)):
        assert_generates_alike(ours, exact, batch_of(rows=rows), cache_implementation=cache)


def test_a_larger_batch_with_a_static_cache(device):
    assert_generates_alike(*pair(), batch_of(rows=5), cache_implementation="static")


@pytest.mark.parametrize("padding", ["right", "gap"])
def test_other_masks(device, padding):
    ours, exact = pair()
    assert_trains_alike(ours, exact, batch_of(padding))
    batch = batch_of(padding)
    assert error([ours(**batch).logits.detach()], [exact(**batch).logits.detach()]) < 0.03


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_packed_sequences(device, family):
    positions = torch.cat([torch.arange(n) for n in (7, 1, 4, 12)]).view(2, 12)
    batch = {"input_ids": batch_of()["input_ids"], "position_ids": positions}
    assert_trains_alike(*pair(family), batch)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_a_call_with_only_tokens_is_not_searched_for_packing(device, family):
    (ours, exact), batch = pair(family), {"input_ids": batch_of()["input_ids"]}
    wanted = gradients(exact, batch), exact.eval()(**batch).logits.detach()
    with mock.patch("transformers.masking_utils.find_packed_sequence_indices", None):
        assert error(gradients(ours, batch), wanted[0]) < 0.04
        for use_cache in (False, True):
            found = ours.eval()(batch["input_ids"], use_cache=use_cache).logits.detach()
            assert error([found], wanted[1:]) < 0.03


def test_autocast_and_checkpointing(device):
    ours, exact = pair()
    ours.float().gradient_checkpointing_enable()
    ours.forward = torch.autocast(device, BF16)(ours.forward)
    assert_trains_alike(ours, exact, batch_of())


def test_float32_stays_exact(device):
    ours, exact = pair("gpt_oss")
    found, wanted = gradients(ours.float(), batch := batch_of()), gradients(exact, batch)
    assert error(found, wanted) < 1e-5


def test_hooks_and_adapters_are_not_bypassed(device):
    ours, exact = pair()
    for layer in (ours.model.layers[0], exact.model.layers[0]):
        layer.mlp.up_proj.register_forward_hook(lambda module, inputs, y: -y)
        layer.post_attention_layernorm.register_forward_hook(lambda module, inputs, y: 2 * y)
        layer.self_attn.v_proj = torch.nn.Sequential(layer.self_attn.v_proj, torch.nn.ReLU())
    assert_trains_alike(ours, exact, batch_of())
    assert_generates_alike(ours, exact, batch_of())
    options = batch_of("right") | {"output_attentions": True, "output_hidden_states": True}
    with torch.no_grad():
        found, wanted = ours(**options), exact(**options)
    assert error(found.attentions, wanted.attentions) < 0.03
    assert error(found.hidden_states, wanted.hidden_states) < 0.03


@pytest.mark.parametrize("rows", [1, 2])
def test_a_compiled_decode_step(device, rows):
    ours, exact = pair(num_hidden_layers=1)
    compiled = torch.compile(stock := ours.forward, fullgraph=True, backend="aot_eager")
    ours.forward = lambda **x: (compiled if x["input_ids"].shape[1] == 1 else stock)(**x)
    ours.forward.__signature__ = inspect.signature(stock)
    assert_generates_alike(ours, exact, batch_of(rows=rows), cache_implementation="static")


def test_a_compiled_training_step(device):
    ours, exact = pair(num_hidden_layers=1)
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_trains_alike(ours, exact, batch := batch_of())
    assert_trains_alike(ours, exact, batch := {"input_ids": batch["input_ids"]})
    with torch.no_grad():
        found, wanted = (x.eval()(**batch, logits_to_keep=1).logits for x in (ours, exact))
    assert error([found], [wanted]) < 0.03


def sharded_rank(rank, store):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    (ours, exact), tokens = pair(), torch.randint(1, 96, (4, 12))
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=mesh)
    ours.train()(input_ids=tokens[rank::2], labels=tokens[rank::2], use_cache=False).loss.backward()
    found = [each.grad.full_tensor() for each in ours.parameters()]
    assert error(found, gradients(exact, {"input_ids": tokens})[1:]) < 0.04
    dist.destroy_process_group()


def test_fsdp_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(sharded_rank, (tmp_path / "store",), nprocs=2)


def test_checkpoints_copies_and_unpatching(tmp_path):
    ours, exact = pair()
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(loaded.state_dict(), exact.state_dict(), rtol=0, atol=0)
    assert loaded.config._attn_implementation == "sdpa"
    batch = batch_of() | {"labels": batch_of()["input_ids"]}
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert clone(**batch).logits is None and clone(**batch).loss == ours(**batch).loss
        cute.transformers.patch(clone, fuse_loss=False)
        assert clone(**batch).logits.shape == (2, 12, 96)
        cute.transformers.unpatch(clone)
        assert torch.equal(clone.float()(**batch).logits, exact(**batch).logits)


def replica_of(module, weights):
    """As `DataParallel` makes one for another GPU. `weights` maps each parameter to its copy."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = replica_of(child, weights)
    for name, parameter in module._parameters.items():
        setattr(replica, name, weights.get(parameter))
    return replica


def test_copies_and_replicas_use_their_own_weights():
    (ours, _), (other, _), batch = pair(), pair(), batch_of()
    clone = copy.deepcopy(ours)
    clone.load_state_dict(other.state_dict())
    weights = {a: b.detach() for a, b in zip(ours.parameters(), other.parameters(), strict=True)}
    with torch.no_grad():
        wanted = other(**batch).logits
        assert not torch.equal(ours(**batch).logits, wanted)
        for each in (clone, replica_of(ours, weights)):
            assert torch.equal(each(**batch).logits, wanted)


def test_the_last_mlp_takes_only_the_tokens_whose_logits_are_kept(device):
    ours, exact = (each.eval() for each in pair())
    options, seen = batch_of() | {"logits_to_keep": 3}, []
    watching = mock.patch.object(cute.kernels, "gated_linear", wraps=cute.kernels.gated_linear)
    with torch.no_grad(), watching as mlp:
        assert error([ours(**options).logits], [exact(**options).logits]) < 0.03
        assert [call.args[0].shape[1] for call in mlp.call_args_list] == [12, 3]
        assert ours(**options, output_hidden_states=True).hidden_states[-1].shape[1] == 12
        ours.model.norm.register_forward_hook(lambda module, inputs, y: seen.append(y.shape[1]))
        assert ours(**options).logits.shape[1] == 3 and seen == [12]


def test_training_does_not_keep_the_mlps_activation(device):
    (ours, exact), saved = pair(num_hidden_layers=1, intermediate_size=80), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        ours.train()(**batch_of())
    assert len({x.data_ptr() for x in saved if x.shape == (24, 80)}) == 2
    for model in (ours, exact):
        model.model.layers[0].mlp.down_proj.requires_grad_(False)
    assert_trains_alike(ours, exact, batch_of())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_sparse_and_nested_inputs_take_pytorchs_code():
    layer, x = torch.nn.Linear(16, 16, dtype=BF16), torch.randn(8, 16, dtype=BF16)
    wanted = layer.requires_grad_(False)(x)
    cute.transformers.patch(layer)
    assert error([layer(x.to_sparse())], [wanted]) < 0.01
    assert error(layer(torch.nested.nested_tensor([x[:3], x[3:]])).unbind(), [wanted]) < 0.01


def test_what_is_not_recognised_is_reported():
    config = transformers.AutoConfig.for_model("llama", **TINY, hidden_act="relu2")
    report = cute.transformers.patch(transformers.AutoModelForCausalLM.from_config(config))
    assert "its activation is ReLUSquared" in report.skipped["model.layers.1.mlp"]
    assert "patched 2 x LlamaAttention" in str(report)
    with refused(cute.ArgumentError, "`model` is a str"):
        cute.transformers.patch("llama")


SENTENCES = [
    "The capital of France is Paris, and it lies on the Seine.",
    "Water boils at 100 degrees at sea level, but sooner on a mountain.",
    "The committee met on Tuesday to discuss the budget for next year.",
    "Once upon a time there was a village whose fishermen rose before dawn.",
    "A compiler translates a program from one language into another.",
    "Plants turn sunlight into sugar.",
]
"""With only a few tokens, chance decides which of two runs in bfloat16 is closer."""


def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=BF16)
    except OSError as problem:
        pytest.skip(f"{name} cannot be downloaded: {problem}")
    cute.transformers.patch(ours := copy.deepcopy(stock))
    # Where two tokens nearly tie, rounding picks between them. These have clear continuations.
    prompts = ["Monday, Tuesday, Wednesday,", "One, two, three, four, five, six,"]
    batch = dict(tokenizer(prompts, padding=True, return_tensors="pt"))
    assert not batch["attention_mask"].all()
    texts = [x.generate(**batch, max_new_tokens=6, do_sample=False) for x in (ours, stock)]
    assert tokenizer.batch_decode(texts[0]) == tokenizer.batch_decode(texts[1])
    batch = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    found, narrow = gradients(ours, batch), gradients(stock, batch)
    exact = gradients(stock.float(), batch)
    ours_errors, stock_errors = (
        [error([x], [y]) for x, y in zip(each[1:], exact[1:], strict=True)]
        for each in (found, narrow)
    )
    assert median(ours_errors) <= median(stock_errors)
    # A few large gradients decide the error of the whole, so that varies by a quarter either way.
    assert error(found[1:], exact[1:]) <= 1.3 * error(narrow[1:], exact[1:])
