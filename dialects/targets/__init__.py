"""Code generation: PTX and CUBIN for kernels, and native code for the host function."""
