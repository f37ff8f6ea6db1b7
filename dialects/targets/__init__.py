"""Where lowered programs end: PTX and CUBIN for kernels, native code for the host function."""
