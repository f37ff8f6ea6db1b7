"""The replacements for a decoder layer, and for a language model with its loss."""

from __future__ import annotations

import sys
from typing import Any

import torch
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from cute import kernels
from cute.transformers.attention import NAME, attention
from cute.transformers.layers import mlp
from cute.transformers.masks import NoMask
from cute.transformers.modules import can_bypass, has_hooks, is_plain, multiplies_halves, stock


def decoder_layer(
    module: Any, hidden_states: Any, *others: Any, last_tokens: int = 0, **options: Any
) -> Any:
    """For a layer with one norm before each half. Each residual is added in a GEMM's epilogue.

    With `last_tokens`, only so many of the model's outputs are read. The model's last layer then
    leaves the others out of its MLP.
    """
    x, norms = hidden_states, (module.input_layernorm, module.post_attention_layernorm)
    can_fold = can_bypass(module.self_attn, *norms) and all(is_plain(y.weight) for y in norms)
    if others or not can_fold:
        return stock(module, x, *others, **options)
    x, _ = attention(module.self_attn, x, norm=norms[0], residual=x, **options)
    if can_bypass(module.mlp):
        if last_tokens and _is_last(module) and not any(map(has_hooks, module.mlp.modules())):
            x = x[:, -last_tokens:]
        return mlp(module.mlp, x, norm=norms[1], residual=x)
    y = module.mlp(norms[1](x))
    return x + (y[0] if isinstance(y, tuple) else y)


def _is_last(layer: Any) -> bool:
    return bool(layer.self_attn.layer_idx == layer.self_attn.config.num_hidden_layers - 1)


def _has_stock_body(model: Any) -> bool:
    """Whether only transformers' own code sees what the model passes to its decoder layers."""
    body = model.model
    is_stock = type(body).forward.__module__ == type(model).forward.__module__
    return is_stock and "forward" not in vars(body) and not has_hooks(body)


def _last_tokens(model: Any, options: dict[str, Any]) -> int:
    """How many tokens' logits a call asks for; or 0, if anything could see the others' states."""
    count, tokens, body = options.get("logits_to_keep", 0), options.get("input_ids"), model.model
    if model.training or tokens is None or not isinstance(count, int):
        return 0
    gives_states = options.get("output_hidden_states") or body.config.output_hidden_states
    if gives_states or not 0 < count < tokens.shape[-1] or not _has_stock_body(model):
        return 0
    layers = enumerate(body.layers)
    is_in_order = all(can_bypass(each) and each.self_attn.layer_idx == at for at, each in layers)
    return count if is_in_order and can_bypass(body.norm) else 0


def _mask_for(model: Any, options: dict[str, Any]) -> Any:
    """The `attention_mask` to pass on. Without positions, a call has no packed sequences."""
    mask, tokens = options.get("attention_mask"), options.get("input_ids")
    others = (options.get(name) for name in ("position_ids", "past_key_values"))
    if mask is not None or tokens is None or any(each is not None for each in others):
        return mask
    is_ours = model.config._attn_implementation == NAME and _has_stock_body(model)
    has_experts = hasattr(model, "router_aux_loss_coef")  # Their loss reads the mask.
    return NoMask(tuple(tokens.shape)) if is_ours and not has_experts else None


def _can_fuse_loss(model: Any, options: dict[str, Any]) -> bool:
    head, keeps = model.lm_head, options.get("logits_to_keep", 0)
    return bool(
        model.training
        and options.get("labels") is not None
        and (isinstance(keeps, int) and keeps == 0)
        and model.loss_function is ForCausalLMLoss
        and getattr(model.config, "final_logit_softcapping", None) is None
        and can_bypass(head)
        and head.bias is None
        and multiplies_halves(head.weight)
    )


def _loss(x: Any, weight: Any, labels: Any, options: dict[str, Any]) -> Any:
    ignored, count = options.get("ignore_index", -100), options.get("num_items_in_batch")
    if (targets := options.get("shift_labels")) is None:
        targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
    given = x.to(weight.device), weight, targets.to(weight.device).view(x.shape[:-1])
    if count is None:
        return kernels.linear_cross_entropy(*given, ignore_index=ignored)
    total = kernels.linear_cross_entropy(*given, ignore_index=ignored, reduction="sum")
    return total / (count.to(total.device) if torch.is_tensor(count) else count)


def causal_lm(model: Any, *inputs: Any, **options: Any) -> Any:
    """In training, the loss is computed without the logits, which are then None."""
    named = dict(zip(("input_ids", "attention_mask"), inputs, strict=False))
    if len(inputs) > 2 or any(name in options for name in named):
        return stock(model, *inputs, **options)
    options |= named
    options["attention_mask"] = _mask_for(model, options)
    if not _can_fuse_loss(model, options):
        if count := _last_tokens(model, options):
            options["last_tokens"] = count
        return stock(model, **options)
    labels, as_dict = options.pop("labels"), options.pop("return_dict", None)
    options.pop("logits_to_keep", None)
    has_experts = hasattr(model, "router_aux_loss_coef")
    if has_experts and options.get("output_router_logits") is None:
        options["output_router_logits"] = model.config.output_router_logits
    found = model.model(**options, return_dict=True)
    fields = {name: found.get(name) for name in ("past_key_values", "hidden_states", "attentions")}
    loss = _loss(found.last_hidden_state, model.lm_head.weight, labels, options)
    if has_experts and options["output_router_logits"]:
        balance = sys.modules[type(model).forward.__module__].load_balancing_loss_func
        counts = model.num_experts, model.num_experts_per_tok
        fields["router_logits"] = found.router_logits
        fields["aux_loss"] = balance(found.router_logits, *counts, options.get("attention_mask"))
        loss = loss + model.router_aux_loss_coef * fields["aux_loss"].to(loss.device)
    kind = MoeCausalLMOutputWithPast if has_experts else CausalLMOutputWithPast
    output = kind(loss=loss, **fields)
    wants_dict = model.config.return_dict if as_dict is None else as_dict
    return output if wants_dict else output.to_tuple()
