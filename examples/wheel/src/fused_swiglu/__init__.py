"""``swiglu(x)`` is ``silu(gates) * values``, where those are the two halves of the last axis."""

from pathlib import Path

import torch
import tvm_ffi

__all__ = ["swiglu"]

_forward, _backward = (
    tvm_ffi.load_module(str(Path(__file__).with_name(f"{name}.so")))[name]
    for name in ("swiglu_forward", "swiglu_backward")
)


def _rows(x):
    return x.resolve_neg().contiguous().view(x.shape[:-1].numel(), x.shape[-1])


def _new_result(x):
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


@torch.library.custom_op("fused_swiglu::forward", mutates_args=())
def swiglu(x: torch.Tensor) -> torch.Tensor:
    _forward(_rows(x), _rows(y := _new_result(x)))
    return y


@torch.library.custom_op("fused_swiglu::backward", mutates_args=())
def _swiglu_backward(x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    _backward(_rows(x), _rows(dy), _rows(dx := x.new_empty(x.shape)))
    return dx


swiglu.register_fake(_new_result)
_swiglu_backward.register_fake(lambda x, dy: x.new_empty(x.shape))
swiglu.register_autograd(
    lambda ctx, dy: _swiglu_backward(*ctx.saved_tensors, dy),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
