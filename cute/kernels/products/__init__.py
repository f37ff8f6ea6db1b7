"""The GEMM and its variants. All are the one tile program of `program.py`."""
