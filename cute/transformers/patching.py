"""`patch`: finding the modules that have a replacement."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

import cute
from cute.transformers import attention, decoder, layers, masks
from cute.transformers.modules import is_patched, replace_forward, restore_forward

AttentionInterface.register(attention.NAME, attention.attend)
AttentionMaskInterface.register(attention.NAME, masks.make_mask)

_FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "gemma": "Gemma",
    "gemma2": "Gemma2",
    "gemma3": "Gemma3",
    "gpt_oss": "GptOss",
}
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "Linear": layers.linear,
    "RMSNorm": layers.rmsnorm,
    "MLP": layers.mlp,
    "Experts": layers.experts,
    "Attention": attention.attention,
    "DecoderLayer": decoder.decoder_layer,
    "ForCausalLM": decoder.causal_lm,
}
_KINDS = {("torch.nn.modules.linear", "Linear.forward"): "Linear"} | {
    (f"transformers.models.{family}.modeling_{family}", f"{prefix}{kind}.forward"): kind
    for family, prefix in _FAMILIES.items()
    for kind in _REPLACEMENTS
}
"""By where a class's `forward` is defined, so a subclass that overrides it is not recognised."""


@dataclass
class Report:
    """What `patch` did. Print it for a summary.

    Attributes:
        patched: How many modules of each class now run on the kernels.
        skipped: For each module that computes something itself and was left alone, its name in the
            model and the reason.
    """

    patched: Counter[str] = field(default_factory=Counter)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"patched {count} x {name}" for name, count in self.patched.items()]
        reasons = Counter(self.skipped.values())
        return "\n".join([*lines, *(f"skipped {count} x {x}" for x, count in reasons.items())])


def _kind_of(module: Any) -> str | None:
    forward = type(module).forward
    kind = _KINDS.get((forward.__module__, getattr(forward, "__qualname__", "")))
    is_router = kind == "MLP" and hasattr(module, "experts")
    has_four_norms = kind == "DecoderLayer" and hasattr(module, "pre_feedforward_layernorm")
    return None if is_router or has_four_norms else kind


def _obstacle(module: Any, kind: str | None) -> str | None:
    if kind is None:
        return "it has no replacement"
    if "forward" in vars(module) and not is_patched(module):
        return "another library has replaced its forward"
    if hasattr(module, "act_fn") and type(module.act_fn).__name__ not in layers.ACTIVATIONS:
        return f"its activation is {type(module.act_fn).__name__}"
    if kind == "Attention" and not (module.is_causal and getattr(module.config, "is_causal", True)):
        return "it is not causal"
    return None


def _check_module(model: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise cute.ArgumentError(
            f"`model` is a {type(model).__name__}",
            fix="pass a torch.nn.Module, such as `AutoModelForCausalLM.from_pretrained` returns.",
        )


def patch(model: Any, *, fuse_loss: bool = True) -> Report:
    """Make a model run on `cute.kernels`, in place.

    It recognises the modules of Llama, Mistral, Mixtral, Qwen 2 and 3, Gemma 1 to 3 and gpt-oss,
    and any `torch.nn.Linear`. Parameters are not touched, so checkpoints load and save as before.
    GEMMs and attention use the kernels when they compute in bfloat16 or float16.

    Args:
        model: A model from transformers, or any module that contains one.
        fuse_loss: In training mode, compute the loss of a call with `labels` without holding the
            logits. That call's `logits` is then None.

    Returns:
        What was patched, and what was left alone.

    Raises:
        ArgumentError: `model` is not a module.
    """
    unpatch(model)
    report, activations = Report(), {getattr(each, "act_fn", None) for each in model.modules()}
    for name, module in model.named_modules():
        kind = _kind_of(module)
        if kind == "ForCausalLM" and not fuse_loss:
            continue
        if obstacle := _obstacle(module, kind):
            is_container = kind is None and any(module.children())
            if not is_container and module not in activations:
                report.skipped[name] = f"{type(module).__name__}: {obstacle}"
            continue
        assert kind
        replace_forward(module, _REPLACEMENTS[kind])
        report.patched[type(module).__name__] += 1
        if kind == "ForCausalLM":  # `generate` and `Trainer` read which arguments it takes.
            module.forward.__signature__ = inspect.signature(
                MethodType(type(module).forward, module)
            )
        if kind == "Attention" and module.config._attn_implementation != attention.NAME:
            module._cute_previous_attention = module.config._attn_implementation
            module.config._attn_implementation = attention.NAME
    return report


def unpatch(model: Any) -> None:
    """Undo `patch`. A module whose `forward` another library has since wrapped stays as it is.

    Args:
        model: The module that was patched.

    Raises:
        ArgumentError: `model` is not a module.
    """
    _check_module(model)
    for module in filter(is_patched, model.modules()):
        restore_forward(module)
        if "_cute_previous_attention" in vars(module):
            module.config._attn_implementation = vars(module).pop("_cute_previous_attention")
