"""The GEMM and its variants. All run the tile kernel in `kernel.py`."""
