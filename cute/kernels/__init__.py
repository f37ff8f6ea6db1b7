"""Kernels to call and to read. Each is written in the public language alone."""

from cute.kernels import torch_operators
from cute.kernels.compiling import compile
from cute.kernels.fmha.block_sparse import block_sparse_attention
from cute.kernels.fmha.dense import attention
from cute.kernels.fmha.mla import mla_decode
from cute.kernels.fmha.native_sparse import native_sparse_attention
from cute.kernels.fmha.paged import paged_attention
from cute.kernels.fmha.select_blocks import select_blocks
from cute.kernels.fmha.varlen import attention_varlen
from cute.kernels.layers import rope_linear  # noqa: F401  A saved program may use its operator.
from cute.kernels.layers.gated import geglu, swiglu
from cute.kernels.layers.gated_linear import gated_linear
from cute.kernels.layers.gemv import gemv
from cute.kernels.layers.kv_cache import append_kv
from cute.kernels.layers.linear_cross_entropy import linear_cross_entropy
from cute.kernels.layers.moe import moe
from cute.kernels.layers.qkv_gemv import qkv_gemv
from cute.kernels.layers.rope import rope
from cute.kernels.matmul.activations import register_activation
from cute.kernels.matmul.block_scaled import block_scaled_gemm
from cute.kernels.matmul.block_sparse import block_sparse_gemm
from cute.kernels.matmul.dense import gemm
from cute.kernels.matmul.grouped import grouped_gemm
from cute.kernels.matmul.int4 import Int4Weights, ZeroPointInt4Weights, gemm_int4, pack_int4
from cute.kernels.matmul.linear import linear
from cute.kernels.matmul.precompiling import precompile_linear
from cute.kernels.rows.add_rmsnorm import add_rmsnorm
from cute.kernels.rows.argmax import argmax
from cute.kernels.rows.cross_entropy import cross_entropy
from cute.kernels.rows.norms import layernorm, rmsnorm
from cute.kernels.rows.sampling import sample
from cute.kernels.rows.softmax import softmax
from cute.kernels.rows.transpose import transpose
from cute.runtime.imports import when_imported

when_imported("torch", torch_operators.register_with_torch)

__all__ = [
    "Int4Weights",
    "ZeroPointInt4Weights",
    "add_rmsnorm",
    "append_kv",
    "argmax",
    "attention",
    "attention_varlen",
    "block_scaled_gemm",
    "block_sparse_attention",
    "block_sparse_gemm",
    "compile",
    "cross_entropy",
    "gated_linear",
    "geglu",
    "gemm",
    "gemm_int4",
    "gemv",
    "grouped_gemm",
    "layernorm",
    "linear",
    "linear_cross_entropy",
    "mla_decode",
    "moe",
    "native_sparse_attention",
    "pack_int4",
    "paged_attention",
    "precompile_linear",
    "qkv_gemv",
    "register_activation",
    "rmsnorm",
    "rope",
    "sample",
    "select_blocks",
    "softmax",
    "swiglu",
    "transpose",
]
