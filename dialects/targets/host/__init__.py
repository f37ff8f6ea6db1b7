"""The host function: native code with the TVM-FFI C ABI that checks arguments and launches."""
