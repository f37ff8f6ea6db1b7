"""The NVIDIA back end: PTX, CUBINs, and the host function's calls to the CUDA driver."""
