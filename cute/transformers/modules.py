"""Replacing a module's `forward`, and finding at each call what may be fused or must stay stock."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.modules import module as hooks

from cute.kernels.layers.gemv import MAX_FEATURES

HALVES = (torch.bfloat16, torch.float16)


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """A `partial`, unlike a bound method, survives both `deepcopy` and `pickle`."""
    module.forward = partial(forward, module)
    module._cute_forward = forward
    module._replicate_for_data_parallel = partial(_replica_of, module)


def restore_forward(module: Any) -> None:
    del module.forward, module._cute_forward, module._replicate_for_data_parallel


def _replica_of(module: Any) -> Any:
    """`DataParallel` copies a module's attributes, so its replicas would all call the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    if is_patched(module):
        replace_forward(replica, module._cute_forward)
    return replica


def is_patched(module: Any) -> bool:
    is_partial = hasattr(module, "_cute_forward") and isinstance(module.forward, partial)
    return is_partial and module.forward.func is module._cute_forward


def stock(module: Any, *arguments: Any, **options: Any) -> Any:
    return type(module).forward(module, *arguments, **options)


def has_hooks(module: Any) -> bool:
    is_global = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    is_forward = is_global or module._forward_hooks or module._forward_pre_hooks
    return bool(is_forward or module._backward_hooks or module._backward_pre_hooks)


def can_bypass(*modules: Any) -> bool:
    """Whether a fused kernel may do their work: nothing wraps them, and no hook watches them."""
    return all(is_patched(module) and not has_hooks(module) for module in modules)


def is_plain(x: Any) -> bool:
    """Whether the kernels can read it. A subclass, such as a quantized weight, has its own ways."""
    is_here = type(x) in (torch.Tensor, torch.nn.Parameter) and (x.is_cuda or x.is_cpu)
    return is_here and x.layout == torch.strided and not x.is_nested


def compute_type(x: Any) -> Any:
    """The type in which a matrix multiplication takes `x`."""
    is_cast = x.dtype != torch.float64 and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def multiplies_halves(x: Any, *weights: Any) -> bool:
    if not is_plain(x) or (dtype := compute_type(x)) not in HALVES:
        return False
    return all(is_plain(each) and compute_type(each) == dtype for each in weights)


def can_fuse(x: Any, *linears: Any) -> bool:
    return can_bypass(*linears) and multiplies_halves(x, *[each.weight for each in linears])


def is_decoding(x: Any) -> bool:
    """Whether `x` is one token that `gemv` can take. For two, the tensor cores are faster."""
    if torch.is_grad_enabled() or x.dtype != compute_type(x):
        return False
    return bool(0 < x.numel() == x.shape[-1] <= MAX_FEATURES)
