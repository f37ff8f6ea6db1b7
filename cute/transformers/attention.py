"""The replacements for an attention module, and for the attention function that it calls."""

from __future__ import annotations

import sys
from typing import Any

import torch
from transformers.cache_utils import StaticLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from cute import kernels
from cute.kernels.fmha.config import MAX_HEAD_DIM
from cute.kernels.layers.rope import rotate
from cute.kernels.layers.rope_linear import HEAD_DIMS, rope_linear
from cute.kernels.matmul.dense import bias_gradient
from cute.kernels.matmul.linear import weight_gradient
from cute.transformers.layers import norm_options, normalized, project
from cute.transformers.masks import CausalMask
from cute.transformers.modules import (
    can_fuse,
    compute_type,
    is_decoding,
    is_plain,
    multiplies_halves,
    stock,
)

NAME = "cute"
"""The attention implementation, as a model's configuration names it."""
_OPTIONS = {"scaling": "scale", "softcap": "softcap", "s_aux": "sinks", "dropout": "dropout"}


def attend(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
    """The result is (batch, length, heads, head_dim). The weights come only on request."""
    if isinstance(mask, CausalMask) and options.get("cu_seq_lens_q") is not None:
        mask = CausalMask(mask.window, offsets=options["cu_seq_lens_q"].to(q.device))
    gives_weights = options.get("output_attentions", module.config.output_attentions)
    if gives_weights or mask is None or q.shape[3] > MAX_HEAD_DIM or not multiplies_halves(q, k, v):
        return _attend_in_pytorch(module, q, k, v, mask, gives_weights, options)
    shared = {ours: options[name] for name, ours in _OPTIONS.items() if name in options}
    shared["deterministic"] = torch.are_deterministic_algorithms_enabled()  # As for SDPA.
    if not isinstance(mask, CausalMask):
        shared["mask" if mask.dtype == torch.bool else "bias"] = mask
        return kernels.attention(q, k, v, **shared).transpose(1, 2), None
    shared |= {"causal": True, "window": mask.window}
    if mask.offsets is not None:
        tokens, offsets = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)], mask.offsets
        out = kernels.attention_varlen(tokens[0], tokens[1], tokens[2], offsets, offsets, **shared)
        return out.unflatten(0, (q.shape[0], q.shape[2])), None
    bounds = {"key_starts": mask.starts, "key_lengths": mask.lengths}
    bounds["query_starts"] = None if mask.aligns_ends else mask.starts
    shared |= {name: x.to(q.device) for name, x in bounds.items() if x is not None}
    return kernels.attention(q, k, v, align_ends=mask.aligns_ends, **shared).transpose(1, 2), None


def _attend_in_pytorch(
    module: Any, q: Any, k: Any, v: Any, mask: Any, gives_weights: bool, options: dict[str, Any]
) -> Any:
    is_eager = gives_weights or any(options.get(x) is not None for x in ("softcap", "s_aux"))
    if isinstance(mask, CausalMask):
        is_square = q.shape[2] == k.shape[2] and mask.window is None
        is_simple = is_square and mask.starts is mask.lengths is mask.offsets is None
        mask = None if is_simple and not is_eager else mask.dense(q, k)
    if not is_eager:
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
    family = sys.modules[type(module).forward.__module__]
    return family.eager_attention_forward(module, q, k, v, mask, **options)


class _Projections(torch.autograd.Function):  # type: ignore[misc]
    """Three linear layers of one input, whose gradient is summed in the GEMMs' epilogues.

    With tables, the first two are followed by RoPE.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Any, cos: Any, sin: Any, wq: Any, wk: Any, wv: Any, bq: Any, bk: Any, bv: Any
    ) -> tuple[Any, ...]:
        q, k = (
            kernels.linear(x, *each) if cos is None else rope_linear(x, *each, cos, sin)
            for each in ((wq, bq), (wk, bk))
        )
        return q, k, kernels.linear(x, wv, bv)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        (x, cos, sin, *parameters), (for_x, _, _, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        dx, found = None, [None] * 6
        for at, dy in enumerate(gradients):
            if cos is not None and at < 2:
                heads = dy.reshape(len(dy) // len(cos), len(cos), -1, 2 * cos.shape[1])
                dy = rotate(heads, cos[:, None], sin[:, None], False, True).view(dy.shape)
            weight, bias = parameters[at::3]
            dx = kernels.linear(dy, weight.mT, residual=dx) if for_x else None
            found[at] = weight_gradient(dy, x, weight) if needs[at] else None
            found[at + 3] = bias_gradient(dy, bias) if needs[at + 3] else None
        return dx, None, None, *found


def _projected(module: Any, x: Any, cos: Any, sin: Any) -> list[Any]:
    """The queries and keys after RoPE, and the values, each (batch, heads, length, head_dim)."""
    linears, rotates = (module.q_proj, module.k_proj, module.v_proj), False
    if can_fuse(x, *linears):
        rotates = module.head_dim in HEAD_DIMS and not hasattr(module, "q_norm")
        tables = [each.flatten(0, 1) if rotates else None for each in (cos, sin)]
        rows, *weights = (y.to(compute_type(x)) for y in (x, *[each.weight for each in linears]))
        given = rows.flatten(0, 1), *tables, *weights, *[each.bias for each in linears]
        found = (_Projections.apply if torch.is_grad_enabled() else _Projections.forward)(*given)
    else:
        found = [each(x) for each in linears]
    heads = [each.view(*x.shape[:2], -1, module.head_dim).transpose(1, 2) for each in found]
    return heads if rotates else _rotated(module, heads, cos, sin)


def _rotated(module: Any, heads: list[Any], cos: Any, sin: Any) -> list[Any]:
    q, k = (each.transpose(1, 2) for each in heads[:2])
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    q, k = (kernels.rope(each, cos[:, :, None], sin[:, :, None]).transpose(1, 2) for each in (q, k))
    return [q, k, heads[2]]


def _static_layer(cache: Any, index: int) -> Any:
    """The cache's layer, if a kernel can append to it."""
    if cache is None or torch.is_grad_enabled() or getattr(cache, "offloading", True):
        return None
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    return layer if type(layer) is StaticLayer and layer.is_initialized else None


def _cached(cache: Any, index: int, k: Any, v: Any) -> Any:
    if (layer := _static_layer(cache, index)) is None or not multiplies_halves(k, v):
        return (k, v) if cache is None else cache.update(k, v, index)
    kernels.append_kv(k, v, layer.keys, layer.values, layer.cumulative_length)
    return _advanced(layer, k.shape[2])


def _advanced(layer: Any, count: int) -> tuple[Any, Any]:
    layer.cumulative_length.add_(count)
    return layer.keys, layer.values


def _decoded(module: Any, x: Any, norm: Any, cos: Any, sin: Any, cache: Any) -> Any:
    """The operands of the attention function, for one token of one sequence."""
    linears, head_dim = (module.q_proj, module.k_proj, module.v_proj), module.head_dim
    weights, rotates = [each.weight for each in linears], not hasattr(module, "q_norm")
    options = {} if norm is None else norm_options(norm)
    options |= {"cos": cos[:, 0], "sin": sin[:, 0]} if rotates else {}
    out = [x.new_empty(x.shape[0], each.shape[0] // head_dim, 1, head_dim) for each in weights]
    if rotates and (layer := _static_layer(cache, module.layer_idx)) is not None:
        out[1:], options["lengths"] = (layer.keys, layer.values), layer.cumulative_length
    kernels.qkv_gemv(x[:, 0], weights, out, biases=[each.bias for each in linears], **options)
    if "lengths" in options:
        return out[0], *_advanced(layer, 1)
    q, k, v = out if rotates else _rotated(module, out, cos, sin)
    return q, *_cached(cache, module.layer_idx, k, v)


def attention(
    module: Any,
    hidden_states: Any,
    position_embeddings: Any = None,
    attention_mask: Any = None,
    past_key_values: Any = None,
    *,
    norm: Any = None,
    residual: Any = None,
    **options: Any,
) -> tuple[Any, Any]:
    """`norm` and `residual` are as in `layers`."""
    x, cache = hidden_states, past_key_values
    is_ours = module.config._attn_implementation == NAME and is_plain(x)
    if not is_ours or x.dtype == torch.float64:
        x, residual = normalized(norm, x, residual)
        y, weights = stock(module, x, position_embeddings, attention_mask, cache, **options)
        return y if residual is None else residual + y, weights
    cos, sin = (each[..., : module.head_dim // 2] for each in position_embeddings)
    is_step = x.shape[1] == 1 and is_decoding(x)
    if is_step and can_fuse(x, module.q_proj, module.k_proj, module.v_proj):
        q, k, v = _decoded(module, x, norm, cos, sin, cache)
    else:
        x, residual = normalized(norm, x, residual)
        q, k, v = _projected(module, x, cos, sin)
        k, v = _cached(cache, module.layer_idx, k, v)
    options |= {"scaling": module.scaling, "s_aux": getattr(module, "sinks", None)}
    options["dropout"] = module.attention_dropout if module.training else 0.0
    if module.config.model_type == "gemma2":  # Gemma 3 has the attribute, and ignores it.
        options["softcap"] = module.attn_logit_softcapping
    out, weights = attend(module, q, k, v, attention_mask, **options)
    return project(module.o_proj, out.flatten(2), residual), weights
