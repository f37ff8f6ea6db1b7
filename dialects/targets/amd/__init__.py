"""The back end for AMD GPUs: LLVM IR for AMDGPU, code objects, and launches through HIP."""
