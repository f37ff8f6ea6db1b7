"""Attention: dense, sparse and over a paged cache, around one online softmax."""
