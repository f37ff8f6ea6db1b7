"""The layers of a transformer that are neither a GEMM, a row reduction nor attention."""
