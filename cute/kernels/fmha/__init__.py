"""Fused multi-head attention: dense, sparse and over a paged KV cache, with one online softmax."""
