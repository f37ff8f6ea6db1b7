"""Kernels to call and to read. Each is written in the public language alone."""

from cute.kernels import torch_operators
from cute.kernels.compiling import compile
from cute.kernels.fmha.block_sparse import block_sparse_attention
from cute.kernels.fmha.dense import attention
from cute.kernels.fmha.mla import mla_decode
from cute.kernels.fmha.native_sparse import native_sparse_attention
from cute.kernels.fmha.select_blocks import select_blocks
from cute.kernels.matmul.activations import register_activation
from cute.kernels.matmul.block_sparse import block_sparse_gemm
from cute.kernels.matmul.dense import gemm
from cute.kernels.matmul.grouped import grouped_gemm
from cute.kernels.matmul.int4 import Int4Weights, gemm_int4, pack_int4
from cute.kernels.rows.argmax import argmax
from cute.kernels.rows.cross_entropy import cross_entropy
from cute.kernels.rows.norms import layernorm, rmsnorm
from cute.kernels.rows.softmax import softmax
from cute.kernels.rows.transpose import transpose
from cute.runtime.imports import when_imported

when_imported("torch", torch_operators.register)

__all__ = [
    "Int4Weights",
    "argmax",
    "attention",
    "block_sparse_attention",
    "block_sparse_gemm",
    "compile",
    "cross_entropy",
    "gemm",
    "gemm_int4",
    "grouped_gemm",
    "layernorm",
    "mla_decode",
    "native_sparse_attention",
    "pack_int4",
    "register_activation",
    "rmsnorm",
    "select_blocks",
    "softmax",
    "transpose",
]
